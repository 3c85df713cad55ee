"""Logging to standard error: as text on a terminal, and as JSON otherwise."""

import asyncio
import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from queue import SimpleQueue
from typing import Any, Literal

from pydantic_core import to_json

from gatepost.telemetry.observer import Observer
from gatepost.telemetry.records import CallRecord

LogFormat = Literal["auto", "text", "json"]
FLUSH_INTERVAL = 0.02
WRITER_STOP_TIMEOUT = 2.0
MAX_QUEUED_BYTES = 16 * 1024 * 1024
"""If the log's reader stalls, lines beyond this size are dropped and counted, so that calls continue."""
_ATOMIC_WRITE_SIZE = 4096  # a pipe write of up to this size is atomic, so workers' lines do not interleave


class LogHandler(logging.Handler):
    """Writes from a thread. Call records bypass `logging`, which would add a fifth to the CPU time of a call."""

    def __init__(self, log_format: LogFormat) -> None:
        super().__init__()
        self._is_json = log_format == "json" or (log_format == "auto" and not sys.stderr.isatty())
        self._call_records: list[CallRecord] = []
        self._batches: SimpleQueue[list[bytes] | None] = SimpleQueue()
        self._queued_bytes = self._written_bytes = self._dropped_line_count = 0
        self._writer = threading.Thread(target=self._write_batches, name="gatepost log", daemon=True)

    def start_writer(self) -> None:
        self._writer.start()

    def stop_writer(self) -> None:
        """Flush the queue. This is separate from `close`, which an application's `dictConfig` would call."""
        self._flush_call_records()
        self._batches.put(None)
        self._writer.join(WRITER_STOP_TIMEOUT)

    def attach_observer(self, observer: Observer) -> None:
        if logging.getLogger("gatepost.calls").isEnabledFor(logging.INFO):
            observer.record_writer = self._add_call_record

    def _add_call_record(self, record: CallRecord) -> None:
        if not self._call_records:
            asyncio.get_running_loop().call_later(FLUSH_INTERVAL, self._flush_call_records)
        self._call_records.append(record)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            message = record.getMessage()
        except Exception:
            return self.handleError(record)
        traceback = logging.Formatter().formatException(record.exc_info) if record.exc_info else None
        self._enqueue_lines([self._format_line(record.levelname.lower(), record.name, message, traceback)])

    def _flush_call_records(self) -> None:
        records, self._call_records = self._call_records, []
        if self._is_json:
            prefix = b'{"time":%b,"level":"info","logger":"gatepost.calls",' % _encode_current_time()
            self._enqueue_lines([b"%b%b\n" % (prefix, _encode_fields(record.to_dict())[1:]) for record in records])
        else:
            self._enqueue_lines([self._format_line("info", "gatepost.calls", str(record)) for record in records])

    def _format_line(self, level: str, logger_name: str, message: str, traceback: str | None = None) -> bytes:
        if self._is_json:
            fields = {"level": level, "logger": logger_name, "message": message}
            fields |= {"exception": traceback} if traceback else {}
            return b'{"time":%b,%b\n' % (_encode_current_time(), _encode_fields(fields)[1:])
        # An exception may quote a caller's input, which must not forge a log line or send terminal escape sequences.
        lines = f"{message}\n{traceback or ''}".rstrip().split("\n")
        text = "\n  ".join(line if line.isprintable() else repr(line)[1:-1] for line in lines)
        return f"{time.strftime('%H:%M:%S')} {level.upper():7} {text}\n".encode()

    def _enqueue_lines(self, lines: list[bytes]) -> None:
        assert self.lock is not None
        with self.lock:
            if self._queued_bytes - self._written_bytes > MAX_QUEUED_BYTES:
                self._dropped_line_count += len(lines)
                return
            if self._dropped_line_count:
                message = f"{self._dropped_line_count} lines were dropped because standard error was not being read"
                lines.insert(0, self._format_line("warning", "gatepost", message))
            self._dropped_line_count = 0
            self._queued_bytes += sum(map(len, lines))
            self._batches.put(lines)

    def _write_batches(self) -> None:
        with open(2, "wb", closefd=False, buffering=_ATOMIC_WRITE_SIZE) as output, suppress(OSError):
            while (lines := self._batches.get()) is not None:
                output.writelines(lines)  # the buffer is flushed only between lines
                output.flush()
                self._written_bytes += sum(map(len, lines))


@contextmanager
def install_log_handler(log_format: LogFormat, level: str) -> Iterator[LogHandler]:
    """Replace the root logger's handlers, and flush the log when the block ends."""
    handler = LogHandler(log_format)
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("gatepost").setLevel(level.upper())
    logging.captureWarnings(True)
    handler.start_writer()
    try:
        yield handler
    finally:
        handler.stop_writer()


def _encode_current_time() -> bytes:
    return to_json(datetime.now(UTC).isoformat(timespec="milliseconds"))


def _encode_fields(fields: dict[str, Any]) -> bytes:
    try:
        return to_json(fields)
    except ValueError:  # a lone surrogate, such as in a file name
        replacements = {name: text.encode(errors="replace") for name, text in fields.items() if isinstance(text, str)}
        return to_json(fields | replacements)
