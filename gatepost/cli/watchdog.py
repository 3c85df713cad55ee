"""Exiting when the shutdown hangs, such as on a blocked event loop or a thread that Python would join."""

import logging
import os
import threading
import time
from queue import SimpleQueue

from gatepost.app.settings import Settings
from gatepost.providers.runtime import Runtime

logger = logging.getLogger("gatepost")

EXIT_GRACE_PERIOD = 3.0
"""Seconds that a shutdown gets beyond `drain_timeout` and `teardown_timeout`."""
LOG_FLUSH_DELAY = 0.2


def get_shutdown_timeout(settings: Settings) -> float:
    return settings["drain_timeout"] + settings["teardown_timeout"] + EXIT_GRACE_PERIOD


class ShutdownWatchdog:
    """Exits with status 1 if the process is still running `timeout` seconds after `start_countdown`."""

    def __init__(self, runtime: Runtime, timeout: float) -> None:
        self._runtime, self._timeout = runtime, timeout
        self._trigger: SimpleQueue[None] = SimpleQueue()
        threading.Thread(target=self._exit_at_deadline, name="gatepost shutdown watchdog", daemon=True).start()

    def start_countdown(self) -> None:
        """Safe to call from a signal handler. Only the first call has an effect."""
        self._trigger.put(None)

    def _exit_at_deadline(self) -> None:
        self._trigger.get()
        time.sleep(self._timeout)
        try:
            names = sorted({scope.handler_name for scope in list(self._runtime.in_flight) if scope.handler_name})
            logger.error(
                "Shutdown took over %g s (drain_timeout + teardown_timeout + %g); exiting. Still running: %s",
                self._timeout,
                EXIT_GRACE_PERIOD,
                ", ".join(map(repr, names)) or "no handler",
            )
            time.sleep(LOG_FLUSH_DELAY)
        finally:
            os._exit(1)
