"""A server with default limits, for the tests that overload it."""

import asyncio
import signal
from typing import Any

from pydantic import BaseModel, RootModel

from gatepost import Context, Server, ToolError, provider, tool
from tests.support import URL, StubVerifier


class Row(BaseModel):
    name: str


class OptionalRow(BaseModel):
    name: str = ""
    count: int = 0


class Table(BaseModel):
    rows: list[Row]

    def __init__(self, **fields):
        super().__init__(**fields)


release_event = asyncio.Event()


def release_calls():
    release_event.set()
    release_event.clear()


async def hold_until_released():
    """Keep the tool's arguments in memory until the test sends SIGUSR1."""
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, release_calls)
    print("holding", flush=True)
    await release_event.wait()
    return "held"


@tool
async def hold_table(table: Table) -> str:
    return await hold_until_released()


@tool
async def hold_ids(ids: list[RootModel[int]]) -> str:
    return await hold_until_released()


@tool
async def hold_sets(sets: list[set[int]]) -> str:
    return await hold_until_released()


@provider
async def unavailable() -> None:
    raise ToolError("The provider failed")


@tool
async def use_failing_provider(ctx: Context, text: str) -> None:
    await unavailable.use(ctx)


@tool
async def ping() -> str:
    return "pong"


@tool
async def hold_rows(rows: list[Row]) -> str:
    return await hold_until_released()


@tool
async def hold_optional_rows(optional_rows: list[OptionalRow]) -> str:
    return await hold_until_released()


@tool
async def hold_data(data: Any) -> str:
    return await hold_until_released()


@tool
async def export(size: int) -> str:
    await asyncio.sleep(0)
    return "x" * size


server = Server(
    "overloaded",
    tools=[
        ping,
        hold_rows,
        hold_optional_rows,
        hold_data,
        hold_table,
        hold_ids,
        hold_sets,
        use_failing_provider,
        export,
    ],
    providers=[unavailable],
    url=URL,
    auth=StubVerifier(),
    subscriptions=True,
)
