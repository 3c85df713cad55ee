"""Serving one client on standard input and output."""

import asyncio
import secrets
from collections.abc import Awaitable, Coroutine
from typing import Any

from mcp_types import INVALID_REQUEST

from gatepost.app.transports.pipes import StdioStreams, reserve_stdio
from gatepost.app.transports.services import TransportServices
from gatepost.dispatch.admission import Reservation
from gatepost.dispatch.batches import check_batch, format_batch, run_batch
from gatepost.dispatch.subscriptions import Subscriptions
from gatepost.protocol.decoding import decode_message, find_request_id
from gatepost.protocol.errors import RequestRejectedError
from gatepost.protocol.messages import get_message_id, is_request, parse_call, parse_cancellation
from gatepost.protocol.replies import Reply, create_error_reply, create_rejection_reply
from gatepost.protocol.versions import LATEST_SESSION_VERSION, negotiate_session_version
from gatepost.providers.scope import RequestScope
from gatepost.utils.cancellation import CancellationShield
from gatepost.utils.encoding import encode_json
from gatepost.utils.task_set import TaskSet

EOF_GRACE_PERIOD = 0.2
"""Seconds that running requests get after the input ends, so that `echo ... | gatepost serve --stdio` gets replies."""


async def serve_stdio(services: TransportServices, max_size: int) -> None:
    async with reserve_stdio(max_size) as pipes:
        await services.runtime.start()
        try:
            await _StdioSession(services, pipes, max_size).serve()
        finally:
            await services.runtime.stop()


class _StdioSession:
    def __init__(self, services: TransportServices, pipes: StdioStreams, max_size: int) -> None:
        self._runtime, self._dispatcher, self._sessions, self._subscriptions, self._limits, self._observer = services
        self._pipes, self._max_size = pipes, max_size
        self._version = LATEST_SESSION_VERSION
        self._client: dict[str, Any] | None = None
        self._session_id = secrets.token_urlsafe()
        self._tasks = TaskSet()
        self._scopes: dict[int | str | None, set[RequestScope]] = {}  # by request id

    async def serve(self) -> None:
        """Serve until the input ends, which cancels the requests that are still running."""
        try:
            while (line := await self._pipes.read_line()) is not None:
                if len(line) > self._max_size or not line.isspace():
                    self._spawn(self._handle_line(line))
                    # A client that writes without reading must not make rejections accumulate.
                    if len(self._tasks) > self._limits.calls.capacity or self._limits.is_memory_low():
                        await self._pipes.flush()
            if self._tasks:
                await asyncio.wait(self._tasks.tasks, timeout=EOF_GRACE_PERIOD)
        finally:
            self._runtime.cancel_requests(set().union(*self._scopes.values()), "Standard input ended")
            self._pipes.unblock_writers()
            with CancellationShield() as shield:
                await shield.wait(list(self._tasks.tasks))

    async def _handle_line(self, line: bytes) -> None:
        reservation, message = Reservation(self._limits, None), None
        try:
            if len(line) > self._max_size:
                text = f"The message is larger than {self._max_size} bytes (max_body_size)"
                raise RequestRejectedError(INVALID_REQUEST, text)
            reservation.reserve_request(len(line))
            reservation.reserve_parsed_body(line)
            if type(message := decode_message(line)) is list:
                check_batch(message, self._version.name)
                if replies := await run_batch(message, reservation, self._handle_message):
                    await self._pipes.write(*format_batch(replies))
            elif reply := await self._handle_message(message, reservation):
                await self._pipes.write(reply.body)
        except RequestRejectedError as error:
            # There is no HTTP status, so the client waits for a reply with its id.
            request_id = find_request_id(line) if message is None else get_message_id(message)
            await self._pipes.write(create_error_reply(request_id, error).body)
        finally:
            reservation.release()

    async def _handle_message(self, message: Any, reservation: Reservation) -> Reply | None:
        if not is_request(message):
            await self._handle_notification(message)
            return None
        call = parse_call(message, self._version.name)
        try:
            reservation.admit_call()
        except RequestRejectedError as error:
            return create_rejection_reply(call, error)
        if call.method == "initialize":
            self._initialize_session(call.params)
        call.send_message = self._send_message
        if call.version.has_sessions:
            call.session_client, call.session_id = self._client, self._session_id
        async with self._runtime.open_scope(None, observer=self._observer) as scope:
            scope.on_long_running = reservation.finalize
            reply = await self._run_cancellable(call.id, scope, self._dispatcher.dispatch(call, scope, reservation))
        return reply and self._dispatcher.reserve_reply(call, reply, reservation)

    async def _handle_notification(self, message: dict[str, Any]) -> None:
        # Not through the session, since on stdio a 2026 client cancels in the same way.
        if cancellation := parse_cancellation(message):
            request_id, reason = cancellation
            for scope in self._scopes.get(request_id, ()):
                scope.signal.cancel(reason)
        else:
            await self._sessions.route_message(message, None, self._session_id)

    def _initialize_session(self, params: dict[str, Any]) -> None:
        if self._client is None and self._subscriptions is not None:
            self._spawn(self._stream_events(self._subscriptions))
        self._version = negotiate_session_version(params["protocolVersion"])
        self._client = {"info": params["clientInfo"], "capabilities": params["capabilities"]}

    async def _stream_events(self, subscriptions: Subscriptions) -> None:
        async with self._runtime.open_scope(None) as scope:
            stream = subscriptions.serve_session_stream(self._session_id, scope, self._send_message)
            await self._run_cancellable(None, scope, stream)

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Start eagerly, so that a message takes effect before the next is read."""
        self._tasks.add(asyncio.create_task(coroutine, eager_start=True))

    async def _run_cancellable[T](
        self, request_id: int | str | None, scope: RequestScope, operation: Awaitable[T]
    ) -> T:
        """Await `operation` with `scope` registered, so that a notification or the end of the input can cancel it."""
        (scopes := self._scopes.setdefault(request_id, set())).add(scope)
        try:
            return await operation
        finally:
            scopes.remove(scope)
            if not scopes:
                del self._scopes[request_id]

    async def _send_message(self, message: dict[str, Any] | None) -> None:
        if message is not None:
            await self._pipes.write(encode_json(message))
