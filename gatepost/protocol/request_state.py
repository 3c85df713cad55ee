"""The `requestState` of a multi-round-trip request: encrypted state that the client returns with its retry."""

import secrets
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from mcp.server.request_state import AESGCMRequestStateCodec, InvalidRequestState
from mcp.shared.exceptions import MCPError
from mcp_types import INVALID_PARAMS
from pydantic_core import from_json, to_json

from gatepost.auth.identity import Identity, get_client_key
from gatepost.protocol.messages import RpcCall
from gatepost.utils.encoding import compute_digest

STATE_LIFETIME = 600
MIN_KEY_LENGTH = 32
_SHARED_KEY_HINT = "All processes need the same GATEPOST_SECRET_KEY"
_SHARED_STORE_HINT = ", and the same GATEPOST_REDIS_URL or GATEPOST_STORE"


class InputRequiredError(Exception):
    """Ends a round with an `input_required` result. Providers roll back, since the handler will run again."""

    def __init__(self, input_requests: dict[str, Any], state: dict[str, Any]) -> None:
        super().__init__("The call requires input from the client")
        self.input_requests, self.state = input_requests, state


class RequestState(NamedTuple):
    """The contents of a `requestState`."""

    call_id: str
    """The same in every round of one call."""
    round_id: str
    issued_at: float
    epoch_id: str
    """Identifies the store that can record this state as used. It is the same in every round of one call."""
    payload: dict[str, Any]


class RequestStateCodec:
    """Encrypts state and binds it to one server, caller, method, name and set of arguments."""

    def __init__(self, keys: Sequence[str], audience: str, *, has_store: bool) -> None:
        """The first of `keys` encrypts, and all decrypt. Without any, only this instance can decode its output.

        `has_store` is whether a store is configured, in which case an error does not suggest one.
        """
        self.set_keys(keys or [secrets.token_hex(32)])
        self._audience = audience
        self._hint = _SHARED_KEY_HINT if has_store else _SHARED_KEY_HINT + _SHARED_STORE_HINT

    def set_keys(self, keys: Sequence[str]) -> None:
        if any(len(key) < MIN_KEY_LENGTH for key in keys):
            raise ValueError(
                f"Each secret_key must have {MIN_KEY_LENGTH} characters or more; try `openssl rand -hex 32`"
            )
        self._cipher = AESGCMRequestStateCodec(keys)

    def encode(
        self, payload: dict[str, Any], call: RpcCall, identity: Identity | None, call_id: str, epoch_id: str
    ) -> str:
        fields = RequestState(call_id, secrets.token_urlsafe(12), time.time(), epoch_id, payload)
        return self._cipher.seal(to_json([self._compute_binding(call, identity), *fields]))

    def decode(self, call: RpcCall, identity: Identity | None) -> RequestState:
        try:
            binding, *fields = from_json(self._cipher.unseal(call.params["requestState"]))
            request_state = RequestState(*fields)
        except InvalidRequestState, TypeError:
            raise MCPError(
                INVALID_PARAMS,
                "The requestState was not issued by this server, or was encrypted with another secret_key, in another "
                f"process or before a restart. {self._hint}",
            ) from None
        check_request_state(request_state, binding, self._compute_binding(call, identity))
        return request_state

    def _compute_binding(self, call: RpcCall, identity: Identity | None) -> str:
        target = [call.params.get(name) or None for name in ("name", "uri", "arguments")]
        return compute_digest([self._audience, get_client_key(identity), call.method, target])


def check_request_state(request_state: RequestState, binding: str, expected_binding: str) -> None:
    if binding != expected_binding:
        raise MCPError(INVALID_PARAMS, "The requestState belongs to another call or caller")
    if request_state.issued_at + STATE_LIFETIME < time.time():
        raise MCPError(INVALID_PARAMS, "The requestState has expired; repeat the call without it")
