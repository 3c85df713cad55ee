"""The runtime of a set of providers: its lifespan values, its requests in flight, and their shutdown."""

import asyncio
import contextvars
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from itertools import takewhile
from typing import Any

from gatepost.auth.identity import Identity
from gatepost.providers.client_channel import NULL_CHANNEL, NullClientChannel
from gatepost.providers.definition import Provider, build_bindings
from gatepost.providers.errors import ToolError
from gatepost.providers.lifespan import Lifespan
from gatepost.providers.request import RequestInfo
from gatepost.providers.scope import NO_HTTP_SCOPE, RequestScope, ScopeEnvironment
from gatepost.providers.signal import CancelSignal
from gatepost.providers.teardown import TEARDOWN_TIMEOUT
from gatepost.providers.thread_limiter import MAX_THREADS, ThreadLimiter
from gatepost.telemetry.observer import Observer
from gatepost.utils.cancellation import CancellationShield, wake_waiter

LATENCY_CHECK_INTERVAL = 0.01
"""Seconds. A request that is in flight at two consecutive checks is long-running, and starts its timers."""
GRACE_ITERATIONS = 8
"""Loop iterations by which a check is deferred, so that load alone does not make short requests start timers."""
SHUTDOWN_REASON = "The server is shutting down"
_LIFESPAN_FAILURE_MESSAGE = "The request was cancelled because a background task of the server failed"


class Runtime:
    """`start` and `stop` are reference-counted: only the last `stop` shuts down."""

    def __init__(
        self,
        providers: Iterable[Provider[Any]],
        teardown_timeout: float = TEARDOWN_TIMEOUT,
        drain_timeout: float = 25,
        before_start: Callable[[], None] = lambda: None,
        max_threads: int = MAX_THREADS,
        on_drain: Callable[[], None] = lambda: None,
    ) -> None:
        bindings = build_bindings(providers)
        self._teardown_timeout = teardown_timeout
        self._before_start = before_start
        self._drain_timeout = drain_timeout
        self._drain_timer: asyncio.TimerHandle | None = None
        self._is_past_drain_deadline = False
        self._latency_check_loop: asyncio.AbstractEventLoop | None = None
        self._start_count = 0
        self._in_flight: dict[RequestScope, Callable[[], None] | None] = {}
        self._idle_future: asyncio.Future[None] | None = None
        self._thread_limiter = ThreadLimiter(max_threads)
        self._is_aborting = False
        self.lifespan = Lifespan(bindings, self._abort_requests)
        self._on_drain = on_drain
        self._environment = ScopeEnvironment(
            bindings, self.lifespan.resolve_value, teardown_timeout, self._thread_limiter, self._release_scope
        )

    @property
    def is_draining(self) -> bool:
        return self._drain_timer is not None

    @property
    def is_past_drain_deadline(self) -> bool:
        return self._is_past_drain_deadline

    @property
    def is_unmanaged(self) -> bool:
        """Whether the lifespan values were started on first use, in which case no `stop` will follow."""
        return self.lifespan.is_running and not self._start_count

    @property
    def in_flight(self) -> Collection[RequestScope]:
        return self._in_flight

    async def ensure_running(self) -> None:
        """Start without a matching `stop`, for an app that receives no ASGI lifespan events."""
        self._before_start()
        await self.lifespan.start()

    async def start(self) -> None:
        self._start_count += 1
        try:
            await self.ensure_running()
        except BaseException:
            await self.stop()
            raise

    async def stop(self, *, drain: bool = False) -> None:
        """Cancel the requests in flight, after draining them if `drain` is true, then stop the lifespan values."""
        self._start_count -= 1
        if self._start_count:
            return
        try:
            with CancellationShield() as shield:
                if drain:
                    self.drain()
                    await shield.wait([self._get_idle_future()], self._drain_timeout)
                self.cancel_all()
                await shield.wait([self._get_idle_future()], self._teardown_timeout)
        finally:
            if self._drain_timer is not None:
                self._drain_timer.cancel()
            self._drain_timer, self._is_past_drain_deadline = None, False
            await self.lifespan.stop()

    async def stop_unmanaged(self) -> None:
        """Drain and stop values that were started on first use."""
        self._start_count += 1
        await self.stop(drain=True)

    def drain(self) -> None:
        """Let the requests in flight finish, and cancel those that remain after `drain_timeout`."""
        if self._drain_timer is None:
            self._drain_timer = asyncio.get_running_loop().call_later(self._drain_timeout, self._expire_drain)
            self._on_drain()

    def _expire_drain(self) -> None:
        self._is_past_drain_deadline = True
        self.cancel_all()

    def cancel_all(self) -> None:
        self.cancel_requests(self._in_flight, SHUTDOWN_REASON)

    def cancel_requests(self, scopes: Collection[RequestScope], reason: str) -> None:
        """Cancel for a shutdown. Sync handlers get half of `teardown_timeout` to return, then are abandoned."""
        for scope in scopes:
            scope.signal.cancel(reason)
        self._thread_limiter.abandon_threads(scopes, self._teardown_timeout / 2)

    async def _abort_requests(self, has_crashed: bool) -> None:
        """Roll the requests in flight back while the lifespan values are still open."""
        if has_crashed:  # unlike a cancelled request, an aborted one gets a reply
            for scope in self._in_flight:
                scope.abort(ToolError(_LIFESPAN_FAILURE_MESSAGE))
        self.cancel_all()
        self._is_aborting = True
        try:
            with CancellationShield() as shield:
                await shield.wait([self._get_idle_future()], self._teardown_timeout)
        finally:
            self._is_aborting = False

    def _get_idle_future(self) -> asyncio.Future[None]:
        if self._idle_future is None or self._idle_future.done():
            self._idle_future = asyncio.get_running_loop().create_future()
        if self._is_idle():
            wake_waiter(self._idle_future)
        return self._idle_future

    def _is_idle(self) -> bool:
        # A request that only waits for its client to read no longer needs the lifespan values.
        return not self._in_flight or (self._is_aborting and all(scope.is_closed for scope in self._in_flight))

    def open_scope(
        self,
        identity: Identity | None,
        http: Mapping[str, Any] = NO_HTTP_SCOPE,
        observer: Observer | None = None,
        *,
        parent_signal: CancelSignal | None = None,
        channel: NullClientChannel = NULL_CHANNEL,
        create_request_info: Callable[[], RequestInfo] = RequestInfo,
    ) -> RequestScope:
        """Return the scope of one request, which must be entered with `async with` immediately.

        `parent_signal` cancels the scope's own signal. The reverse does not hold, since other requests may share it.
        """
        scope = RequestScope(self._environment, identity, http, observer, channel, create_request_info)
        if (loop := scope._attach_to_loop()) is not self._latency_check_loop:
            self._latency_check_loop = loop
            loop.call_later(LATENCY_CHECK_INTERVAL, self._check_latency, loop, set(), context=contextvars.Context())
        self._in_flight[scope] = None
        if self._is_aborting:  # it must not get values that are about to stop
            scope.abort(ToolError(_LIFESPAN_FAILURE_MESSAGE))
        if parent_signal is not None:

            def propagate_cancellation() -> None:
                if parent_signal.cancelled:
                    scope.signal.cancel(parent_signal.reason)

            parent_signal._add_listener(propagate_cancellation)
            propagate_cancellation()
            self._in_flight[scope] = partial(parent_signal._remove_listener, propagate_cancellation)
        return scope

    def _release_scope(self, scope: RequestScope) -> None:
        if remove_listener := self._in_flight.pop(scope):
            remove_listener()
        if self._idle_future is not None and self._is_idle():
            wake_waiter(self._idle_future)

    def _check_latency(
        self, loop: asyncio.AbstractEventLoop, previous_scopes: set[RequestScope], iterations: int = GRACE_ITERATIONS
    ) -> None:
        """Start the timers of long-running requests. All requests share this timer, which stops when none is new."""
        if iterations and not self._in_flight.keys().isdisjoint(previous_scopes):
            loop.call_soon(self._check_latency, loop, previous_scopes, iterations - 1)
            return
        new_scopes = set()
        for scope in list(takewhile(lambda scope: not scope.is_past_latency_check, reversed(self._in_flight)))[::-1]:
            if scope in previous_scopes:
                scope.is_past_latency_check = True
                scope.start_timers()
            else:
                new_scopes.add(scope)
        if new_scopes:
            loop.call_later(LATENCY_CHECK_INTERVAL, self._check_latency, loop, new_scopes)
        else:
            self._latency_check_loop = None
