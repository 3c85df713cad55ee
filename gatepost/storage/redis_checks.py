"""Validating a Redis URL and the server that it names."""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qs, urlsplit

from redis import AuthenticationError, RedisError, ResponseError
from redis.asyncio import BlockingConnectionPool
from redis.exceptions import NoPermissionError


class UnsupportedRedisError(Exception):
    """Redis replied with an error that retrying cannot fix. The message contains no secret."""


def check_redis_url(url: str, setting_name: str) -> None:
    """Raise `ValueError`, without quoting `url`, which may contain a password. Opens no connection."""
    if not url.lower().startswith(("redis://", "rediss://", "unix://")):
        raise ValueError(f"{setting_name} must be like redis://host:6379/0, rediss://... or unix://...")
    invalid_address = f"{setting_name} has an invalid host or port; percent-encode a password's / ? # and @"
    try:
        parts = urlsplit(url)
        parts.port  # noqa: B018 (raises for an invalid port)
    except ValueError:
        raise ValueError(invalid_address) from None
    options = parse_qs(parts.query, keep_blank_values=True)
    if any("@" in text for text in (parts.fragment, *options)):  # the end of a password, which must not be quoted
        raise ValueError(invalid_address)
    if parts.scheme != "unix" and not re.fullmatch(r"/?\d*/?", parts.path):
        raise ValueError(f"The path of {setting_name} must be a database number, as in redis://host:6379/0")
    try:
        _check_options(url, options, setting_name)
    except ValueError:
        # An unencoded ? or & turns the rest of a password into options, which the error would quote.
        if "@" in parts.query or "password" in options:
            raise ValueError(
                f"{setting_name} has an invalid option; percent-encode a password's / ? # & and @"
            ) from None
        raise


def _check_options(url: str, options: dict[str, list[str]], setting_name: str) -> None:
    for name, values in options.items():
        if not values[0]:  # redis-py would ignore it
            raise ValueError(f"The option {name[:100]!r} of {setting_name} has no value")
    try:
        pool: Any = BlockingConnectionPool.from_url(url)
        pool.make_connection()
    except (TypeError, ValueError, RedisError) as error:
        raise ValueError(f"{setting_name} has an invalid option: {error}") from None


async def check_redis_server(redis: Any) -> None:
    """Raise `UnsupportedRedisError` for a Redis Cluster, rejected credentials or an unknown database."""
    try:
        with suppress(NoPermissionError):  # an ACL may deny INFO
            if (await redis.info("cluster")).get("cluster_enabled"):
                raise UnsupportedRedisError("Redis Cluster is not supported; use a single Redis server")
    except AuthenticationError:
        raise UnsupportedRedisError("Redis rejected the user name or password") from None
    except ResponseError as error:
        # An error from connecting, such as a database that does not exist, recurs with any command.
        try:
            await redis.ping()
        except ResponseError:
            raise UnsupportedRedisError(f"Redis returned an error: {error}") from None
