"""Starting and stopping a server's `@lifespan` values."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from gatepost.providers.definition import Bindings, Provider
from gatepost.providers.errors import RequestCancelled
from gatepost.providers.outcome import log_teardown_errors
from gatepost.providers.scope import RequestScope, ScopeEnvironment
from gatepost.utils.cancellation import CancellationShield, wake_waiter


def get_lifespan_bindings(bindings: Bindings) -> Bindings:
    return {key: binding for key, binding in bindings.items() if binding.is_lifespan}


class Lifespan:
    """Owns the values in a dedicated task, which also tears them down if the loop shuts down without a `stop`."""

    def __init__(self, bindings: Bindings, abort_requests: Callable[[bool], Awaitable[None]]) -> None:
        """`abort_requests(has_crashed)` is awaited before the values stop for any reason other than `stop`."""
        self._bindings = bindings
        self._abort_requests = abort_requests
        self.is_running = False
        self._scope: RequestScope | None = None
        self._task: asyncio.Task[list[BaseException]] | None = None

    async def start(self) -> None:
        """Start every value, or raise the first startup error. Concurrent callers share one startup."""
        while self._task is not None and not self._task.done() and self._started.done() and not self.is_running:
            await asyncio.wait([self._task])  # the previous values are still stopping
        if self._task is None or self._task.done():
            loop = asyncio.get_running_loop()
            self._started: asyncio.Future[None] = loop.create_future()
            self._stop_requested = loop.create_future()
            # An empty context, so that a start on first use retains none of that request's context variables.
            self._task = loop.create_task(self._run_lifespan(), context=contextvars.Context())
        task = self._task
        futures: list[asyncio.Future[Any]] = [self._started, task]
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            raise (task.result() or [RuntimeError("The server was stopped during startup")])[0]

    async def stop(self) -> None:
        """Tear down the values in reverse order, and raise the first teardown error."""
        task = self._task
        if task is None or task.done():
            return
        wake_waiter(self._stop_requested)
        if not self._started.done():
            task.cancel()
        with CancellationShield() as shield:
            await shield.wait([task])
        if not task.cancelled() and task.result():
            raise task.result()[0]

    def get[T](self, provider: Provider[T]) -> T:
        if self._scope is None:
            raise RuntimeError(f"{provider.name!r} is not available: the server is not running (`async with server:`)")
        return self._scope.get_resolved_value(provider)

    async def resolve_value(self, provider: Provider[Any]) -> Any:
        return self.get(provider)

    async def _run_lifespan(self) -> list[BaseException]:
        scope = RequestScope(ScopeEnvironment(get_lifespan_bindings(self._bindings)))
        errors: list[BaseException] = []
        is_cancelled = False
        try:
            await scope.run(self._start_and_wait(scope))
        except asyncio.CancelledError:
            is_cancelled = True  # the loop is shutting down, which is not an error
        except RequestCancelled:
            pass  # a value failed after startup; `close` returns the cause
        except Exception as error:
            errors.append(error)
        was_running, self.is_running = self.is_running, False
        if was_running and not self._stop_requested.done():
            with suppress(asyncio.CancelledError):  # the values must stop regardless
                await self._abort_requests(not is_cancelled)
        self._scope = None
        outcome = await scope.close()
        errors += outcome.teardown_errors if is_cancelled else outcome.errors
        # `start` or `stop` raises the first error. Other errors have no caller to receive them, so log them.
        errors_to_raise = errors[:1] if not self._started.done() or not scope.signal.cancelled else []
        log_teardown_errors(errors[len(errors_to_raise) :])
        return errors_to_raise

    async def _start_and_wait(self, scope: RequestScope) -> None:
        for binding in self._bindings.values():
            if binding.is_lifespan:
                await scope.resolve(binding)
        self._scope, self.is_running = scope, True
        self._started.set_result(None)
        await asyncio.wait([self._stop_requested])
