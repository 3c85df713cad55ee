"""Generator providers: running each to its `yield`, then resuming them in reverse order with the call's outcome."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import suppress
from dataclasses import dataclass
from types import GeneratorType
from typing import Any

import anyio

from gatepost.providers.resolution import Resolution
from gatepost.utils.cancellation import CancellationShield
from gatepost.utils.exceptions import convert_to_exception, flatten_exception_group

TEARDOWN_TIMEOUT = 10.0
TEARDOWN_GRACE_PERIOD = 1.0
"""The minimum seconds that each remaining provider gets for its rollback, even after the deadline."""

AnyGenerator = Generator[Any, None, Any] | AsyncGenerator[Any]
_EXHAUSTED = object()


@dataclass(slots=True)
class _OpenProvider:
    resolution: Resolution
    task: asyncio.Task[Any]
    resume_event: asyncio.Event
    failure: BaseException | None = None


class Teardown:
    """The open generator providers of one request, in the order in which their setup completed."""

    __slots__ = ("_open_providers", "current", "may_have_committed")

    def __init__(self) -> None:
        self._open_providers: list[_OpenProvider] = []
        self.current: Resolution | None = None
        """The provider whose teardown is running."""
        self.may_have_committed = False

    async def hold_open(
        self, resolution: Resolution, generator: AnyGenerator, abort: Callable[[Exception], None]
    ) -> BaseException | None:
        """Suspend the task that set up `generator` until `tear_down_all` reaches it, then run its teardown there."""
        task = asyncio.current_task()
        assert task is not None
        entry = _OpenProvider(resolution, task, asyncio.Event())
        self._open_providers.append(entry)
        try:
            await entry.resume_event.wait()
        except asyncio.CancelledError:
            # A task group or timeout that spans the `yield` cancelled this task, or the loop is shutting down.
            abort(RuntimeError(f"Provider {resolution.name!r} was cancelled while it was in use"))
            with anyio.CancelScope(shield=True):
                while not entry.resume_event.is_set():
                    with suppress(asyncio.CancelledError):
                        await entry.resume_event.wait()
        return await run_teardown(resolution.name, generator, entry.failure)

    async def tear_down_all(
        self, shield: CancellationShield, failure: BaseException | None, deadline: float, *, is_independent: bool
    ) -> list[BaseException]:
        """Tear down in reverse order, and return the errors. With `is_independent`, no provider receives a failure."""
        get_time = asyncio.get_running_loop().time
        errors: list[BaseException] = []
        while self._open_providers:
            entry = self._open_providers.pop()
            self.current = entry.resolution
            entry.failure = None if is_independent else failure
            entry.resume_event.set()
            error: BaseException | None
            if await shield.wait([entry.task], max(deadline - get_time(), TEARDOWN_GRACE_PERIOD)):
                error = entry.task.result()
                self.may_have_committed |= failure is None and error is None
            else:
                self.may_have_committed |= failure is None
                error = TimeoutError(f"The teardown of provider {entry.resolution.name!r} exceeded its deadline")
                entry.task.cancel()
                await shield.wait([entry.task], TEARDOWN_GRACE_PERIOD)
            entry.resolution.set_outcome(error=RuntimeError(f"Provider {entry.resolution.name!r} is already torn down"))
            if error is not None:
                errors.append(error)
                if failure is None:
                    failure = error
        self.current = None
        return errors


async def run_setup(name: str, generator: AnyGenerator) -> Any:
    """Run a generator resolver up to its `yield`."""
    value = await _advance_generator(generator, None)
    if value is _EXHAUSTED:
        raise RuntimeError(f"Provider {name!r} ended without yielding a value")
    return value


async def run_teardown(name: str, generator: AnyGenerator, failure: BaseException | None) -> BaseException | None:
    """Resume `generator`, raising `failure` at its `yield`. Return any exception other than `failure` itself."""
    try:
        if await _advance_generator(generator, failure) is _EXHAUSTED:
            return None
        usage_error = RuntimeError(f"Provider {name!r} yielded more than once")
        await _advance_generator(generator, usage_error)
        return usage_error
    except asyncio.CancelledError:
        return RuntimeError(f"The teardown of provider {name!r} was cancelled")
    except BaseException as error:
        failure_ids = {id(leaf) for leaf in flatten_exception_group(failure)} if failure is not None else set()
        if all(id(leaf) in failure_ids for leaf in flatten_exception_group(error)):
            return None
        return convert_to_exception(error, f"The teardown of provider {name!r}")


async def _advance_generator(generator: Any, failure: BaseException | None) -> Any:
    try:
        if isinstance(generator, GeneratorType):
            return next(generator) if failure is None else generator.throw(failure)
        return await (anext(generator) if failure is None else generator.athrow(failure))
    except StopIteration, StopAsyncIteration:
        return _EXHAUSTED
