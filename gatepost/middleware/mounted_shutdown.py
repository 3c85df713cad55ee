"""Stopping the lifespan values of a mounted server, which receives no lifespan events.

Hypercorn needs nothing here: it ends with `asyncio.Runner.close`, which cancels the task that holds the values.
"""

import asyncio
import logging
import sys
from types import MethodType
from typing import TYPE_CHECKING

from gatepost.providers.runtime import Runtime

if TYPE_CHECKING:
    import uvicorn

logger = logging.getLogger("gatepost")

POLL_INTERVAL = 0.05


def stop_before_uvicorn_exits(runtime: Runtime, signal_handler: object) -> None:
    """Stop `runtime` in a task that uvicorn awaits before it raises the signal again, which kills the process.

    Does nothing unless `signal_handler` is a method of a `uvicorn.Server`.
    """
    server = signal_handler.__self__ if isinstance(signal_handler, MethodType) else None
    if "uvicorn" in sys.modules and isinstance(server, sys.modules["uvicorn"].Server):
        tasks = server.server_state.tasks
        tasks.add(task := asyncio.create_task(_stop_after_connections_close(runtime, server)))
        task.add_done_callback(tasks.discard)


def stop_at_exit(runtime: Runtime, loop: asyncio.AbstractEventLoop) -> None:
    """For an `atexit` handler. Granian stops its loop without cancelling the remaining tasks or closing it."""
    if not (loop.is_closed() or loop.is_running()):
        loop.run_until_complete(_stop_runtime(runtime))


async def _stop_after_connections_close(runtime: Runtime, server: uvicorn.Server) -> None:
    # Until they close, the host app's routes may still use the lifespan values. uvicorn has no event for that.
    while runtime.is_draining and not runtime.is_past_drain_deadline:
        listeners = server.servers if server.started else []
        if not (server.server_state.connections or any(listener.is_serving() for listener in listeners)):
            break
        await asyncio.sleep(POLL_INTERVAL)
    await _stop_runtime(runtime)


async def _stop_runtime(runtime: Runtime) -> None:
    try:
        await runtime.stop_unmanaged()
    except Exception:
        logger.exception("A lifespan value's teardown failed")
