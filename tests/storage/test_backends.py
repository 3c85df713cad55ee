"""Validation of the storage settings, and what the package imports."""

import re
import sys
from pathlib import Path

import pytest

from gatepost.storage.backends import create_storage
from gatepost.storage.sqlite_store import parse_sqlite_url
from gatepost.storage.store import MemoryStore
from tests.storage.support import run_script

DEFAULT_STORAGE_SCRIPT = """
async def count_threads_and_tasks():
    async with contextlib.asynccontextmanager(create_storage("shop").run)():
        return threading.active_count(), len(asyncio.all_tasks())

assert asyncio.run(count_threads_and_tasks()) == (1, 1)
print(*sys.modules)
"""


class SynchronousStore(MemoryStore):
    def compare_and_set(self, key, expected, value, ttl):
        return True


@pytest.mark.parametrize(
    ("url", "expected_path"),
    [
        ("sqlite:data/a.db", "data/a.db"),
        ("sqlite:/data/a.db", "/data/a.db"),
        ("sqlite:///data/a%20b.db", "/data/a b.db"),
        ("sqlite:////data/a.db", "/data/a.db"),
    ],
)
def test_sqlite_url_forms(url, expected_path):
    assert parse_sqlite_url(url) == Path(expected_path)


@pytest.mark.parametrize(
    ("store", "message"),
    [
        ("postgres://ada:s3cret@localhost", "store must be a URL"),
        (object(), "get and compare_and_set"),
        (MemoryStore, "get and compare_and_set, got the class MemoryStore"),
        (SynchronousStore(), r"define SynchronousStore\.compare_and_set with async def"),
        ("sqlite:", "must name a file"),
        ("sqlite:data/", "must name a file"),
        ("sqlite:///:memory:", "must name a file"),
        ("sqlite://ada:s3cret@localhost/a.db", "no host or options"),
        ("sqlite:a.db?key=s3cret", "no host or options"),
        ("redis://:s3cret@localhost/one", "path of store must be a database number"),
        ("redis://:s3cret/x@localhost", "percent-encode"),
        ("redis://:123?s3cret@localhost", "percent-encode"),
        ("redis://:12?s3cret=1@localhost/0", "percent-encode"),
        ("redis://:12?s3cret=&a=1@localhost/0", "percent-encode"),
        ("redis://:a@b?s3cret=1@localhost/0", "percent-encode"),
        ("redis://:12#s3cret@localhost/0", "percent-encode"),
        ("redis://localhost?password=a&s3cret", "percent-encode"),
        ("unix:///redis.sock?password=a&s3cret=1", "percent-encode"),
        ("redis://:s3cret@localhost?socket_timout=1", "store has an invalid option"),
    ],
)
def test_invalid_store_is_rejected_without_its_password(store, message):
    with pytest.raises(ValueError, match=message) as raised:
        create_storage("shop", store=store)
    assert "s3cret" not in str(raised.value)


def test_password_option_may_contain_an_at_sign():
    assert not create_storage("shop", store="redis://localhost?password=a@b").has_memory_claims


def test_missing_redis_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    with pytest.raises(ValueError, match=r"install gatepost\[redis\]"):
        create_storage("shop", redis_url="redis://localhost")


async def test_default_storage_imports_no_backend_and_nothing_of_mcp(monkeypatch):
    monkeypatch.delenv("COVERAGE_PROCESS_CONFIG", raising=False)  # coverage.py imports sqlite3
    output = await run_script(DEFAULT_STORAGE_SCRIPT)
    assert not {"redis", "limits", "sqlite3", "aiosqlite", "platformdirs", "mcp", "mcp_types"} & set(output.split())
    assert set(re.findall(r"\bgatepost\.(\w+)", output)) == {"storage", "utils"}
