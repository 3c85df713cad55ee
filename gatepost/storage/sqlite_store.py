"""The store in an SQLite file that the processes of one machine share."""

import asyncio
import math
import os
import secrets
import tempfile
import threading
import time
import weakref
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from gatepost.storage.store import StoreError
from gatepost.utils.signals import get_process_id

if TYPE_CHECKING:  # imported on first use: most servers never touch their default store
    from sqlite3 import Connection

DATABASE_NAME = "store.sqlite3"
BUSY_TIMEOUT = 5.0
BUSY_RETRY_INTERVAL = 0.001
"""SQLite's own busy handler backs off to 100 ms, which lets a process that writes continuously starve the others."""
PURGE_BATCH_SIZE = 100
"""The number of expired rows that one write deletes at most, which bounds the time for which it holds the lock."""
# Not WAL, whose locks are in a separate file: if that is deleted, two processes can both write.
_SCHEMA = """
PRAGMA journal_mode = PERSIST;
CREATE TABLE IF NOT EXISTS records (key TEXT PRIMARY KEY, value TEXT NOT NULL, expires_at REAL NOT NULL);
CREATE INDEX IF NOT EXISTS records_by_expiry ON records (expires_at);
"""

_fork_lock = threading.Lock()
"""Held during each use of SQLite. A child that inherited an open transaction would find the file locked forever."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_fork_lock.acquire, after_in_parent=_fork_lock.release, after_in_child=_fork_lock.release
    )


class SqliteStore:
    """A `Store` whose file is created by the first write.

    Args:
        path: Defaults to a file in the user data directory.
        is_durable: Whether a write must survive a power failure. It survives the crash of a process in either case.
    """

    def __init__(self, path: Path | None = None, *, is_durable: bool = True) -> None:
        if path is not None:
            self.path = path.expanduser().absolute()
        self._is_durable = is_durable
        self._process_id: str | None = None
        self._connection: Connection | None = None
        self._inode: int | None = None

    @cached_property
    def path(self) -> Path:
        import platformdirs

        return platformdirs.user_data_path("gatepost", appauthor=False) / DATABASE_NAME

    @asynccontextmanager
    async def run(self) -> AsyncIterator[None]:
        """Create the file now, so that an unusable path fails at startup. Using the store does not require this."""
        try:
            # A write, since SQLite opens a read-only file without an error.
            await self._run_in_thread(lambda: self._get_connection().executescript("PRAGMA user_version = 1"))
            yield
        finally:
            await self._run_in_thread(self._close_connection)

    async def get(self, key: object, /) -> str | None:
        def read_value() -> str | None:
            return None if _get_inode(self.path) is None else _select_value(self._get_connection(), str(key))

        return await self._run_in_thread(read_value)

    async def compare_and_set(self, key: object, expected: str | None, value: str | None, ttl: int | None, /) -> bool:
        def write_value() -> bool:
            with self._get_connection() as connection:
                connection.execute("BEGIN EXCLUSIVE")
                if _select_value(connection, str(key)) != expected:
                    return False
                now = time.time()
                connection.execute(
                    "DELETE FROM records WHERE rowid IN (SELECT rowid FROM records WHERE expires_at <= ? LIMIT ?)",
                    (now, PURGE_BATCH_SIZE),
                )
                if value is None:
                    connection.execute("DELETE FROM records WHERE key = ?", (str(key),))
                else:
                    expires_at = math.inf if ttl is None else now + ttl
                    connection.execute("REPLACE INTO records VALUES (?, ?, ?)", (str(key), value, expires_at))
                return True

        return await self._run_in_thread(write_value)

    async def get_run_id(self) -> str:
        """Return the inode, so that a copy of the file, which lacks the later writes, counts as another store."""

        def read_inode() -> str:
            self._get_connection()
            return str(self._inode)

        return await self._run_in_thread(read_inode)

    async def load_secret_key(self) -> str:
        """Return the key in the file beside the database, generating it if that file does not exist."""

        def read_key_file() -> str:
            key_path = self.path.with_name(f"{self.path.name}.key")
            if _get_inode(key_path) is None:
                _create_private_file(key_path, secrets.token_hex(32))
            if len(secret_key := key_path.read_text("ascii", "replace").strip()) < 32:
                raise StoreError(f"The key file {key_path} must contain at least 32 characters")
            return secret_key

        return await self._run_in_thread(read_key_file)

    async def _run_in_thread[T](self, function: Callable[[], T]) -> T:
        import sqlite3

        try:
            if not threading.main_thread().is_alive():  # in an `atexit` handler, executors have already shut down
                return _retry_while_busy(function)
            return await asyncio.wrap_future(self._get_executor().submit(_retry_while_busy, function))
        except (sqlite3.Error, OSError) as error:
            message = f"The SQLite store {self.path} cannot be used: {error}. Check data_directory or store"
            raise StoreError(message) from error

    def _get_executor(self) -> ThreadPoolExecutor:
        # A forked child has none of its parent's threads, and must not use its parent's connection.
        if self._process_id != (process_id := get_process_id()):
            self._close_connection()
            # Not the loop's default executor, which handlers can fill. With one thread, operations also stay in order,
            # including one whose caller was cancelled.
            self._executor, self._process_id = ThreadPoolExecutor(1, "gatepost store"), process_id
        return self._executor

    def _get_connection(self) -> Connection:
        inode = _get_inode(self.path)
        # A connection to a deleted file would keep working, but other processes would not see its writes.
        if self._connection is None or inode != self._inode:
            self._close_connection()
            if inode is None:
                _create_private_file(self.path, "")  # SQLite gives the journal the same permissions
            self._inode = _get_inode(self.path)
            self._connection = _open_database(self.path, self._is_durable)
            self._finalizer = weakref.finalize(self, self._connection.close)
        return self._connection

    def _close_connection(self) -> None:
        if self._connection is not None:
            self._connection = None
            self._finalizer()


def parse_sqlite_url(url: str) -> Path:
    """Return the path of `sqlite:relative/path` or `sqlite:///absolute/path`. An error never quotes `url`."""
    path = url.partition(":")[2]
    has_host = path.startswith("//") and not path.startswith("///")
    if has_host or "?" in path or path.endswith("/") or path.lstrip("/") in ("", ":memory:"):
        raise ValueError(
            "A sqlite: URL in store must name a file, with no host or options, "
            "as in sqlite:relative/store.sqlite3 or sqlite:///absolute/store.sqlite3"
        )
    return Path(unquote(f"/{path.lstrip('/')}" if path.startswith("/") else path))


def _open_database(path: Path, is_durable: bool) -> Connection:
    import sqlite3

    # Other threads use the connection only to close it, or after the executor has shut down.
    connection = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
    try:
        connection.executescript(f"PRAGMA synchronous = {'FULL' if is_durable else 'OFF'};{_SCHEMA}")
    except sqlite3.Error:
        connection.close()
        raise
    return connection


def _retry_while_busy[T](function: Callable[[], T]) -> T:
    import sqlite3

    deadline = time.monotonic() + BUSY_TIMEOUT
    while True:
        try:
            with _fork_lock:
                return function()
        except sqlite3.OperationalError as error:
            if not error.sqlite_errorname.startswith("SQLITE_BUSY") or time.monotonic() >= deadline:
                raise
        time.sleep(BUSY_RETRY_INTERVAL)


def _select_value(connection: Connection, key: str) -> str | None:
    query = "SELECT CAST(value AS BLOB) FROM records WHERE key = ? AND expires_at > ?"
    rows: list[tuple[bytes]] = connection.execute(query, (key, time.time())).fetchall()
    return rows[0][0].decode(errors="replace") if rows else None


def _get_inode(path: Path) -> int | None:
    """Return `None` only if the file does not exist. `Path.exists` would also hide a `PermissionError`."""
    try:
        return path.stat().st_ino
    except FileNotFoundError:
        return None


def _create_private_file(path: Path, content: str) -> None:
    """Atomically create `path` with `content` and mode 0600, unless another process creates it first."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=f".{path.name}.", delete_on_close=False) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
        file.close()  # before linking: closing a descriptor releases all of this process's POSIX locks on the file
        with suppress(FileExistsError):
            os.link(file.name, path)
