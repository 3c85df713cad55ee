"""Running a request's coroutine under its cancellation signal and its timeout."""

import asyncio
from asyncio import current_task
from collections.abc import Awaitable, Callable, Coroutine
from time import monotonic
from typing import Any

import anyio

from gatepost.providers.errors import CallTimeoutError, RequestCancelled
from gatepost.providers.signal import CancelSignal
from gatepost.utils.exceptions import convert_to_exception, is_coroutine_closing


class CancellableRunner:
    """The base class of `RequestScope`, which handles cancellation and timeouts and is independent of providers."""

    __slots__ = (
        "_abort_cause",
        "_cancel_scope",
        "_deadline",
        "_interrupted_task",
        "_loop",
        "_running_task",
        "_time_limit",
        "_timer",
        "has_ended",
        "is_long_running",
        "is_past_latency_check",
        "on_long_running",
        "signal",
        "was_interrupted",
    )

    def __init__(self, signal: CancelSignal) -> None:
        self.signal = signal
        self.has_ended = self.is_past_latency_check = self.was_interrupted = False
        self.is_long_running = False
        """Whether the request has started its timeout timer and its disconnect monitoring."""
        self.on_long_running: Callable[[], object] | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._running_task: asyncio.Task[Any] | None = None
        self._interrupted_task: asyncio.Task[Any] | None = None
        self._cancel_scope: anyio.CancelScope | None = None
        self._abort_cause: Exception | None = None
        self._time_limit: tuple[float, str] | None = None
        self._deadline = 0.0
        self._timer: asyncio.TimerHandle | None = None

    async def run[T](self, coroutine: Coroutine[Any, Any, T], time_limit: tuple[float, str] | None = None) -> T:
        """Await `coroutine` in the current task. Cancelling the signal interrupts it, and raises `RequestCancelled`.

        `time_limit` is the timeout in seconds, and the subject of the timeout's error message.
        """
        signal, task = self.signal, current_task(self._loop or self._attach_to_loop())
        if signal._cancelled:
            coroutine.close()
            raise RequestCancelled(signal.reason)
        assert task is not None
        self._running_task, initial_cancel_count = task, task.cancelling()
        if time_limit is not None:
            self._time_limit, self._deadline = time_limit, monotonic() + time_limit[0]
            if self.is_long_running:
                self._start_timer()
        try:
            try:
                return await coroutine
            finally:
                self._running_task = None
                if self._interrupted_task is task:
                    self._interrupted_task = None
                    task.uncancel()
                if self._timer is not None:
                    self._timer.cancel()
                if time_limit is not None and monotonic() > self._deadline:
                    self._abort_on_timeout()  # the coroutine blocked the loop, so the timer could not fire
                self._time_limit = self._timer = None
        except asyncio.CancelledError as cancellation:
            if task.cancelling() > initial_cancel_count:
                signal.cancel("The server cancelled the request")
                raise
            signal.raise_if_cancelled()
            raise RuntimeError("The handler awaited a task or future that was cancelled") from cancellation
        except BaseException as error:
            if isinstance(error, Exception) or is_coroutine_closing(error):
                raise
            raise convert_to_exception(error, "The handler") from error

    async def run_in_cancel_scope[T](self, function: Callable[..., Awaitable[T]], *args: Any) -> T:
        """Like `run`, for another framework's code. It uses an anyio cancel scope, which waits for worker threads."""
        self._attach_to_loop()
        self.signal.raise_if_cancelled()
        try:
            with anyio.CancelScope() as self._cancel_scope:
                return await function(*args)
        except (SystemExit, KeyboardInterrupt) as error:
            raise convert_to_exception(error, "The handler") from error
        raise RequestCancelled(self.signal.reason)

    def abort(self, cause: Exception) -> None:
        """Cancel the request, and record `cause` as its failure."""
        if not (self.has_ended or self.signal.cancelled):
            self._abort_cause = cause
            self.signal.cancel(str(cause))

    @property
    def has_timed_out(self) -> bool:
        return isinstance(self._abort_cause, CallTimeoutError)

    def start_timers(self) -> None:
        """Start the timeout timer and call `on_long_running`. Deferred, so short requests need no timer or task."""
        if not self.is_long_running:
            self.is_long_running = True
            self._start_timer()
            if self.on_long_running is not None:
                self.on_long_running()

    def _attach_to_loop(self) -> asyncio.AbstractEventLoop:
        loop = self._loop = self.signal._listeners[self._on_cancel] = asyncio.get_running_loop()
        return loop

    def _start_timer(self) -> None:
        if self._time_limit is not None:
            self._timer = asyncio.get_running_loop().call_later(self._deadline - monotonic(), self._abort_on_timeout)

    def _abort_on_timeout(self) -> None:
        if self._time_limit is not None:
            self.abort(CallTimeoutError(f"{self._time_limit[1]} timed out after {self._time_limit[0]:g} s"))

    def _on_cancel(self) -> None:
        # Deferred by one loop iteration, so that tasks in `signal.wait()` resume first.
        asyncio.get_running_loop().call_soon(self._interrupt)

    def _interrupt(self) -> None:
        self.was_interrupted = True
        if self._cancel_scope is not None:
            self._cancel_scope.cancel()
        if self._running_task is not None:
            self._interrupted_task = self._running_task
            self._running_task.cancel()
