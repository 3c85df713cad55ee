"""The server of the soak test. One transaction provider writes the SQLite ledger."""

import asyncio
import gc
import os
import sqlite3

import anyio
import psutil

from gatepost import Context, Server, ToolError, lifespan, provider, resource, tool, use_auth
from gatepost.auth.verifiers import key_set

# After a forged token, the server does not fetch a rotated key until this interval has passed.
key_set.REFRESH_INTERVAL = float(os.getenv("KEY_REFRESH_INTERVAL", key_set.REFRESH_INTERVAL))


@lifespan
def ledger():
    connection = sqlite3.connect(os.environ["LEDGER"], isolation_level=None)
    connection.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF;"
        "CREATE TABLE writes (call, subject); CREATE TABLE steps (call, step)"
    )
    yield connection
    connection.close()


def get_scenario(ctx):
    return ctx.request.meta["scenario"]


@provider
async def transaction(ctx: Context):
    connection, call_index, staged_subjects = await ledger.use(ctx), ctx.request.meta["call"], []
    connection.execute("INSERT INTO steps VALUES (?, 'set up')", [call_index])
    try:
        yield staged_subjects
        await asyncio.sleep(0)
        if get_scenario(ctx) == "commit fails":
            raise OSError("The disk is full")
        connection.executemany(
            "INSERT INTO writes VALUES (?, ?)", [(call_index, subject) for subject in staged_subjects]
        )
    finally:
        await asyncio.sleep(0)
        connection.execute("INSERT INTO steps VALUES (?, 'torn down')", [call_index])


@provider
async def account(ctx: Context):
    (await transaction.use(ctx)).append(use_auth(ctx).subject)
    await asyncio.sleep(0.001)
    if get_scenario(ctx) == "provider fails":
        raise LookupError("No account")
    return use_auth(ctx).subject


@tool
async def write(ctx: Context) -> str:
    subject, _ = await asyncio.gather(account.use(ctx), transaction.use(ctx))
    if get_scenario(ctx) == "tool fails":
        raise ToolError("No")
    if get_scenario(ctx) in ("streams", "is cancelled"):
        await ctx.progress(1)
    if get_scenario(ctx) in ("times out", "is abandoned", "is cancelled"):
        await asyncio.Event().wait()
    return f"{subject} {ctx.request.meta['call']}"


@tool
def write_in_thread(ctx: Context) -> str:
    return f"{anyio.from_thread.run(account.use, ctx)} {ctx.request.meta['call']}"


@resource("soak://me")
async def read_caller(ctx: Context) -> str:
    return f"{use_auth(ctx).subject} {ctx.request.meta['call']}"


@tool
async def get_process_stats() -> dict[str, int]:
    gc.collect()
    process = psutil.Process()
    counts = {"tasks": len(asyncio.all_tasks()), "sockets": len(process.net_connections())}
    return counts | {"objects": len(gc.get_objects()), "kilobytes": process.memory_info().rss // 1024}


server = Server(
    "soak",
    tools=[write, write_in_thread, tool(write.function, name="write_with_timeout", timeout=0.02), get_process_stats],
    resources=[read_caller],
    providers=[ledger, transaction, account],
    on_error=lambda error, details: None if isinstance(error, (OSError, LookupError)) else print(repr(error)),
)
