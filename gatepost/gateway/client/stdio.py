"""The stdio transport to an upstream that runs as a child process."""

import asyncio
import logging
import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path

from gatepost.gateway.client.errors import SessionLostError, UpstreamError, UpstreamUnavailableError
from gatepost.gateway.client.pending import Headers, Json, PendingRequest
from gatepost.gateway.client.session import Session
from gatepost.gateway.client.stdin_writer import StdinWriter

logger = logging.getLogger("gatepost.upstreams")

TERMINATE_TIMEOUT = 1.0
"""Seconds to wait for a process to exit after its stdin is closed, and again after SIGTERM."""
_KILL_SIGNAL = getattr(signal, "SIGKILL", signal.SIGTERM)
"""Windows has no SIGKILL."""


class StdioSession(Session):
    _process: asyncio.subprocess.Process | None = None
    _writer: StdinWriter | None = None

    async def open(self, headers: Headers) -> None:
        upstream, pipe = self._upstream, asyncio.subprocess.PIPE
        # PATH is not secret, and without it a script such as `npx` cannot find its interpreter.
        environment = {"PATH": os.environ.get("PATH", os.defpath), **upstream.env}
        command = (upstream.command or "").strip()
        program = str(Path(upstream.cwd or "", command).absolute()) if os.path.dirname(command) else command
        try:
            self._process = process = await asyncio.create_subprocess_exec(
                shutil.which(program, path=environment["PATH"]) or program,
                *upstream.args,
                env=environment,
                cwd=upstream.cwd,
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                limit=upstream.max_reply_size,
                start_new_session=True,  # a process group that can be signaled as a whole, and that Ctrl-C misses
            )
        except (OSError, ValueError) as error:
            raise UpstreamUnavailableError(upstream.name, "cannot be started", f"{command}: {error}") from None
        assert process.stdin and process.stdout and process.stderr
        self._writer = StdinWriter(process.stdin)
        self._readers = [
            self._tasks.spawn(self._read_stdout(process.stdout)),
            self._tasks.spawn(self._log_stderr(process.stderr)),
        ]
        # Older servers may crash on an unknown method.
        await self._negotiate_version(headers, prefer_stateless=False)

    async def close(self) -> None:
        self._end_session(UpstreamUnavailableError(self._upstream.name, "was stopped"))
        process, self._process = self._process, None
        if process is None or process.stdin is None:
            return
        process.stdin.close()
        try:
            for signal_number in (signal.SIGTERM, _KILL_SIGNAL):
                with suppress(TimeoutError):
                    await asyncio.wait_for(process.wait(), TERMINATE_TIMEOUT)
                _signal_group(process, signal_number)
            await asyncio.wait(self._readers, timeout=TERMINATE_TIMEOUT)
        except asyncio.CancelledError:
            _signal_group(process, _KILL_SIGNAL)
            raise

    async def _send_message(self, message: Json, headers: Headers, pending: PendingRequest | None = None) -> None:
        if pending is None:
            return self._schedule_message(message, None)
        pending.is_sent = self._writer is not None and await self._writer.write_request(message)
        if not pending.is_sent:
            self.ended.set()
            raise SessionLostError(self._upstream.name, "has exited")

    def _schedule_message(self, message: Json, pending: PendingRequest | None) -> None:
        if self._writer is not None:
            self._writer.write_control_message({"jsonrpc": "2.0", **message})

    def _end_session(self, error: UpstreamError) -> None:
        if self._writer is not None:
            self._writer.stop()
        super()._end_session(error)

    async def _read_stdout(self, stdout: asyncio.StreamReader) -> None:
        error: UpstreamError = UpstreamUnavailableError(self._upstream.name, "has exited")
        try:
            while line := await stdout.readline():
                if self._writer is not None:
                    self._writer.notify_output()
                if line.lstrip().startswith(b"{") and b'"jsonrpc"' in line:
                    self._handle_message(line)
                else:
                    self._log_line(line)
                del line  # an idle session must not keep its last reply
        # An unparsed line cannot be matched to a request, so all pending requests fail.
        except ValueError:
            error = self._create_size_error()
        except UpstreamError as protocol_error:
            error = protocol_error
        finally:
            self._end_session(error)
        while await stdout.read(65536):  # a full pipe would block the process's exit
            pass

    async def _log_stderr(self, stderr: asyncio.StreamReader) -> None:
        while not stderr.at_eof():
            with suppress(ValueError):  # the line exceeds max_reply_size
                self._log_line(await stderr.readline())

    def _log_line(self, line: bytes) -> None:
        if text := line[:2000].decode(errors="replace").strip():
            logger.info("%s printed %r", self._upstream.name, text)


def _signal_group(process: asyncio.subprocess.Process, signal_number: int) -> None:
    with suppress(OSError):
        if hasattr(os, "killpg"):
            os.killpg(process.pid, signal_number)
        else:
            process.send_signal(signal_number)
