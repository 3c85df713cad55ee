"""Requests from the server to the client: elicitation, sampling and roots."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import mcp_types as types
from mcp.server.elicitation import render_elicitation_schema
from mcp.shared.exceptions import MCPError
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from gatepost.protocol.messages import RpcCall
from gatepost.protocol.request_state import InputRequiredError
from gatepost.providers.errors import ToolError
from gatepost.utils.encoding import compute_digest
from gatepost.utils.validation_errors import summarize_validation_error

CAPABILITIES_BY_METHOD = {
    "elicitation/create": "elicitation",
    "sampling/createMessage": "sampling",
    "roots/list": "roots",
}
_get_form_schema = lru_cache(maxsize=256)(render_elicitation_schema)


class InputRound:
    """One run of a handler in a multi-round-trip request.

    A response is used only for the exact request that the previous round's state records as sent.
    """

    def __init__(self, state: dict[str, Any], input_responses: dict[str, Any]) -> None:
        self._responses: dict[str, list[Any]] = state.get("responses", {})
        """By key: the digest of the request, and its response."""
        for key, digest in state.get("requests", {}).items():
            if key in input_responses:
                self._responses[key] = [digest, input_responses[key]]
        self._use_counts: Counter[str] = Counter()
        self._digests: dict[str, str] = {}
        self._input_requests: dict[str, Any] = {}

    @property
    def request_count(self) -> int:
        return len(self._input_requests)

    def get_response(self, method: str, params: dict[str, Any], key: str | None) -> dict[str, Any] | None:
        """Return the client's response, or add the request to this round's and return `None`."""
        digest = compute_digest([method, params])
        key = key or digest[:12]
        self._use_counts[key] += 1
        if self._use_counts[key] > 1:  # repeated, as in a loop: each use needs its own response
            key = f"{key}#{self._use_counts[key]}"
        if key in self._responses and self._responses[key][0] == digest:
            return dict(self._responses[key][1])
        self._digests[key] = digest
        self._input_requests[key] = {"method": method, "params": params}
        return None

    def create_error(self) -> InputRequiredError:
        """The error shares this round's dictionaries, so it includes the requests that are added later."""
        return InputRequiredError(self._input_requests, {"responses": self._responses, "requests": self._digests})


def require_capability(call: RpcCall, method: str, params: Mapping[str, Any]) -> None:
    """Raise `MCPError` unless the client of `call` has declared that it handles the request `method`."""
    name = CAPABILITIES_BY_METHOD[method]
    declared = call.get_client_capabilities().get(name)
    feature = params.get("mode", "form") if name == "elicitation" else "tools" if params.get("tools") else None
    if (
        call.version.supports_client_request(method)
        and isinstance(declared, Mapping)
        # An empty elicitation capability means form mode.
        and (feature in (None, *declared) or (feature == "form" and "url" not in declared))
    ):
        return
    data: dict[str, Any] = {"requiredCapabilities": {name: {feature: {}} if feature else {}}}
    raise MCPError(types.MISSING_REQUIRED_CLIENT_CAPABILITY, f"The client lacks the {name} capability", data)


def build_elicitation_params(message: str, form: type[BaseModel]) -> dict[str, Any]:
    return {"message": message, "requestedSchema": _get_form_schema(form)}


def build_sampling_params(messages: str | Sequence[types.SamplingMessage], options: dict[str, Any]) -> dict[str, Any]:
    if unknown := options.keys() - types.CreateMessageRequestParams.model_fields.keys():
        raise TypeError(f"sample() has no option {min(unknown)!r}")
    if isinstance(messages, str):
        messages = [types.SamplingMessage(role="user", content=types.TextContent(text=messages))]
    params = types.CreateMessageRequestParams(messages=list(messages), **options)
    return params.model_dump(mode="json", by_alias=True, exclude_none=True)


def parse_response[T: BaseModel](model: type[T], response: Any) -> T:
    try:
        return model.model_validate_json(to_json(response))
    except ValidationError as error:
        errors = summarize_validation_error(error)
        raise ToolError(f"The client's response failed validation against {model.__name__}: {errors}") from None
