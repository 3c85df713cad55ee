"""Input for mypy and pyright. Exactly the lines marked `# wrong` must be errors."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from typing import assert_type

from gatepost import Context, Identity, Provider, Server, lifespan, provider, resource, tool, use_auth
from gatepost.auth import clerk
from gatepost.testing import tool_context


@provider
def sync_value(ctx: Context) -> int:
    return 1


@provider(name="renamed")
async def async_value(ctx: Context) -> str:
    return ""


@provider
def generator_value(ctx: Context) -> Iterator[bytes]:
    yield b""


@provider
async def async_generator_value(ctx: Context) -> AsyncIterator[float]:
    yield 1.0


@provider
def list_value(ctx: Context) -> list[int]:
    return []


@provider
async def optional_value(ctx: Context) -> str | None:
    return None


@lifespan
async def pool() -> AsyncGenerator[set[int]]:
    yield set()


@lifespan(name="settings")
def settings(ctx: Context) -> Generator[bool]:
    yield True


async def get_int(ctx: Context) -> int:
    return 1


def generate_int(ctx: Context) -> Iterator[int]:
    yield 1


async def generate_int_async(ctx: Context) -> AsyncIterator[int]:
    yield 1


def start_task(ctx: Context) -> asyncio.Task[int]:
    return asyncio.create_task(get_int(ctx))


def gather_values(ctx: Context) -> asyncio.Future[tuple[int, str]]:
    return asyncio.gather(sync_value.use(ctx), async_value.use(ctx))


@tool(scopes=["a"])
async def add(text: str, ctx: Context) -> int:
    return len(text)


@resource("a://b")
def get_status(ctx: Context) -> str:
    return ""


def audit[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    return function


@audit
@tool
def echo_audited(text: str) -> str:
    return text


class Notes:
    @tool
    async def search(self, text: str) -> int:
        return 1

    @tool(name="count")
    @classmethod
    def count_all(cls, limit: int) -> int:
        return limit

    @classmethod
    @tool
    def count_recent(cls, limit: int) -> int:
        return limit

    @tool
    @staticmethod
    def normalize(text: str) -> str:
        return text

    @staticmethod
    @tool
    def escape(text: str) -> str:
        return text


async def use_methods(notes: Notes) -> None:
    assert_type(await notes.search("a"), int)
    assert_type(await Notes.search(notes, "a"), int)
    assert_type(Notes.count_all(1) + notes.count_all(1) + Notes.count_recent(1) + notes.count_recent(1), int)
    assert_type([Notes.normalize("a"), notes.normalize("a"), Notes.escape("a"), notes.escape("a")], list[str])
    server = Server("s", tools=[notes.search, Notes.count_all, Notes.count_recent, notes.normalize, echo_audited])
    await server.remove(notes.search)
    await server.add(Notes.escape)
    await notes.search(1)  # wrong
    notes.count_all("a")  # wrong
    notes.normalize(1)  # wrong


async def main() -> None:
    ctx = tool_context(providers=[sync_value, async_value], identity=Identity(subject="ada"))
    assert_type(await sync_value.use(ctx), int)
    assert_type(await async_value.use(ctx), str)
    assert_type(await generator_value.use(ctx), bytes)
    assert_type(await async_generator_value.use(ctx), float)
    assert_type(await list_value.use(ctx), list[int])
    assert_type(await optional_value.use(ctx), str | None)
    assert_type(await provider(get_int, name="n").use(ctx), int)
    assert_type(await provider(lambda ctx: b"".join([])).use(ctx), bytes)
    assert_type(await provider(start_task).use(ctx), int)
    assert_type(await provider(gather_values).use(ctx), tuple[int, str])
    assert_type(await lifespan(gather_values).use(ctx), tuple[int, str])
    assert_type(await lifespan(start_task).use(ctx), asyncio.Task[int])
    assert_type(await lifespan(name="n")(start_task).use(ctx), asyncio.Task[int])
    assert_type(await lifespan(get_int).use(ctx), int)
    sync_value.provide(start_task)
    use_settings = settings.use
    assert_type(await use_settings(ctx), bool)
    assert_type(Server("s", tools=[add], resources=[get_status], providers=[pool]).get(pool), set[int])
    assert_type(await add("hi", ctx), int)
    assert_type(get_status(ctx), str)
    assert_type(use_auth(ctx).subject, str)
    assert_type(clerk.use_auth(ctx).user_id, str)
    assert_type(clerk.use_auth(ctx).org_id, str | None)

    assert_type(sync_value.provide(lambda ctx: 2), Provider[int])
    sync_value.provide(get_int)
    sync_value.provide(generate_int)
    sync_value.provide(generate_int_async)
    pool.provide(lambda: {1})
    optional_value.provide(lambda ctx: None)

    async_value.provide(lambda ctx: 2)  # wrong
    async_value.provide(get_int)  # wrong
    async_value.provide(generate_int)  # wrong
    async_value.provide(generate_int_async)  # wrong
    await add(1, ctx)  # wrong
    tool(scope=["a"])  # wrong
