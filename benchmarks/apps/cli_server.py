"""For `gatepost serve`. Authentication settings come from the environment."""

import asyncio

from benchmarks.apps.common import TOOL_COUNT, create_filler_tools
from benchmarks.apps.gatepost import account, add_note, database
from gatepost import Context, Server, provider, tool


@provider
async def transaction():
    yield


@tool
async def wait(ctx: Context) -> None:
    await account.use(ctx)
    await transaction.use(ctx)
    await ctx.progress(0)
    await asyncio.Event().wait()


server = Server(
    "bench",
    tools=[add_note, wait, *map(tool, create_filler_tools(TOOL_COUNT - 2))],
    providers=[database, account, transaction],
)
