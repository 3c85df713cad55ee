"""What a running handler sends to the client: progress, log messages and input requests."""

import asyncio
import secrets
from collections.abc import Sequence
from typing import Any, get_args

import mcp_types as types
from mcp.server.connection import allowed_log_levels
from mcp.shared.subscriptions import ServerEvent
from pydantic import BaseModel

from gatepost.dispatch.admission import Reservation
from gatepost.dispatch.input_requests import (
    InputRound,
    build_elicitation_params,
    build_sampling_params,
    parse_response,
    require_capability,
)
from gatepost.dispatch.sessions import Sessions
from gatepost.protocol.messages import RpcCall
from gatepost.protocol.parsed_size import estimate_parsed_size
from gatepost.protocol.request_state import RequestState
from gatepost.protocol.value_limit import MAX_VALUES, has_too_many_values
from gatepost.providers.client_channel import ElicitationResponse, NullClientChannel
from gatepost.providers.errors import ToolError
from gatepost.providers.scope import RequestScope
from gatepost.utils.encoding import encode_json

LOG_LEVELS: tuple[types.LoggingLevel, ...] = get_args(types.LoggingLevel)


class ClientChannel(NullClientChannel):
    # Class-level defaults shorten the constructor, which every call runs.
    events: list[ServerEvent] | None = None
    """To publish once the call has committed."""
    is_upstream_outcome_unknown = False
    """Whether the call was sent to an upstream that has not reported a failure."""
    _round: InputRound | None = None
    _is_round_aborted = False
    _min_log_level: int | None = None

    def __init__(
        self,
        call: RpcCall,
        scope: RequestScope,
        sessions: Sessions,
        reservation: Reservation | None,
        request_state: RequestState | None,
    ) -> None:
        self._call = call
        self._scope = scope
        self._sessions = sessions
        self.reservation = reservation
        self.request_state = request_state

    @property
    def state(self) -> dict[str, Any]:
        """What the previous round stored in the `requestState`."""
        return {} if self.request_state is None else self.request_state.payload

    def reserve_memory(self, byte_count: int) -> None:
        """Charge `byte_count` to the request. Raises `MemoryLimitError`."""
        if self.reservation is not None:
            self.reservation.reserve(byte_count)

    async def send_progress(self, params: dict[str, Any]) -> None:
        token = (self._call.params.get("_meta") or {}).get("progressToken")
        if token is not None:
            await self._send_notification("notifications/progress", {**params, "progressToken": token})

    async def send_log(self, level: types.LoggingLevel, params: dict[str, Any]) -> None:
        if level not in LOG_LEVELS:
            raise ValueError(f"level must be one of {', '.join(LOG_LEVELS)}, got {level!r}")
        if LOG_LEVELS.index(level) >= await self.get_min_log_level():
            await self._send_notification("notifications/message", {**params, "level": level})

    async def get_min_log_level(self) -> int:
        """Return the index in `LOG_LEVELS` from which the client receives messages; past the end for none."""
        if self._min_log_level is None:
            call = self._call
            if call.session_id:
                level = await self._sessions.get_log_level(self._scope.identity, call.session_id)
                self._min_log_level = LOG_LEVELS.index(level)
            else:
                allowed_levels = allowed_log_levels(call.version.name, call.params.get("_meta"))
                self._min_log_level = len(LOG_LEVELS) - len(allowed_levels)
        return self._min_log_level

    def publish(self, event: ServerEvent) -> None:
        if self.events is None:
            self.events = []
        self.events.append(event)

    async def elicit[T: BaseModel](self, message: str, form: type[T], key: str | None) -> ElicitationResponse[T]:
        response = await self.send_client_request("elicitation/create", build_elicitation_params(message, form), key)
        result = parse_response(types.ElicitResult, response)
        data = parse_response(form, result.content or {}) if result.action == "accept" else None
        return ElicitationResponse(result.action, data)

    async def create_message(
        self, messages: str | Sequence[types.SamplingMessage], options: dict[str, Any], key: str | None
    ) -> types.CreateMessageResultWithTools:
        params = build_sampling_params(messages, options)
        response = await self.send_client_request("sampling/createMessage", params, key)
        return parse_response(types.CreateMessageResultWithTools, response)

    async def list_roots(self, key: str | None) -> list[types.Root]:
        return parse_response(types.ListRootsResult, await self.send_client_request("roots/list", {}, key)).roots

    async def send_client_request(self, method: str, params: dict[str, Any], key: str | None = None) -> dict[str, Any]:
        """Return the client's result. In a multi-round-trip request that lacks it, this aborts the round.

        Every input request that is made before the abort has interrupted the handler joins the same round trip.
        """
        scope = self._scope
        if not self._is_round_aborted or scope.was_interrupted or scope.has_ended:
            scope.check_open()
        require_capability(self._call, method, params)
        if not self._call.version.has_input_required:
            return await self._send_request_on_stream(method, params)
        if self._round is None:
            self._round = InputRound(self.state, self._call.params.get("inputResponses") or {})
        response = self._round.get_response(method, params, key)
        if not self._is_round_aborted:
            if response is not None:
                return response
            await self._wait_for_concurrent_requests(self._round)
            self._is_round_aborted = True
            scope.abort(self._round.create_error())
        unreachable: dict[str, Any] = await scope.wait(asyncio.get_running_loop().create_future())
        return unreachable

    async def _wait_for_concurrent_requests(self, input_round: InputRound) -> None:
        """Yield until a loop iteration adds no input request and starts no provider. None can start after an abort."""
        previous_counts = None
        while (counts := (input_round.request_count, self._scope.resolution_count)) != previous_counts:
            previous_counts = counts
            await asyncio.sleep(0)

    async def _send_request_on_stream(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        """A 2025 client receives the request on the call's stream, and posts its response separately."""
        call, request_id = self._call, secrets.token_urlsafe(9)
        if call.send_message is None or not call.session_id:
            raise ToolError(f"{method} requires a client that has a session and accepts text/event-stream")
        with self._sessions.expect_response(self._scope.identity, call.session_id, request_id) as response:
            await call.send_message({"jsonrpc": "2.0", "id": request_id, "method": method, "params": params})
            message = await self._scope.wait(response)
        if has_too_many_values([message]):
            raise ToolError(f"The client's response to {method} has more than {MAX_VALUES} JSON values")
        self.reserve_memory(2 * estimate_parsed_size(encode_json(message)))  # the request that carried it has ended
        match message:
            case {"result": dict() as result}:
                return result
            case {"error": {"message": str() as reason}}:
                raise ToolError(f"The client rejected {method}: {reason[:200]}")
        raise ToolError(f"The client's response to {method} is malformed")

    async def _send_notification(self, method: str, params: dict[str, Any]) -> None:
        if self._scope.signal.cancelled:
            await asyncio.sleep(0)  # a handler that awaits nothing else must still receive its cancellation
        elif self._call.send_message is not None:
            await self._call.send_message({"jsonrpc": "2.0", "method": method, "params": params})
