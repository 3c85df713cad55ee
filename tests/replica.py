"""The server for multi-process tests. Limits and other settings come from the environment."""

import asyncio
import logging.config
import os
import signal

from mcp.server.subscriptions import ResourceUpdated
from pydantic import BaseModel

from gatepost import Context, Server, provider, resource, tool
from gatepost.gateway import Upstream
from tests.support import URL, StubVerifier

logging.config.dictConfig({"version": 1, "disable_existing_loggers": False})  # as Django does; it closes all handlers


class Confirmation(BaseModel):
    sure: bool


@provider
def transaction():
    try:
        yield
    except Exception as error:
        print(f"rollback: {error}", flush=True)
        raise


@tool
async def work(ctx: Context, seconds: float = 0, note: str = "") -> int:
    await transaction.use(ctx)
    await ctx.progress(0)
    await asyncio.sleep(seconds)
    return os.getpid()


@tool
async def wait_for_sigusr1(ctx: Context) -> None:
    received = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, received.set)
    await transaction.use(ctx)
    await ctx.progress(0)
    await received.wait()


@tool
async def ask(ctx: Context) -> str:
    return (await ctx.elicit("Sure?", Confirmation, key="sure")).action


@tool
async def send_notifications(ctx: Context) -> None:
    await ctx.log("info", "hello")
    await ctx.log("error", "help")
    ctx.publish(ResourceUpdated("notes://a"))


@tool
def fail(note: str) -> None:
    raise ValueError(note)


server = Server(
    "replica",
    tools=[
        work,
        wait_for_sigusr1,
        ask,
        send_notifications,
        fail,
        tool(work.function, name="rate_limited_tool", rate_limit="5/hour"),
    ],
    resources=[resource("notes://{name}", name="note")(lambda name: name)],
    providers=[transaction],
    upstreams=[Upstream("old", url=url, revision="2025-11-25") for url in os.getenv("LEGACY_UPSTREAM", "").split()],
    url=URL,
    auth=StubVerifier(),
    subscriptions=True,
)
