"""The streamable-HTTP endpoint: read one request, dispatch it, and respond."""

from collections.abc import Generator
from functools import partial
from types import coroutine
from typing import Any

import mcp_types as types
from starlette.types import Receive, Scope, Send

from gatepost.app.settings import Settings
from gatepost.app.transports.request_body import read_message
from gatepost.app.transports.responder import Responder
from gatepost.app.transports.services import TransportServices
from gatepost.auth.errors import MissingScopeError
from gatepost.dispatch.admission import SMALL_REPLY_SIZE, Reservation
from gatepost.dispatch.batches import HandleMessage, check_batch, run_batch
from gatepost.middleware.auth import IDENTITY_KEY
from gatepost.middleware.providers import start_on_first_use
from gatepost.middleware.responses import send_empty
from gatepost.protocol.decoding import ParseError
from gatepost.protocol.envelopes import EnvelopeCache
from gatepost.protocol.errors import OVERLOADED, RequestRejectedError
from gatepost.protocol.http_headers import (
    AcceptedMediaTypes,
    merge_repeated_headers,
    negotiate_media_types,
    parse_session_header,
)
from gatepost.protocol.messages import REQUEST_ID_TYPES, RpcCall, SendMessage, check_version, get_message_id, is_request
from gatepost.protocol.replies import Reply, create_error_reply, create_rejection_reply
from gatepost.protocol.session_id import create_session_id
from gatepost.protocol.versions import STATELESS_VERSIONS
from gatepost.providers.errors import RequestCancelled
from gatepost.providers.runtime import SHUTDOWN_REASON
from gatepost.providers.scope import RequestScope
from gatepost.utils.headers import collapse_repeats

_DEFAULT_VERSION = types.DEFAULT_NEGOTIATED_VERSION.encode()
_JSON_ONLY = AcceptedMediaTypes(json=True, event_stream=False)
_EVENT_STREAM_ONLY = AcceptedMediaTypes(json=False, event_stream=True)


class HttpEndpoint:
    """An ASGI app. It tears down before it responds, so unlike a REST endpoint it needs no `ProviderMiddleware`."""

    def __init__(self, services: TransportServices, settings: Settings) -> None:
        self._runtime, self._dispatcher, self._sessions, self._subscriptions, self._limits, self._observer = services
        self._envelopes = EnvelopeCache()
        self._max_body_size = settings["max_body_size"]
        self._body_time_limit = settings["body_timeout"], "The body"
        self._timeouts = settings["keepalive"], settings["write_timeout"]

    async def __call__(self, http: Scope, receive: Receive, send: Send) -> None:
        runtime = self._runtime
        if not runtime.lifespan.is_running and not await start_on_first_use(runtime, send):
            return
        headers, message, call = dict(pairs := http["headers"]), None, None
        version = headers.get(b"mcp-protocol-version", _DEFAULT_VERSION).decode("latin-1")
        async with runtime.open_scope(http.get(IDENTITY_KEY), http, self._observer) as scope:
            reservation = Reservation(self._limits, scope.identity, pairs)
            scope.on_long_running = reservation.finalize
            try:
                try:
                    if len(headers) < len(pairs):
                        headers = merge_repeated_headers(pairs)
                    if "," in version:
                        version = collapse_repeats(version)
                    session_header = headers.get(b"mcp-session-id")
                    session_id = None if session_header is None else parse_session_header(session_header, version)
                    if http["method"] != "POST":
                        return await self._serve_session(
                            scope, reservation, version, session_id, headers, receive, send
                        )
                    accepted = negotiate_media_types(headers.get(b"content-type", b""), headers.get(b"accept", b""))
                    try:
                        read_coroutine = read_message(headers, receive, reservation, self._max_body_size)
                        message = await scope.run(read_coroutine, self._body_time_limit)
                    except RequestCancelled as error:
                        raise _convert_read_cancellation(error, scope) from None
                    if type(message) is list:
                        check_batch(message, version)
                        responder = Responder(scope, reservation, receive, send, accepted, self._timeouts)
                        send_message = responder.send_message if accepted.event_stream else None
                        handle = partial(self._handle_batch_member, scope, version, session_id, headers, send_message)
                        return await _serve_batch(message, reservation, handle, responder)
                    if not is_request(message):
                        check_version(version)
                        await self._sessions.route_message(message, scope.identity, session_id)
                        return await send_empty(send, 202)
                    call = self._envelopes.parse_call(message, version, headers)
                    if not reservation.is_provisional:
                        reservation.admit_call()
                except RequestRejectedError as error:
                    responder = Responder(scope, reservation, receive, send, _JSON_ONLY, self._timeouts)
                    responder.stop()
                    await responder.finish(self._reject_message(error, message, call, scope))
                    return
                responder = Responder(scope, reservation, receive, send, accepted, self._timeouts)
                call.session_id = session_id
                call.send_message = responder.send_message if accepted.event_stream else None
                if call.method == "initialize":
                    session_id = create_session_id(call.params["clientInfo"], call.params["capabilities"])
                    responder.headers = [(b"mcp-session-id", session_id.encode())]
                try:
                    reply = await self._dispatcher.dispatch(call, scope, reservation)
                finally:
                    responder.stop()
                if reply is None:
                    reply = self._create_shutdown_reply(call, scope)
                elif len(reply.body) > SMALL_REPLY_SIZE:
                    reply = self._dispatcher.reserve_reply(call, reply, reservation)
                # Under load, other requests then run before any writes, each of which leaves the CPU's caches cold.
                await _yield_to_loop()
                await responder.finish(reply)
            finally:
                reservation.release()

    async def _handle_batch_member(
        self,
        batch_scope: RequestScope,
        version: str,
        session_id: str | None,
        headers: dict[bytes, bytes],
        send_message: SendMessage | None,
        message: Any,
        reservation: Reservation,
    ) -> Reply | None:
        """Handle `message` in a scope of its own, which is cancelled with `batch_scope`."""
        call, identity = None, batch_scope.identity
        try:
            if not is_request(message):
                await self._sessions.route_message(message, identity, session_id)
                return None
            call = self._envelopes.parse_call(message, version, headers)
            reservation.admit_call()
        except RequestRejectedError as error:
            return self._reject_message(error, message, call, batch_scope)
        call.session_id, call.send_message = session_id, send_message
        http, signal = batch_scope.http, batch_scope.signal
        async with self._runtime.open_scope(identity, http, self._observer, parent_signal=signal) as scope:
            scope.on_long_running = batch_scope.start_timers
            try:
                reply = await self._dispatcher.dispatch(call, scope, reservation)
            except MissingScopeError as error:  # a 403 would hide the outcome of the other messages
                rejection = RequestRejectedError(types.INVALID_REQUEST, error.description, {"error": error.error})
                return create_error_reply(call.id, rejection)
        if reply is None:
            return self._create_shutdown_reply(call, scope)
        return self._dispatcher.reserve_reply(call, reply, reservation)

    def _create_shutdown_reply(self, call: RpcCall, scope: RequestScope) -> Reply | None:
        """A client that did not cancel the call itself would wait for a reply until its own timeout."""
        if scope.signal.reason is not SHUTDOWN_REASON:
            return None
        return self._dispatcher.create_failure_reply(call, f"{SHUTDOWN_REASON}; the request was cancelled", "cancelled")

    async def _serve_session(
        self,
        scope: RequestScope,
        reservation: Reservation,
        version: str,
        session_id: str | None,
        headers: dict[bytes, bytes],
        receive: Receive,
        send: Send,
    ) -> None:
        """Serve a 2025 client's GET, which opens its standalone stream, or its DELETE, which ends its session."""
        reservation.reserve_request(0)
        method = scope.http["method"]
        if method == "DELETE" and session_id:
            await self._sessions.end_session(scope.identity, session_id)
            return await send_empty(send, 204)
        is_stream_request = method == "GET" and b"text/event-stream" in headers.get(b"accept", b"").lower()
        if not is_stream_request or self._subscriptions is None or version in STATELESS_VERSIONS:
            raise RequestRejectedError(types.INVALID_REQUEST, "This endpoint accepts only POST requests", status=405)
        reservation.admit_call()
        responder = Responder(scope, reservation, receive, send, _EVENT_STREAM_ONLY, self._timeouts)
        try:
            await self._subscriptions.serve_session_stream(session_id, scope, responder.send_message)
        finally:
            responder.stop()
        await responder.finish(None)

    def _reject_message(
        self, error: RequestRejectedError, message: Any, call: RpcCall | None, scope: RequestScope
    ) -> Reply:
        request_id = error.request_id if isinstance(error, ParseError) else get_message_id(message)
        reply = create_error_reply(request_id, error) if call is None else create_rejection_reply(call, error)
        method = message.get("method") if isinstance(message, dict) else None
        self._observer.record_rejection(
            reply.outcome,
            scope.identity,
            request_id if type(request_id) in REQUEST_ID_TYPES else None,
            method[:100] if type(method) is str else None,
        )
        return reply


def _convert_read_cancellation(error: RequestCancelled, scope: RequestScope) -> RequestRejectedError:
    if scope.has_timed_out:
        return RequestRejectedError(types.INVALID_REQUEST, f"{error} (body_timeout)", status=408)
    return RequestRejectedError(OVERLOADED, str(error), status=503, retry_after=1)


async def _serve_batch(
    messages: list[Any], reservation: Reservation, handle: HandleMessage, responder: Responder
) -> None:
    try:
        replies = await run_batch(messages, reservation, handle)
    finally:
        responder.stop()
    await responder.finish_batch(replies)


@coroutine
def _yield_to_loop() -> Generator[None]:
    """`asyncio.sleep(0)`, in one frame."""
    yield
