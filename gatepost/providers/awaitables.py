"""Deciding whether a future that a resolver returned may be cancelled with its request."""

import asyncio
import weakref


def shield_if_shared[T](future: asyncio.Future[T], reference_count: int) -> asyncio.Future[T]:
    """Return `future` if only this request can await it, and otherwise a shield that can be cancelled instead.

    `reference_count` excludes the caller's own references. asyncio holds one to a new task or `gather()`, so any
    other belongs to user code: a cache may share the future with other requests, even if this resolver created it.
    A plain `Future` is completed by another reference holder, so it is never exclusive.
    """
    is_exclusive = type(future) is not asyncio.Future and reference_count <= 1 and not weakref.getweakrefcount(future)
    return future if is_exclusive else asyncio.shield(future)
