"""Running a sync handler in a worker thread."""

import asyncio
import inspect
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import anyio.to_thread

from gatepost.auth.identity import get_caller_key
from gatepost.handlers.callables import is_async_callable
from gatepost.providers.context import Context
from gatepost.utils.cancellation import CancellationShield, wake_waiter

logger = logging.getLogger("gatepost")


async def run_in_thread(function: Callable[[], Any], ctx: Context) -> Any:
    """Run `function` in a worker thread, within the `max_threads` limit.

    A thread cannot be interrupted and may still use its providers, so cancellation waits for it to return. Only a
    shutdown abandons the thread.
    """
    scope = ctx._scope
    signal, limiter, caller = scope.signal, scope.environment.thread_limiter, get_caller_key(scope.identity)
    loop = asyncio.get_running_loop()
    waiter = loop.create_future()
    is_running = False
    errors: list[BaseException] = []

    def run_function() -> Any:
        nonlocal is_running
        # The thread sets `is_running` before it reads the signal, and the task does the reverse, so there is no race.
        is_running = True
        try:
            signal.raise_if_cancelled()
            return function()
        except BaseException as error:  # a CancelledError from `function` must not count as this task's cancellation
            errors.append(error)
        finally:
            is_running = False
            if signal.cancelled:
                with suppress(RuntimeError):  # the loop is closed
                    loop.call_soon_threadsafe(wake_waiter, waiter)

    await limiter.semaphore.acquire(caller)
    limiter.waiters[waiter] = scope
    try:
        result = await anyio.to_thread.run_sync(run_function, abandon_on_cancel=True, limiter=limiter.anyio_limiter)
    except asyncio.CancelledError:
        signal.cancel("The server cancelled the request")
        if is_running:
            with CancellationShield() as shield:
                await shield.wait([waiter])
                if is_running:
                    message = "Sync handler %r ignored its cancellation (%s); abandoning its thread and rolling back"
                    logger.error(message, scope.handler_name, signal.reason)
        raise
    finally:
        del limiter.waiters[waiter]
        limiter.semaphore.release(caller)
    if errors:
        raise errors.pop()
    return result


async def call_function(function: Callable[[], Any], ctx: Context) -> Any:
    """Await an async function, and run any other in a thread."""
    value = function() if is_async_callable(function) else await run_in_thread(function, ctx)
    return await value if inspect.isawaitable(value) else value  # a sync decorator may wrap an async function
