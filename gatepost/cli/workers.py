"""Supervising worker processes that share one listening socket."""

import logging
import math
import multiprocessing
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from gatepost.cli.errors import exit_with_error
from gatepost.utils.signals import set_stop_handler

logger = logging.getLogger("gatepost")

WorkerFunction = Callable[[socket.socket, Callable[[], None]], None]
"""Serves on the socket, and calls the callback once it is listening. It must be picklable."""

MIN_RESTART_DELAY = 0.2
MAX_RESTART_DELAY = 30.0
MIN_START_TIMEOUT = 60.0
"""A replacement may take this long to start, or three times as long as the first workers took."""
STARTING_WORKER_STOP_TIMEOUT = 2.0


class _WorkerSlot:
    """One of the `--workers`: its current process, if any, and the back-off for replacing that."""

    def __init__(self, serve: WorkerFunction, listener: socket.socket) -> None:
        self.process: Any = None
        self.is_ready = False
        self.deadline = math.inf
        """The time at which the process's startup times out or, if there is no process, at which to start one."""
        self._serve, self._listener = serve, listener
        self._ready_pipe: Connection | None = None
        self._restart_delay = MIN_RESTART_DELAY

    def get_wait_objects(self) -> list[Any]:
        return [item for item in (self._ready_pipe, self.process and self.process.sentinel) if item is not None]

    def start_process(self, start_timeout: float) -> None:
        context = multiprocessing.get_context("spawn")
        reader, writer = context.Pipe(duplex=False)
        with writer:
            process = context.Process(target=_run_worker, args=(self._serve, self._listener, writer))
            process.start()
        self.process, self._ready_pipe, self.deadline = process, reader, time.monotonic() + start_timeout

    def poll_readiness(self) -> None:
        if self._ready_pipe is not None and self._ready_pipe.poll():
            with self._ready_pipe, suppress(EOFError):  # the process is exiting, which its sentinel reports
                self.is_ready = self._ready_pipe.recv()
                self.deadline, self._restart_delay = math.inf, MIN_RESTART_DELAY
            self._ready_pipe = None

    def replace_if_needed(self, start_timeout: float) -> None:
        """Never blocks, so that the other workers stay supervised."""
        self.poll_readiness()
        is_due = time.monotonic() >= self.deadline
        if self.process is None:
            if is_due:
                try:
                    self.start_process(start_timeout)
                except OSError as error:
                    self._schedule_restart(f"could not be spawned ({error})")
        elif not self.process.is_alive():
            self._schedule_restart(f"exited with code {self.process.exitcode}")
        elif is_due:
            self.process.kill()  # multiprocessing reaps it at the next start
            self._schedule_restart(f"was killed after {start_timeout:g} s")

    def _schedule_restart(self, cause: str) -> None:
        if self.is_ready:
            logger.warning("Worker %d %s; replacing it", self.process.pid, cause)
        else:
            self._restart_delay = min(2 * self._restart_delay, MAX_RESTART_DELAY)
            logger.error("A replacement worker failed to start: it %s. Retrying in %g s", cause, self._restart_delay)
        if self._ready_pipe is not None:
            self._ready_pipe.close()
        self.process, self._ready_pipe, self.is_ready = None, None, False
        self.deadline = time.monotonic() + self._restart_delay


def supervise_workers(
    serve: WorkerFunction, worker_count: int, listener: socket.socket, on_ready: Callable[[], None], stop_timeout: float
) -> None:
    """Replace workers that exit, until a stop signal arrives. If an initial worker cannot start, stop all of them."""
    stop_reader, stop_writer = socket.socketpair()
    set_stop_handler(lambda *_: stop_writer.send(b"."))
    slots = [_WorkerSlot(serve, listener) for _ in range(worker_count)]

    def wait_for_change() -> bool:
        """Return `False` if the change is a stop signal."""
        timeout = min(slot.deadline for slot in slots) - time.monotonic()
        objects = [stop_reader, *(wait_object for slot in slots for wait_object in slot.get_wait_objects())]
        return stop_reader not in wait(objects, None if timeout == math.inf else max(timeout, 0))

    try:
        start_time = time.monotonic()
        for slot in slots:
            slot.start_process(math.inf)
        while not all(slot.is_ready for slot in slots):
            if not wait_for_change():
                return
            for slot in slots:
                slot.poll_readiness()
                if not slot.process.is_alive():
                    exit_with_error(f"A worker could not start: it exited with code {slot.process.exitcode}")
        start_timeout = max(MIN_START_TIMEOUT, 3 * (time.monotonic() - start_time))
        on_ready()
        while wait_for_change():
            for slot in slots:
                slot.replace_if_needed(start_timeout)
    finally:
        listener.close()
        _stop_workers([slot for slot in slots if slot.process is not None], stop_timeout)


def _stop_workers(slots: list[_WorkerSlot], stop_timeout: float) -> None:
    """A worker that is still starting has no calls to drain, and is killed sooner."""
    start_time = time.monotonic()
    for slot in slots:
        slot.process.terminate()
    for timeout, includes_ready in ((STARTING_WORKER_STOP_TIMEOUT, False), (stop_timeout, True)):
        for slot in slots:
            slot.process.join(max(start_time + timeout - time.monotonic(), 0))
            slot.poll_readiness()
            if slot.process.is_alive() and (includes_ready or not slot.is_ready):
                logger.warning("Worker %d did not stop within %g s; killing it", slot.process.pid, timeout)
                slot.process.kill()
                slot.process.join()


def _run_worker(serve: WorkerFunction, listener: socket.socket, ready_pipe: Connection) -> None:
    def stop_when_parent_exits() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            signal.raise_signal(signal.SIGTERM)

    threading.Thread(target=stop_when_parent_exits, daemon=True).start()
    serve(listener, lambda: ready_pipe.send(True))
