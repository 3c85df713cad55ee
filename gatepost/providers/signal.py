"""The cancellation signal of a request."""

import asyncio
from collections.abc import Callable

from gatepost.providers.errors import RequestCancelled
from gatepost.utils.cancellation import wake_waiter


class CancelSignal:
    """A request's cancellation flag, available as `ctx.signal`. It is set at most once, and never cleared.

    An async handler need not check it, because its task is cancelled. A sync handler can poll it from its thread.
    """

    __slots__ = ("_cancelled", "_listeners", "_reason")

    def __init__(self) -> None:
        self._cancelled = False
        self._reason: str | None = None
        self._listeners: dict[Callable[[], object], asyncio.AbstractEventLoop] = {}

    @property
    def cancelled(self) -> bool:
        """Whether the signal has been cancelled."""
        return self._cancelled

    @property
    def reason(self) -> str | None:
        """The `reason` of the first `cancel` call, or `None`."""
        return self._reason

    def cancel(self, reason: str | None = None) -> None:
        """Cancel the request, which rolls back its providers. Further calls have no effect.

        Args:
            reason: The cause, which becomes `reason` and the message of `RequestCancelled`.
        """
        if self._cancelled:
            return
        self._reason = reason
        self._cancelled = True
        # In reverse, so that tasks in `wait()` resume before the request scope interrupts them.
        for listener, loop in reversed(list(self._listeners.items())):
            if not loop.is_closed():
                loop.call_soon_threadsafe(listener)

    def raise_if_cancelled(self) -> None:
        """Check for cancellation. Call this periodically in a long-running sync handler.

        Raises:
            RequestCancelled: The signal has been cancelled.
        """
        if self._cancelled:
            raise RequestCancelled(self._reason)

    async def wait(self) -> None:
        """Wait until the signal is cancelled."""
        waiter = asyncio.get_running_loop().create_future()

        def listener() -> None:
            wake_waiter(waiter)

        self._add_listener(listener)
        try:
            if not self._cancelled:
                await waiter
        finally:
            self._remove_listener(listener)

    def _add_listener(self, listener: Callable[[], object]) -> None:
        """Call `listener` on the current event loop when the signal is cancelled, unless it already is."""
        self._listeners[listener] = asyncio.get_running_loop()

    def _remove_listener(self, listener: Callable[[], object]) -> None:
        self._listeners.pop(listener, None)

    def __repr__(self) -> str:
        return f"<CancelSignal cancelled: {self._reason!r}>" if self._cancelled else "<CancelSignal>"
