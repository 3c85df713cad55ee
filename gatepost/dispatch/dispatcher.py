"""One request, from a valid call to its reply: find the handler, apply policy and limits, run it, tear down."""

import logging
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import mcp_types as types
from mcp.shared.exceptions import MCPError
from pydantic import ValidationError

from gatepost.auth.identity import get_caller_key
from gatepost.dispatch.admission import SMALL_REPLY_SIZE, MemoryLimitError, Reservation
from gatepost.dispatch.client_channel import ClientChannel
from gatepost.dispatch.errors import ErrorDetails, ErrorHandler, get_public_error, report_error
from gatepost.dispatch.handshake import HandshakeServer
from gatepost.dispatch.observation import observe_call
from gatepost.dispatch.rate_limits import RateLimiter
from gatepost.dispatch.sessions import Sessions
from gatepost.dispatch.single_use import claim_call, get_claim_ids, is_already_charged
from gatepost.dispatch.subscriptions import Subscriptions
from gatepost.handlers.arguments import InvalidArgumentsError
from gatepost.handlers.base import Handler
from gatepost.handlers.catalog import Catalog
from gatepost.handlers.list_cache import ListCache
from gatepost.protocol.http_headers import check_mirrored_headers
from gatepost.protocol.item_kinds import KINDS_BY_LIST_METHOD
from gatepost.protocol.messages import RpcCall
from gatepost.protocol.replies import Reply, create_error_reply, create_rejection_reply, create_result_reply
from gatepost.protocol.request_state import InputRequiredError, RequestState, RequestStateCodec
from gatepost.protocol.results import ResultSerializer, ToolResultError
from gatepost.providers.context import Context, RequestContext
from gatepost.providers.errors import CallTimeoutError
from gatepost.providers.outcome import Outcome
from gatepost.providers.scope import RequestScope
from gatepost.storage.claims import ClaimStore
from gatepost.utils.validation_errors import summarize_validation_error

logger = logging.getLogger("gatepost")

_HANDLER_METHODS = {"tools/call", "resources/read", "prompts/get", "completion/complete"}
_OUTCOMES_BY_ERROR: dict[type, str] = {
    InvalidArgumentsError: "invalid",
    CallTimeoutError: "timeout",
    MemoryLimitError: "overloaded",
}
_INTERRUPTED_OUTCOMES = ("cancelled", "timeout", "overloaded")


@dataclass(eq=False, repr=False)
class Dispatcher:
    """The one path of every call, from HTTP, stdio or `Server.handle`. Its collaborators are private."""

    _catalog: Catalog
    _list_cache: ListCache
    _handshake_server: HandshakeServer
    _serializer: ResultSerializer
    _sessions: Sessions
    _state_codec: RequestStateCodec
    _claims: ClaimStore
    _rate_limiter: RateLimiter
    _subscriptions: Subscriptions | None
    _on_error: ErrorHandler
    _default_timeout: float

    def dispatch(
        self, call: RpcCall, scope: RequestScope, reservation: Reservation | None = None
    ) -> Awaitable[Reply | None]:
        """Return the reply, or `None` if the request was cancelled. Raises `MissingScopeError`."""
        if scope.observer is not None and scope.observer.is_enabled():
            return observe_call(scope.observer, partial(self._dispatch, call, scope, reservation), call, scope)
        return self._dispatch(call, scope, reservation)

    def reserve_reply(self, call: RpcCall, reply: Reply, reservation: Reservation) -> Reply:
        """Return `reply`, or an error if there is no memory to hold it until the client has read it."""
        try:
            reservation.reserve_reply(len(reply.body))
        except MemoryLimitError as error:
            return self.create_failure_reply(call, str(error), "overloaded")
        return reply

    def create_failure_reply(self, call: RpcCall, text: str, outcome: str, code: int = types.INTERNAL_ERROR) -> Reply:
        """Return an error result for a tool call, which a model can read, and a JSON-RPC error for other requests."""
        if call.method == "tools/call":
            result = self._serializer.serialize_text(text, call.version, is_error=True)
            return create_result_reply(call.id, result, outcome)
        return replace(create_error_reply(call.id, MCPError(code, text)), outcome=outcome)

    async def _dispatch(self, call: RpcCall, scope: RequestScope, reservation: Reservation | None) -> Reply | None:
        # Before the first await, so that no cancellation is missed.
        topic = call.session_id and self._sessions.watch_cancellation(scope, call.session_id, call.id)
        catalog = self._catalog
        try:
            registries = await catalog.get_registries(call, scope) if catalog.sources else ()
            if call.method in KINDS_BY_LIST_METHOD and not scope.signal.cancelled:
                return create_result_reply(call.id, self._list_cache.get_result(call, scope.identity, registries))
            if call.method not in _HANDLER_METHODS:
                _mark_reference_cycles(reservation)
                return await self._dispatch_without_handler(call, scope)
            handler, raw_arguments = catalog.find_handler(call, scope.identity, registries)
            scope.handler_name = handler.name
            if handler.scopes:
                catalog.require_scopes(handler, scope.identity)
            if handler.mirrored_schema and scope.http and call.version.has_mirrored_headers:
                check_mirrored_headers(handler.mirrored_schema, raw_arguments, scope.http["headers"])
            if handler.item_sizes and reservation is not None:
                reservation.reserve_arguments(handler.item_sizes)
            state = None
            if call.params.get("requestState") is not None and call.version.has_input_required:
                state = self._state_codec.decode(call, scope.identity)
            channel = ClientChannel(call, scope, self._sessions, reservation, state)
            scope.bind_call(channel, call.create_request_info)
            if state is not None:
                return await self._run_later_round(call, handler, raw_arguments, scope, channel, state)
            if handler.rates or self._rate_limiter.caller_rates:
                await self._rate_limiter.charge_call(scope, handler.key, handler.rates)
            return await self._run_handler(call, handler, raw_arguments, scope, channel)
        except MemoryLimitError as error:
            return self.create_failure_reply(call, str(error), "too_large")
        except ValidationError as error:
            message = f"Invalid request: {summarize_validation_error(error)}"
            return create_error_reply(call.id, MCPError(types.INVALID_PARAMS, message))
        except MCPError as error:
            return create_rejection_reply(call, error)
        finally:
            if topic:
                self._sessions.unwatch_cancellation(scope, topic)

    async def _dispatch_without_handler(self, call: RpcCall, scope: RequestScope) -> Reply | None:
        if scope.signal.cancelled:
            failure = (await scope.close()).failure
            if scope.is_cancelled or failure is None:
                return None
            raise MCPError(types.INTERNAL_ERROR, str(get_public_error(failure) or "Internal error"))
        if call.method == "subscriptions/listen" and self._subscriptions is not None:
            if (result := await self._subscriptions.serve_listen_stream(call, scope)) is None:
                return None
            return create_result_reply(call.id, self._serializer.serialize_result(result, call.version))
        body = await self._handshake_server.handle_call(call, scope.identity)
        return create_result_reply(call.id, body) if (await scope.close()).is_success else None

    async def _run_later_round(
        self,
        call: RpcCall,
        handler: Handler,
        raw_arguments: Mapping[str, Any],
        scope: RequestScope,
        channel: ClientChannel,
        state: RequestState,
    ) -> Reply | None:
        """Run a call that has a `requestState`, and keep that claimed unless the call provably had no effect."""
        caller = get_caller_key(scope.identity)
        await claim_call(self._claims, state, caller)
        may_have_effect = False
        try:
            if handler.rates or self._rate_limiter.caller_rates:
                input_responses = call.params.get("inputResponses") or {}
                if not await is_already_charged(self._claims, state, caller, input_responses):
                    await self._rate_limiter.charge_call(scope, handler.key, handler.rates)
            may_have_effect = not scope.signal.cancelled  # if it is already cancelled, the handler will not start
            reply = await self._run_handler(call, handler, raw_arguments, scope, channel)
            outcome = "cancelled" if reply is None else reply.outcome
            if outcome == "input_required":
                may_have_effect = False
            elif may_have_effect and outcome != "ok" and not scope.may_have_committed:
                # Without a provider to roll back, the effects of an interrupted handler remain.
                is_partial = outcome in _INTERRUPTED_OUTCOMES and handler.has_local_effects and not scope.has_teardown
                may_have_effect = is_partial or channel.is_upstream_outcome_unknown
            return reply
        finally:
            if not may_have_effect:
                await self._claims.release_claim(state.call_id)

    async def _run_handler(
        self,
        call: RpcCall,
        handler: Handler,
        raw_arguments: Mapping[str, Any],
        scope: RequestScope,
        channel: ClientChannel,
    ) -> Reply | None:
        time_limit, reservation = (handler.timeout or self._default_timeout, handler.timeout_label), channel.reservation
        try:
            result = await scope.run(_invoke_handler(call, handler, raw_arguments, RequestContext(scope)), time_limit)
            if len(result) > SMALL_REPLY_SIZE and reservation is not None:
                # Before the commit, so that a result that cannot be delivered is rolled back.
                reservation.reserve_reply(len(result) + len(create_result_reply(call.id, b"").body))
        except BaseException as error:
            result = b""  # frees a result that exceeded the memory limit
            outcome = await scope.close(error)
            if not isinstance(error, Exception):
                raise
        else:
            if scope.try_close_synchronously() or (outcome := await scope.close()).is_success:
                if channel.events and self._subscriptions is not None:
                    await self._subscriptions.publish_after_commit(channel.events)
                if scope.has_provider_error:
                    _mark_reference_cycles(reservation)
                return create_result_reply(call.id, result)
        _mark_reference_cycles(reservation)
        try:
            return await self._report_failure(call, handler, scope, channel, outcome)
        finally:
            del outcome  # the tracebacks of its errors refer to this frame

    async def _report_failure(
        self, call: RpcCall, handler: Handler, scope: RequestScope, channel: ClientChannel, outcome: Outcome
    ) -> Reply | None:
        errors = outcome.errors
        if scope.is_cancelled:
            for error in outcome.teardown_errors:
                logger.warning("A teardown failed after %r was cancelled: %r", handler.name, error)
            return None
        if isinstance(outcome.failure, InputRequiredError):
            if not outcome.teardown_errors:
                return await self._create_input_required_reply(call, scope, channel.request_state, outcome.failure)
            errors = outcome.teardown_errors  # the rollback failed, so the handler must not run again
        public_error = None
        for error in errors:
            if (candidate := get_public_error(error)) is None:
                await report_error(self._on_error, error, ErrorDetails(handler.name, scope.request))
            elif public_error is None:
                public_error = candidate
        if isinstance(public_error, MCPError):
            return create_error_reply(call.id, public_error, call.version)
        if isinstance(public_error, ToolResultError):
            return create_result_reply(call.id, public_error.result, "error")
        text = None if public_error is None else str(public_error)
        outcome_name = _OUTCOMES_BY_ERROR.get(type(public_error), "error")
        if call.method == "tools/call":
            return self.create_failure_reply(call, "Tool execution failed" if text is None else text, outcome_name)
        code = types.INVALID_PARAMS if isinstance(public_error, InvalidArgumentsError) else types.INTERNAL_ERROR
        return self.create_failure_reply(call, text or "Internal error", outcome_name, code)

    async def _create_input_required_reply(
        self, call: RpcCall, scope: RequestScope, previous: RequestState | None, error: InputRequiredError
    ) -> Reply:
        result: dict[str, Any] = {"resultType": "input_required"}
        if error.input_requests:
            result["inputRequests"] = error.input_requests
        call_id, epoch_id = await get_claim_ids(self._claims, previous, get_caller_key(scope.identity))
        result["requestState"] = self._state_codec.encode(error.state, call, scope.identity, call_id, epoch_id)
        return create_result_reply(call.id, self._serializer.serialize_result(result, call.version), "input_required")


async def _invoke_handler(call: RpcCall, handler: Handler, raw_arguments: Mapping[str, Any], ctx: Context) -> bytes:
    # Nested, so that the validated arguments are freed before the result is serialized.
    return handler.serialize(call, await handler.invoke(call, handler.validate(raw_arguments), ctx))


def _mark_reference_cycles(reservation: Reservation | None) -> None:
    if reservation is not None:
        reservation.may_leave_cycles = True
