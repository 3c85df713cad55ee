"""The self-describing id of a 2025 session, which any process can read and none stores.

It is a random part, a dot, and the client's `clientInfo` and capabilities as base64url JSON. It is not signed: those
are unverified anyway, and all state of a session is also keyed by the verified caller.
"""

import base64
import secrets
from collections.abc import Mapping
from typing import Any

from pydantic_core import from_json, to_json

from gatepost.auth.identity import Identity, get_client_key
from gatepost.utils.encoding import decode_base64url

MAX_DESCRIPTION_SIZE = 1500
MAX_SESSION_ID_LENGTH = 2100
_USED_CAPABILITIES = {"elicitation": ("form", "url"), "sampling": ("context", "tools"), "roots": ()}


def create_session_id(info: Mapping[str, Any], capabilities: Mapping[str, Any]) -> str:
    description = to_json([info, capabilities])
    if len(description) > MAX_DESCRIPTION_SIZE:  # keep only what the server itself reads
        short_info = {key: info[key][:100] for key in ("name", "version")}
        used_capabilities: dict[str, Any] = {
            name: {feature: {} for feature in features if feature in capabilities[name]}
            for name, features in _USED_CAPABILITIES.items()
            if capabilities.get(name) is not None
        }
        description = to_json([short_info, used_capabilities])
    return f"{secrets.token_urlsafe(16)}.{base64.urlsafe_b64encode(description).decode().rstrip('=')}"


def parse_session_id(session_id: str) -> dict[str, Any] | None:
    """Return the client's `info` and `capabilities`, or `None` for an id in another format."""
    try:
        description = from_json(decode_base64url(session_id.partition(".")[2]), allow_inf_nan=False)
    except ValueError:
        return None
    match description:
        case [dict() as info, dict() as capabilities]:
            return {"info": info, "capabilities": capabilities}
    return None


def get_session_key(identity: Identity | None, session_id: str) -> tuple[str | None, ...]:
    """Return the key of a session's state. It includes the caller, so a stolen session id gives no access."""
    return (*get_client_key(identity), session_id)
