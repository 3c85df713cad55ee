"""Deciding which exceptions a client may see, and reporting the others to `on_error`."""

import inspect
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from mcp.shared.exceptions import ConnectionClosedError, MCPError, RequestTimeoutError, SessionNotFoundError

from gatepost.providers.request import RequestInfo
from gatepost.utils.exceptions import flatten_exception_group

logger = logging.getLogger("gatepost")


@dataclass(frozen=True)
class ErrorDetails:
    """The second argument of `on_error`.

    Attributes:
        name: The name of the tool, resource or prompt that failed.
        request: The request in which it failed.
    """

    name: str
    request: RequestInfo


ErrorHandler = Callable[[BaseException, ErrorDetails], Awaitable[object] | object]


def log_error(error: BaseException, details: ErrorDetails) -> None:
    logger.error("%r failed in request %r", details.name, details.request.id, exc_info=error)


async def report_error(on_error: ErrorHandler, error: BaseException, details: ErrorDetails) -> None:
    try:
        if inspect.isawaitable(result := on_error(error, details)):
            await result
    except Exception:
        log_error(error, details)
        logger.exception("on_error failed")


def get_public_error(error: BaseException) -> BaseException | None:
    """Return the exception that the client may see, if `error` consists of exactly that one."""
    first, *others = flatten_exception_group(error)
    # These come from an MCP client that the handler used, and describe that client's connection.
    if others or isinstance(first, (ConnectionClosedError, RequestTimeoutError, SessionNotFoundError)):
        return None
    return first if isinstance(first, MCPError) or hasattr(first, "gatepost_public") else None
