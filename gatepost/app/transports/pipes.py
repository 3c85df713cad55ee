"""Line-based standard input and output. The I/O runs in threads, which also works for files and on Windows."""

import asyncio
import os
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, redirect_stdout, suppress
from queue import SimpleQueue

from gatepost.utils.cancellation import wake_waiter

MAX_UNWRITTEN_BYTES = 1024 * 1024
MAX_UNREAD_LINES = 16
FINAL_FLUSH_TIMEOUT = 5.0


class StdioStreams:
    def __init__(self, input_descriptor: int, output_descriptor: int, max_line_size: int) -> None:
        self._input_lines: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._free_line_slots = threading.Semaphore(MAX_UNREAD_LINES)
        self._loop = asyncio.get_running_loop()
        self._output_queue: SimpleQueue[tuple[bytes, ...] | asyncio.Future[None] | None] = SimpleQueue()
        self._queued_bytes = self._written_bytes = 0
        self._unblocked: asyncio.Future[None] = self._loop.create_future()
        # Daemon threads, because a read cannot be interrupted and must not keep the process alive.
        threading.Thread(target=self._read_lines, args=(input_descriptor, max_line_size), daemon=True).start()
        threading.Thread(target=self._write_lines, args=(output_descriptor,), daemon=True).start()

    async def read_line(self) -> bytes | None:
        """Return `None` at the end of the input. A longer line is truncated to `max_line_size` + 1 bytes."""
        line = await self._input_lines.get()
        self._free_line_slots.release()
        return line

    async def write(self, *parts: bytes) -> None:
        """Write `parts` as one line. Waits while more than `MAX_UNWRITTEN_BYTES` are queued."""
        self._queued_bytes += sum(map(len, parts))
        self._output_queue.put(parts)
        if self._queued_bytes - self._written_bytes > MAX_UNWRITTEN_BYTES:
            await asyncio.wait([self.flush(), self._unblocked], return_when=asyncio.FIRST_COMPLETED)

    def flush(self) -> asyncio.Future[None]:
        self._output_queue.put(flushed := self._loop.create_future())
        return flushed

    def unblock_writers(self) -> None:
        """From now on `write` only queues, so that a client that does not read cannot prevent the shutdown."""
        wake_waiter(self._unblocked)

    def close(self) -> None:
        self._output_queue.put(None)

    def _read_lines(self, descriptor: int, max_line_size: int) -> None:
        with suppress(RuntimeError), open(descriptor, "rb") as source:  # the loop may be closed
            try:
                while line := source.readline(max_line_size + 1):
                    self._free_line_slots.acquire()
                    self._loop.call_soon_threadsafe(self._input_lines.put_nowait, line)
                    while line and not line.endswith(b"\n"):
                        line = source.readline(65536)
            finally:
                self._loop.call_soon_threadsafe(self._input_lines.put_nowait, None)

    def _write_lines(self, descriptor: int) -> None:
        with suppress(OSError, RuntimeError), open(descriptor, "wb") as sink:
            while (item := self._output_queue.get()) is not None:
                if isinstance(item, tuple):
                    with suppress(OSError):  # the client has disconnected, and the input is about to end
                        sink.writelines((*item, b"\n"))
                        sink.flush()
                    self._written_bytes += sum(map(len, item))
                else:
                    self._loop.call_soon_threadsafe(wake_waiter, item)


@asynccontextmanager
async def reserve_stdio(max_line_size: int) -> AsyncIterator[StdioStreams]:
    """Reserve descriptors 0 and 1. Until the block ends, other code reads EOF and prints to standard error."""
    sys.stdout.flush()
    saved_descriptors = os.dup(0), os.dup(1)
    pipes = StdioStreams(os.dup(0), os.dup(1), max_line_size)
    with open(os.devnull, "rb") as null_device:
        os.dup2(null_device.fileno(), 0)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield pipes
        with suppress(TimeoutError):
            await asyncio.wait_for(pipes.flush(), FINAL_FLUSH_TIMEOUT)
    finally:
        pipes.close()
        for descriptor, saved_descriptor in enumerate(saved_descriptors):
            os.dup2(saved_descriptor, descriptor)
            os.close(saved_descriptor)
