"""The logger that uvicorn uses for one connection."""

import logging
from typing import Any

from gatepost.cli.connection_limits import MAX_PIPELINED_REQUESTS, Connection, ConnectionLimiter

uvicorn_logger = logging.getLogger("uvicorn.error")


class ConnectionLogger:
    """Aborts the connection when the app abandons a response after `write_timeout`, and rate-limits warnings.

    Calling `error` is uvicorn's only hook for an app that returns without completing its response. An ASGI wrapper or
    a task callback would add work to every request.
    """

    __slots__ = ("_connection", "_limiter")

    def __init__(self, connection: Connection, limiter: ConnectionLimiter) -> None:
        self._connection, self._limiter = connection, limiter

    def error(self, message: str, *args: object, exc_info: BaseException | None = None) -> None:
        if exc_info is None and self._connection.has_unfinished_write():
            self._limiter.abort_unread(self._connection)
        else:
            uvicorn_logger.error(message, *args, exc_info=exc_info)

    def warning(self, message: str) -> None:
        """uvicorn's warnings report invalid requests, of which a client can send any number."""
        if self._connection.is_pipeline_full():
            message = f"Closing a connection after {MAX_PIPELINED_REQUESTS} pipelined requests"
        self._limiter.log_warning(message)

    def __getattr__(self, name: str) -> Any:
        return getattr(uvicorn_logger, name)
