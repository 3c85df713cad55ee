"""The store on Redis. It uses no scripts, which an ACL may deny."""

from contextlib import suppress
from typing import Any, override

from redis import ResponseError, WatchError
from redis.asyncio.client import Pipeline

from gatepost.storage.redis_connection import RedisConnection


class RedisStore:
    def __init__(self, connection: RedisConnection) -> None:
        self._connection = connection

    async def get(self, key: object, /) -> str | None:
        value: str | None = await self._connection.execute(lambda redis: redis.get(str(key)))
        return value

    async def compare_and_set(self, key: object, expected: str | None, value: str | None, ttl: int | None, /) -> bool:
        return await self._connection.execute(lambda redis: _compare_and_set(redis, str(key), expected, value, ttl))

    async def get_run_id(self) -> str:
        """Return an ID that changes with each restart or failover, or an empty string if an ACL denies INFO."""

        async def read_run_id(redis: Any) -> str:
            with suppress(ResponseError):
                return str((await redis.info("server")).get("run_id", ""))
            return ""

        return await self._connection.execute(read_run_id)


class _Transaction(Pipeline):
    @override
    async def reset(self) -> None:  # type: ignore[override]
        # After a timeout, redis-py 7 reconnects to send UNWATCH, and so waits forever for an unresponsive server.
        if self.connection is not None and not self.connection.is_connected:
            self.watching = False
        await super().reset()  # type: ignore[no-untyped-call]


async def _compare_and_set(redis: Any, key: str, expected: str | None, value: str | None, ttl: int | None) -> bool:
    if expected is None and value is not None:
        return bool(await redis.set(key, value, nx=True, ex=ttl))
    transaction: Any
    while True:
        async with _Transaction(redis.connection_pool, redis.response_callbacks, True, None) as transaction:
            try:
                await transaction.watch(key)
                if await transaction.get(key) != expected:
                    return False
                transaction.multi()
                await (transaction.delete(key) if value is None else transaction.set(key, value, ex=ttl)).execute()
                return True
            except WatchError as error:
                # redis-py also raises this for a lost connection, after which the write may have been applied.
                if "variable changed" not in str(error):
                    raise
