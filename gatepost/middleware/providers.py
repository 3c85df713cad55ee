"""A provider scope and a cancel signal for each HTTP request."""

import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import anyio
from starlette.types import Message, Receive, Scope, Send

from gatepost.middleware.access_policy import ServerPolicySource
from gatepost.middleware.auth import IDENTITY_KEY
from gatepost.middleware.disconnect import DisconnectWatcher
from gatepost.middleware.events import EventBuffer, NonPublishingChannel
from gatepost.middleware.lifespan import run_nested_lifespan
from gatepost.middleware.responses import send_empty, send_error_response
from gatepost.middleware.server_runtime import ServerRuntime
from gatepost.middleware.signals import create_shutdown_hook
from gatepost.providers.context import Context, RequestContext
from gatepost.providers.definition import Provider
from gatepost.providers.errors import RequestCancelled
from gatepost.providers.outcome import log_teardown_errors
from gatepost.providers.runtime import Runtime
from gatepost.providers.scope import RequestScope

logger = logging.getLogger("gatepost")

SCOPE_KEY = "gatepost.providers"
MAX_BUFFERED_BYTES = 4 * 1024 * 1024
"""The maximum size of a response that is buffered until its providers have committed."""
_BUFFERED_MESSAGE_TYPES = ("http.response.start", "http.response.body", "http.response.pathsend")
_NON_PUBLISHING_CHANNEL = NonPublishingChannel("pass server.providers to ProviderMiddleware, not a list of providers")


def get_context(scope: Mapping[str, Any]) -> Context:
    """Return the `Context` of a request that has passed through `ProviderMiddleware`.

    Args:
        scope: The request's ASGI scope, such as Starlette's `request.scope`.

    Returns:
        The context to pass to a provider's `use`, or to `use_auth`.

    Raises:
        RuntimeError: No `ProviderMiddleware` is in front of the route.
    """
    if SCOPE_KEY not in scope:
        raise RuntimeError("This request has no context: put ProviderMiddleware in front of its route")
    return RequestContext(scope[SCOPE_KEY])


class ProviderMiddleware(ServerPolicySource):
    """Gives each HTTP request its providers, and tears them down before the response completes.

    Add it inside `AuthMiddleware`. The app is cancelled if the client disconnects. A disconnect, an exception or a
    status of 400 or higher rolls the providers back.

    Args:
        app: The ASGI app whose handlers use the providers.
        providers: A list of providers, or `server.providers` to share those of a server, including its lifespan
            values. `ctx.publish` requires `server.providers`.
    """

    def __init__(self, app: Any, providers: Iterable[Provider[Any]] | Runtime = ()) -> None:
        self._app = app
        self._runtime: Runtime = (
            providers
            if isinstance(providers, Runtime)
            else Runtime(_add_shutdown_hook(providers, lambda: self._runtime))
        )
        self._server_runtime = providers if isinstance(providers, ServerRuntime) else None
        self.server_policy = self._server_runtime.access_policy if self._server_runtime else None
        """The policy for an `AuthMiddleware` in front. Internal."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        runtime = self._runtime
        if scope["type"] != "http":
            app = partial(run_nested_lifespan, runtime, self._app) if scope["type"] == "lifespan" else self._app
            await app(scope, receive, send)
            return
        if not runtime.lifespan.is_running and not await start_on_first_use(runtime, send):
            return
        server_runtime = self._server_runtime
        events = EventBuffer(server_runtime.publish_events if server_runtime else None)
        channel = events if server_runtime else _NON_PUBLISHING_CHANNEL
        async with runtime.open_scope(scope.get(IDENTITY_KEY), scope, channel=channel) as request:
            await self._run_app(request, events, receive, send)

    async def _run_app(self, request: RequestScope, events: EventBuffer, receive: Receive, send: Send) -> None:
        watcher = DisconnectWatcher(receive, request.signal)
        response = _ResponseBuffer(send, request, watcher, events)
        request.on_long_running = watcher.start
        try:
            await request.run_in_cancel_scope(
                self._app, {**request.http, SCOPE_KEY: request}, watcher.receive, response.send
            )
            if not request.has_ended:
                request.signal.raise_if_cancelled()
                raise RuntimeError("The app returned without finishing its response")
        except BaseException as error:
            log_teardown_errors((await request.close(error)).new_errors)
            if not (request.is_cancelled and isinstance(error, Exception)):
                raise
            await response.send_client_closed()
        finally:
            watcher.close()
            events.is_closed = True
            await events.flush()  # those of background tasks, which run after the response


def _add_shutdown_hook(providers: Iterable[Provider[Any]], get_runtime: Callable[[], Runtime]) -> list[Provider[Any]]:
    """Prepend the shutdown hook if there are lifespan values. Otherwise the ASGI server's shutdown suffices."""
    providers = list(providers)
    has_lifespan_values = any(getattr(provider, "is_lifespan", False) for provider in providers)
    return [create_shutdown_hook(get_runtime), *providers] if has_lifespan_values else providers


async def start_on_first_use(runtime: Runtime, send: Send) -> bool:
    """Start an app that receives no lifespan events. If that fails, respond with 503 and return `False`."""
    try:
        await runtime.ensure_running()
    except Exception:
        logger.exception("The server could not start")
        await send_error_response(send, 503, "not_started", "The server could not start; see its log for the cause")
        return False
    return True


class _ResponseBuffer:
    """Wraps `send`, and buffers the end of a response until provider teardown completes."""

    __slots__ = ("_buffer", "_events", "_remaining_bytes", "_request", "_send", "_state", "_status", "_watcher")

    def __init__(self, send: Send, request: RequestScope, watcher: DisconnectWatcher, events: EventBuffer) -> None:
        self._events = events
        self._send = send
        self._request = request
        self._watcher = watcher
        self._buffer: list[Message] = []
        self._status = 200
        self._remaining_bytes: int | None = None
        """The number of body bytes not yet received, if `Content-Length` is set."""
        self._state = "unsent"

    async def send(self, message: Message) -> None:
        if self._state == "replaced":
            return
        message_type = message["type"]
        if self._request.has_ended or message_type not in _BUFFERED_MESSAGE_TYPES:
            if self._buffer:
                await self._flush()
            self._state = "started"
            if message_type != "http.response.start" and not message.get("more_body"):
                self._watcher.mark_response_sent()
            return await self._send(message)
        self._buffer.append(message)
        if message_type == "http.response.start":
            headers = {name.lower(): value for name, value in message.get("headers", ())}
            self._status = message["status"]
            self._remaining_bytes = int(headers[b"content-length"]) if b"content-length" in headers else None
            is_event_stream = headers.get(b"content-type", b"").startswith(b"text/event-stream")
            if is_event_stream or (self._remaining_bytes or 0) > MAX_BUFFERED_BYTES:
                await self._flush()
            return
        if self._remaining_bytes is not None:
            self._remaining_bytes -= len(message.get("body", b""))
        if not message.get("more_body") or self._remaining_bytes == 0:
            await self._finish_response()
        elif self._remaining_bytes is None or self._state == "started":
            await self._flush()

    async def send_client_closed(self) -> None:
        """Send status 499 to a disconnected client, because outer middleware treats a missing response as an error."""
        if self._state == "unsent":
            self._state = "replaced"
            await send_empty(self._send, 499)

    async def _finish_response(self) -> None:
        failed = self._status >= 400
        # If cancelled during the commit, `close` would raise instead of returning the outcome.
        with anyio.CancelScope(shield=True) if self._events.events else nullcontext():
            failure = RuntimeError(f"The response's status is {self._status}") if failed else None
            outcome = await self._request.close(failure)
        self._watcher.mark_response_sent()
        self._events.is_committed = outcome.is_success
        await self._events.flush()
        log_teardown_errors(outcome.new_errors)
        if failed or outcome.is_success:
            return await self._flush()
        self._buffer.clear()
        if self._request.is_cancelled:
            raise RequestCancelled(self._request.signal.reason)
        started, self._state = self._state == "started", "replaced"
        if not started:  # else the response stays unfinished, and the server drops the connection
            await send_error_response(
                self._send, 500, "server_error", "Provider teardown failed, so the request was not committed"
            )

    async def _flush(self) -> None:
        self._state = "started"
        messages, self._buffer = self._buffer, []
        for message in messages:
            await self._send(message)
