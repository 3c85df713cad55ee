"""Relaying one call between a client and an upstream, which may use different protocol versions."""

import asyncio
import secrets
from collections.abc import Hashable
from contextlib import nullcontext
from functools import partial
from typing import Any, cast

import mcp_types as types
from mcp.shared.exceptions import MCPError

from gatepost.auth.identity import get_caller_key
from gatepost.dispatch.client_channel import LOG_LEVELS, ClientChannel
from gatepost.dispatch.input_requests import CAPABILITIES_BY_METHOD, require_capability
from gatepost.gateway.client.errors import UpstreamError
from gatepost.gateway.client.pending import Headers, Json
from gatepost.gateway.client.session import INVALID_REPLY, get_relayed_capabilities
from gatepost.gateway.connection import UpstreamConnection
from gatepost.gateway.options import UpstreamOptions
from gatepost.gateway.suspended_calls import CALL_ID_STATE_KEY, SuspendedCallClient, SuspendedCalls
from gatepost.protocol.messages import RpcCall
from gatepost.protocol.request_state import InputRequiredError
from gatepost.protocol.versions import RESERVED_META_PREFIX, RESOURCE_NOT_FOUND
from gatepost.providers.scope import RequestScope

MAX_ROUNDS = 100
EMPTY_ROUND_DELAY = 0.1
_PAYLOAD_FIELDS = {
    "tools/call": ("content", list),
    "resources/read": ("contents", list),
    "prompts/get": ("messages", list),
    "completion/complete": ("completion", dict),
}
_CHECKED_KEYS = frozenset(["name", "uri", "ref", "type", "arguments", "argument", "context"])
# These describe the gateway's request. A client would take them for errors in its own.
_GATEWAY_ERROR_CODES = (
    types.PARSE_ERROR,
    types.INVALID_REQUEST,
    types.METHOD_NOT_FOUND,
    types.HEADER_MISMATCH,
    types.UNSUPPORTED_PROTOCOL_VERSION,
)


class RelayedCall:
    """One relayed call. `is_public` is whether a shared cache may store this upstream's results."""

    def __init__(
        self,
        upstream: UpstreamOptions,
        connection: UpstreamConnection,
        suspended_calls: SuspendedCalls,
        is_public: bool,
        call: RpcCall,
        scope: RequestScope,
    ) -> None:
        self._upstream, self._connection, self._suspended_calls = upstream, connection, suspended_calls
        self._is_public, self._call, self._scope = is_public, call, scope
        self._channel = cast(ClientChannel, scope.channel)
        self._name = upstream.name
        declared = call.get_client_capabilities()
        self._capabilities = {name: declared[name] for name in get_relayed_capabilities(upstream) if name in declared}
        self.caller_key: Hashable = get_caller_key(scope.identity)

    async def run(self, params: Json, headers: Headers) -> Json:
        """Return the upstream's result, which may have `isError`, in the form of the client's protocol version."""
        observer, outcome = self._scope.observer, "error"
        params = await self._build_params(params)
        step = observer.start_step("upstream", self._name) if observer and observer.is_timing_steps else None
        try:
            with step or nullcontext():
                if step:
                    trace_fields: dict[str, str] = {}
                    step.inject_trace_context(trace_fields)
                    params["_meta"] |= trace_fields
                    headers = {**headers, **trace_fields}
                result = self._adapt_result(await self._run_rounds(params, headers))
            if result.get("isError"):
                self._channel.is_upstream_outcome_unknown = False
            else:
                outcome = "ok"
            return result
        except (InputRequiredError, asyncio.CancelledError) as interruption:
            outcome = "input_required" if isinstance(interruption, InputRequiredError) else "cancelled"
            raise
        except MCPError as error:
            self._channel.is_upstream_outcome_unknown = False
            if error.code == types.METHOD_NOT_FOUND and self._call.method == "completion/complete":
                return self._adapt_result({"completion": {"values": []}})
            raise self._translate_error(error) from None
        finally:
            if step:
                step.end(outcome)

    async def _build_params(self, params: Json) -> Json:
        meta = {
            name: value
            for name, value in (params.get("_meta") or {}).items()
            if not name.startswith(RESERVED_META_PREFIX)
        }
        meta[types.CLIENT_CAPABILITIES_META_KEY] = self._capabilities
        has_sessions = self._connection.version.has_sessions
        if not has_sessions and (level := await self._channel.get_min_log_level()) < len(LOG_LEVELS):
            meta[types.LOG_LEVEL_META_KEY] = LOG_LEVELS[level]
        relayed = {
            name: value for name, value in params.items() if name not in ("requestState", "inputResponses", "task")
        }
        if self._call.method == "completion/complete":
            relayed["ref"] = _drop_case_variants(relayed["ref"])
        return _drop_case_variants(relayed) | {"_meta": meta}

    async def _run_rounds(self, params: Json, headers: Headers) -> Json:
        call, connection, round_state = self._call, self._connection, self._channel.state
        input_responses = call.params.get("inputResponses") or {}
        send_request = partial(connection.send_request, self._scope, call.method)
        needs_suspension = (
            call.version.has_input_required and self._capabilities and not connection.version.has_input_required
        )
        if CALL_ID_STATE_KEY in round_state or (needs_suspension and "upstream" not in round_state):
            self.mark_sent()
            client = SuspendedCallClient(self._suspended_calls, self._scope.identity, self)
            if CALL_ID_STATE_KEY in round_state:
                return await client.resume_call(round_state[CALL_ID_STATE_KEY], input_responses)
            return await client.start_call(partial(send_request, params, headers), params, self._check_input_request)
        retry_params = (
            _build_retry_params(input_responses, round_state["upstream"]) if "upstream" in round_state else {}
        )
        for _ in range(MAX_ROUNDS):
            result = await send_request(params | retry_params, headers, self)
            if result.get("resultType") != "input_required":
                return result
            input_requests, state = _parse_input_requests(result, self._name), result.get("requestState")
            # A 2025 result, or one without inputRequests and requestState, is no retry request: the call may have run.
            if not connection.version.has_input_required or (not input_requests and state is None):
                raise UpstreamError(self._name, INVALID_REPLY)
            for input_request in input_requests.values():
                self._check_input_request(input_request["method"], input_request["params"])
            if call.version.has_input_required:
                # Callers may share one upstream credential, so our `requestState` binds the state to this caller.
                raise InputRequiredError(input_requests, {"upstream": state})
            input_responses = {
                key: await self.send_client_request(entry["method"], entry["params"])
                for key, entry in input_requests.items()
            }
            retry_params = _build_retry_params(input_responses, state)
            await asyncio.sleep(0 if input_requests else EMPTY_ROUND_DELAY)
        raise UpstreamError(self._name, f"requested more than {MAX_ROUNDS} rounds")

    def _adapt_result(self, result: Json) -> Json:
        """Validate `result`, and change only the fields that are specific to one hop or one protocol version."""
        call = self._call
        field, payload_type = _PAYLOAD_FIELDS[call.method]
        if "structuredContent" in result:
            result.setdefault("content", [])
            if not call.version.has_non_object_output and not isinstance(result["structuredContent"], dict):
                del result["structuredContent"]
        meta = result.pop("_meta", None) or {}
        is_complete = result.pop("resultType", "complete") == "complete"
        if not (is_complete and isinstance(result.get(field), payload_type) and isinstance(meta, dict)):
            raise UpstreamError(self._name, INVALID_REPLY)
        meta.pop(types.SERVER_INFO_META_KEY, None)
        if (uri_filter := self._upstream.uri_filter).is_active:
            uri_filter.filter_result(call.method, call.params, result)
        if call.method == "resources/read":
            ttl, is_public = result.pop("ttlMs", 0), result.pop("cacheScope", None) == "public"
            if call.version.has_cache_hints:
                result["ttlMs"] = ttl if type(ttl) is int and ttl > 0 else 0
                result["cacheScope"] = "public" if is_public and self._is_public else "private"
        return result | {"_meta": meta} if meta else result

    def _translate_error(self, error: MCPError) -> Exception:
        code, data = error.code, error.data
        if code in _GATEWAY_ERROR_CODES:
            failure = UpstreamError(self._name, "rejected the gateway's request", error.message)
            self._connection.log_upstream_error(failure)
            return failure
        is_missing = code == RESOURCE_NOT_FOUND or (
            code == types.INVALID_PARAMS and isinstance(data, dict) and "uri" in data
        )
        if self._call.method == "resources/read" and is_missing:
            code = self._call.version.resource_not_found_code
        return MCPError(code, error.message, data)

    def _check_input_request(self, method: str, params: Json) -> None:
        if CAPABILITIES_BY_METHOD.get(method) not in get_relayed_capabilities(self._upstream):
            raise UpstreamError(self._name, f"sent the unsupported input request {method[:100]!r}")
        require_capability(self._call, method, params)

    # The `RequestListener` interface.

    def reserve_memory(self, byte_count: int) -> None:
        self._channel.reserve_memory(byte_count)

    def mark_sent(self) -> None:
        self._channel.is_upstream_outcome_unknown = True

    async def handle_notification(self, method: str, params: Json) -> None:
        if method == "notifications/progress":
            await self._channel.send_progress(params)
        elif params.get("level") in LOG_LEVELS:
            await self._channel.send_log(params["level"], params)

    async def send_client_request(self, method: str, params: Json) -> Json:
        self._check_input_request(method, params)
        if self._call.version.has_input_required:  # its stream carries no requests, and this call cannot suspend
            raise UpstreamError(self._name, f"sent {method} as a request, not in an input_required result")
        if params.get("mode") == "url":
            params = {"elicitationId": secrets.token_urlsafe(), **params}
        return await self._channel.send_client_request(method, params)


def _drop_case_variants(params: Json) -> Json:
    """Go's JSON decoder ignores the case of keys, so `"URI"` would replace the `"uri"` that was authorized."""
    return {key: value for key, value in params.items() if key in _CHECKED_KEYS or key.casefold() not in _CHECKED_KEYS}


def _build_retry_params(input_responses: Json, state: object) -> Json:
    params: Json = {"inputResponses": input_responses} if input_responses else {}
    return params if state is None else params | {"requestState": state}


def _parse_input_requests(result: Json, upstream: str) -> dict[str, Any]:
    raw_requests = result.get("inputRequests") or {}
    if isinstance(raw_requests, dict) and all(isinstance(entry, dict) for entry in raw_requests.values()):
        input_requests = {key: {**entry, "params": entry.get("params") or {}} for key, entry in raw_requests.items()}
        if all(
            isinstance(entry.get("method"), str) and isinstance(entry["params"], dict)
            for entry in input_requests.values()
        ):
            return input_requests
    raise UpstreamError(upstream, INVALID_REPLY)
