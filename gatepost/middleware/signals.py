"""Starting the drain when the ASGI server receives a stop signal.

ASGI servers send `lifespan.shutdown` only after every response has ended, and a subscription stream never ends itself.
"""

import asyncio
import atexit
from collections.abc import Callable, Iterator

from gatepost.middleware.mounted_shutdown import stop_at_exit, stop_before_uvicorn_exits
from gatepost.providers.definition import Provider, lifespan
from gatepost.providers.runtime import Runtime
from gatepost.utils.signals import chain_stop_handler


def create_shutdown_hook(get_runtime: Callable[[], Runtime]) -> Provider[None]:
    """Return the lifespan value that drains a runtime on a signal, and stops it if it receives no lifespan events."""
    return lifespan(lambda: _install_shutdown_handlers(get_runtime()), name="signals")


def _install_shutdown_handlers(runtime: Runtime) -> Iterator[None]:
    loop = asyncio.get_running_loop()

    def begin_shutdown() -> None:
        runtime.drain()
        if runtime.is_unmanaged:
            stop_before_uvicorn_exits(runtime, asgi_server_handler)

    def handle_process_exit() -> None:
        if runtime.is_unmanaged:
            stop_at_exit(runtime, loop)

    with chain_stop_handler(lambda: loop.call_soon_threadsafe(begin_shutdown)) as asgi_server_handler:
        atexit.register(handle_process_exit)
        try:
            yield
        finally:
            atexit.unregister(handle_process_exit)
