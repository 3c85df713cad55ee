"""The current process: its unique ID, and handlers for the signals that stop it."""

import asyncio
import inspect
import os
import secrets
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

type SignalHandler = Callable[[int, FrameType | None], object]

_process_ids: dict[int, str] = {}


def get_process_id() -> str:
    """Return a random ID, since containers repeat a pid. Do not store it: a forked child has a different one."""
    pid = os.getpid()
    return _process_ids.get(pid) or _process_ids.setdefault(pid, secrets.token_hex(8))


def set_stop_handler(
    handler: SignalHandler, numbers: Iterable[int] = STOP_SIGNALS, *, loop: asyncio.AbstractEventLoop | None = None
) -> None:
    """Replace the handlers of the signals `numbers`. `handler` runs in the main thread, even if `loop` is blocked."""
    for number in numbers:
        if loop is not None:
            with suppress(NotImplementedError):  # Windows
                # Sets the wakeup descriptor, so that a signal that another thread receives also wakes `loop`.
                loop.add_signal_handler(number, lambda: None)
        signal.signal(number, handler)


@contextmanager
def chain_stop_handler(callback: Callable[[], object]) -> Iterator[SignalHandler | None]:
    """Call `callback` before the current handler of each stop signal, and yield the chain's original SIGTERM handler.

    Outside the main thread, or if SIGTERM has no Python handler, this installs nothing and yields `None`.
    """
    previous_handlers = {number: handler for number in STOP_SIGNALS if callable(handler := signal.getsignal(number))}
    if threading.current_thread() is not threading.main_thread() or signal.SIGTERM not in previous_handlers:
        yield None
        return

    def handle_signal(number: int, frame: FrameType | None) -> None:
        if is_active:  # a handler that was chained later still calls this one after the block has ended
            callback()
        previous_handlers[signal.Signals(number)](number, frame)

    is_active = True
    handle_signal.__wrapped__ = previous_handlers[signal.SIGTERM]  # type: ignore[attr-defined]
    set_stop_handler(handle_signal, previous_handlers)
    try:
        yield inspect.unwrap(handle_signal)
    finally:
        is_active = False
        for number, handler in previous_handlers.items():
            if signal.getsignal(number) is handle_signal:
                signal.signal(number, handler)
