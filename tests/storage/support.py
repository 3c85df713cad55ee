"""Starting storage and a real Redis server."""

import asyncio
import sys
from contextlib import asynccontextmanager
from types import SimpleNamespace

from gatepost.storage.backends import create_storage
from gatepost.utils.encoding import compute_digest
from tests.support import ROOT, await_with_timeout, find_free_port, read_line_containing, start_process

SECRET_KEY, OTHER_SECRET_KEY = "k" * 32, "n" * 32
KEY_PREFIX = f"gatepost:{compute_digest('shop')[:12]}:"
SCRIPT_PRELUDE = """
import asyncio, contextlib, os, pathlib, signal, sys, threading, types

# Skips gatepost/__init__.py, whose imports would cost a second in each process.
sys.modules["gatepost"] = package = types.ModuleType("gatepost")
package.__path__ = ["gatepost"]
from gatepost.storage.backends import create_storage
"""


@asynccontextmanager
async def open_storage(namespace="shop", worker_directory=None, **settings):
    storage = create_storage(namespace, **settings)
    if worker_directory:
        storage.join_workers(worker_directory)
    async with asynccontextmanager(storage.run)():
        yield storage


async def acquire_claim(storage, key="call", caller="ada", epoch_id=None):
    """Claim `key` for a state that was issued in `epoch_id`, or else just now."""
    return await storage.claims.acquire_claim(key, caller, epoch_id or await get_epoch_id(storage))


async def get_epoch_id(storage):
    return await storage.claims.get_epoch_id("ada")


async def run_script(script, *arguments):
    """Return the output of `script`, which must succeed with no error output, and may use `create_storage`."""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", SCRIPT_PRELUDE + script, *arguments]
    async with start_process(*command, cwd=ROOT) as process:
        output, errors = await await_with_timeout(process.communicate(), 30)
    assert (process.returncode, errors.decode()) == (0, "")
    return output.decode()


@asynccontextmanager
async def start_redis(directory, *options, port=None):
    port = port or find_free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", directory, *options]
    async with start_process(*command) as process:
        await read_line_containing(process.stdout, "Ready to accept")
        yield SimpleNamespace(url=f"redis://127.0.0.1:{port}", port=port, process=process)


async def wait_until(predicate):
    """Poll an async `predicate`, for a background task that has no event to wait on."""
    async with asyncio.timeout(10):
        while not await predicate():
            await asyncio.sleep(0.005)
