"""Servers for tests of shutdown, workers and connection limits. They print their events to standard output."""

import asyncio
import os
import threading
from pathlib import Path

import anyio.from_thread
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Mount

from gatepost import Context, Server, lifespan, provider, tool
from gatepost.middleware import ProviderMiddleware


def print_event(text):
    os.write(1, f"{text}\n".encode())


def create_pool(name):
    async def manage_pool():
        mode_file = Path(os.getenv("START_MODE_FILE", "/nonexistent"))
        if mode := mode_file.exists() and mode_file.read_text():
            print_event(f"start mode {mode} in {os.getpid()}")
            if mode == "fail":
                raise OSError("database is down")
            await asyncio.Event().wait()
        if "START_MODE_FILE" in os.environ:
            print_event(f"{name} opened")
        yield
        await asyncio.sleep(float(os.getenv("POOL_CLOSE_SECONDS", "0")))
        print_event(f"{name} closed")

    return lifespan(manage_pool, name=name)


@provider
def transaction():
    print_event("begin")
    try:
        yield
    except Exception:
        print_event("rollback")
        raise
    print_event("commit")


@tool
def block_thread(ctx: Context) -> None:
    anyio.from_thread.run(transaction.use, ctx)
    threading.Event().wait()


@tool
async def block_loop(ctx: Context) -> None:
    await transaction.use(ctx)
    threading.Event().wait()


@tool
async def block_executor(ctx: Context) -> None:
    await transaction.use(ctx)
    await asyncio.to_thread(threading.Event().wait)


@tool
async def sleep(seconds: float, ctx: Context) -> None:
    await transaction.use(ctx)
    await asyncio.sleep(seconds)


@tool
async def get_pid() -> int:
    return os.getpid()


@tool
async def open_files(count: int) -> int:
    descriptors = [os.open(os.devnull, os.O_RDONLY) for _ in range(count)]
    for descriptor in descriptors:
        os.close(descriptor)
    return count


@tool
async def create_text(size: int) -> str:
    return "x" * size


tools = [block_thread, block_loop, block_executor, sleep, get_pid, open_files, create_text]
server = Server("first", tools=tools, providers=[create_pool("pool"), transaction])
second_server = Server("second", providers=[create_pool("second pool")])
rest_app = ProviderMiddleware(PlainTextResponse("ok"), [create_pool("REST pool")])
host = Starlette(routes=[Mount("/api", server), Mount("/second", second_server), Mount("/rest", rest_app)])


class IncompleteResponseServer(Server):
    """Writes 16 MiB in one message. At `/incomplete` it then returns, as the endpoint does at `write_timeout`."""

    async def __call__(self, scope, receive, send):
        if scope.get("path") == "/wait":  # unlike a call, this can occupy every connection
            print("begin", flush=True)
            while (await receive())["type"] != "http.disconnect":
                pass
            return
        if scope.get("path") not in ("/incomplete", "/large"):
            return await super().__call__(scope, receive, send)
        await send({"type": "http.response.start", "status": 200})
        more_body = scope["path"] == "/incomplete"
        await send({"type": "http.response.body", "body": bytes(16 * 2**20), "more_body": more_body})


incomplete = IncompleteResponseServer("incomplete")
