"""The Gatepost server that `create_stdio_upstream` starts. It avoids `tests.support`, which is slow to import."""

import asyncio
import os

from pydantic import BaseModel

from gatepost import Context, Server, tool


class Name(BaseModel):
    name: str


@tool
def get_pid() -> int:
    return os.getpid()


@tool
async def greet(ctx: Context, message: str = "Who?") -> str:
    await ctx.progress(1)
    first = await ctx.elicit(message, Name)
    second = await ctx.elicit("And?", Name)
    await ctx.progress(2)
    return f"Hello, {first.data.name} and {second.data.name}"


@tool
async def list_roots(ctx: Context) -> str:
    return str(await ctx.roots())


@tool
async def wait(ctx: Context) -> None:
    try:
        await ctx.progress(0)
        await asyncio.Event().wait()
    finally:
        print("stopped waiting")


server = Server("stdio", tools=[get_pid, greet, list_roots, wait])
