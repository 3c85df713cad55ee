"""A connection pool to Redis, with timeouts, health checks and reconnection."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from redis import RedisError
from redis.asyncio import BlockingConnectionPool, Redis

from gatepost.storage.redis_checks import UnsupportedRedisError, check_redis_server, check_redis_url
from gatepost.storage.store import StoreError, StoreOfflineError
from gatepost.utils.cancellation import wake_waiter

logger = logging.getLogger("gatepost")

REDIS_TIMEOUT = 1.0
HEALTH_CHECK_INTERVAL = 1.0
HEALTH_CHECK_TIMEOUT = 5.0
MAX_CONNECTIONS = 32
_REDIS_ERRORS = (RedisError, OSError, TimeoutError, UnsupportedRedisError)

type Command[T] = Callable[[Any], Awaitable[T]]
"""Receives the redis-py client."""


class RedisConnection:
    """After an error, commands fail immediately until a health check succeeds.

    Args:
        setting_name: The setting that `url` comes from, for error messages.
    """

    def __init__(self, url: str, setting_name: str) -> None:
        check_redis_url(url, setting_name)
        self._url, self._setting_name = url, setting_name
        self._is_available = False
        self._error: Exception | None = None
        self._subscribers: dict[str, Callable[[str], None]] = {}

    @property
    def has_outage(self) -> bool:
        return self._error is not None

    def subscribe(self, channel: str, subscriber: Callable[[str], None]) -> None:
        """Pass each message on `channel` to `subscriber`. Call this before `run`."""
        self._subscribers[channel] = subscriber

    @asynccontextmanager
    async def run(self) -> AsyncIterator[None]:
        """Wait for the first connection attempt. Raises `ValueError` only for a failure that retrying cannot fix."""
        pool = BlockingConnectionPool.from_url(
            self._url, max_connections=MAX_CONNECTIONS, decode_responses=True, encoding_errors="backslashreplace"
        )
        self._client: Any = Redis(connection_pool=pool)
        self._first_attempt: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        monitor_task = asyncio.create_task(self._monitor_connection())
        try:
            await asyncio.wait([self._first_attempt, monitor_task], return_when=asyncio.FIRST_COMPLETED)
            error = monitor_task.exception() if monitor_task.done() else self._error
            if monitor_task.done() or isinstance(error, UnsupportedRedisError):
                raise ValueError(f"{self._setting_name} cannot be used: {error}")
            yield
        finally:
            while not monitor_task.done():  # redis-py can swallow a cancellation while it connects
                monitor_task.cancel()
                await asyncio.wait([monitor_task], timeout=0.1)
            self._is_available, self._error = False, None
            await pool.aclose()

    async def execute[T](self, command: Command[T]) -> T:
        """Raises `StoreError` if Redis is unavailable, or if `command` fails or exceeds `REDIS_TIMEOUT`."""
        if not self._is_available:
            cause = _format_error(self._error) if self._error else "the server is not running"
            raise StoreOfflineError(f"Redis is unavailable ({cause})")
        try:
            async with asyncio.timeout(REDIS_TIMEOUT):
                return await command(self._client)
        except _REDIS_ERRORS as error:
            self._record_failure(error)
            # Not chained: redis-py's message can quote the command's arguments.
            raise StoreError(f"Redis is unavailable ({_format_error(error)})") from None

    async def try_execute[T](self, command: Command[T]) -> T | None:
        """Like `execute`, but returns `None` instead of raising."""
        try:
            return await self.execute(command)
        except StoreError:
            return None

    async def _monitor_connection(self) -> None:
        while True:
            pubsub = self._client.pubsub()
            try:
                async with asyncio.timeout(REDIS_TIMEOUT):
                    await check_redis_server(self._client)
                    if self._subscribers:
                        await pubsub.subscribe(*self._subscribers)
                while True:
                    await (self._receive_message(pubsub) if self._subscribers else self._check_health())
            except _REDIS_ERRORS as error:
                self._record_failure(error)
            finally:
                with suppress(*_REDIS_ERRORS):
                    await pubsub.aclose()
            with suppress(*_REDIS_ERRORS):
                await self._client.connection_pool.disconnect(inuse_connections=False)
            await asyncio.sleep(HEALTH_CHECK_INTERVAL)

    async def _receive_message(self, pubsub: Any) -> None:
        message = await pubsub.get_message(timeout=HEALTH_CHECK_INTERVAL)
        if message is None:  # only a ping distinguishes an idle connection from a broken one
            async with asyncio.timeout(HEALTH_CHECK_TIMEOUT):
                await pubsub.ping()
                message = await pubsub.get_message(timeout=None)
        self._record_success()
        if message and message["type"] == "message":
            self._subscribers[message["channel"]](message["data"])

    async def _check_health(self) -> None:
        async with asyncio.timeout(HEALTH_CHECK_TIMEOUT):
            await self._client.ping()
        self._record_success()
        await asyncio.sleep(HEALTH_CHECK_INTERVAL)

    def _record_success(self) -> None:
        if self._error is not None:
            logger.warning("Redis is available again")
        self._is_available, self._error = True, None
        wake_waiter(self._first_attempt)

    def _record_failure(self, error: Exception) -> None:
        if self._error is None:
            consequence = "using process-local state" if self._subscribers else "store operations fail"
            logger.warning("Redis is unavailable (%s); %s until it reconnects", _format_error(error), consequence)
        self._is_available, self._error = False, error
        wake_waiter(self._first_attempt)


def _format_error(error: Exception) -> str:
    return str(error) if isinstance(error, UnsupportedRedisError) else type(error).__name__
