"""A multi-user notes service on SQLite."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import aiosqlite
from pydantic import BaseModel, Field

from gatepost import Context, Server, ToolError, lifespan, provider, resource, tool, use_auth
from gatepost.auth import Verifier

POOL_SIZE = 2
SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS accounts (
    id INTEGER PRIMARY KEY, issuer TEXT NOT NULL, subject TEXT NOT NULL, UNIQUE (issuer, subject)
);
CREATE TABLE IF NOT EXISTS notes (
    id INTEGER PRIMARY KEY AUTOINCREMENT, account INTEGER NOT NULL REFERENCES accounts, text TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS notes_by_account ON notes (account, id);
"""

ConnectionPool = asyncio.Queue[aiosqlite.Connection]
NoteId = Annotated[int, Field(ge=1, lt=2**63)]


class Note(BaseModel):
    id: int
    text: str


@dataclass(frozen=True)
class Account:
    """One caller's notes. Every query filters by account, so no tool can access another caller's notes."""

    connection: aiosqlite.Connection
    id: int

    async def add_note(self, text: str) -> Note:
        return (await self._fetch_notes("INSERT INTO notes (account, text) VALUES (?, ?) RETURNING id, text", text))[0]

    async def list_notes(self, limit: int, before: int) -> list[Note]:
        query = "SELECT id, text FROM notes WHERE account = ? AND id < ? ORDER BY id DESC LIMIT ?"
        return await self._fetch_notes(query, before, limit)

    async def get_note(self, note_id: int) -> Note:
        return await self._fetch_note("SELECT id, text FROM notes WHERE account = ? AND id = ?", note_id)

    async def delete_note(self, note_id: int) -> Note:
        return await self._fetch_note("DELETE FROM notes WHERE account = ? AND id = ? RETURNING id, text", note_id)

    async def _fetch_note(self, query: str, note_id: int) -> Note:
        if not (notes := await self._fetch_notes(query, note_id)):
            raise ToolError(f"You have no note {note_id}")
        return notes[0]

    async def _fetch_notes(self, query: str, *values: object) -> list[Note]:
        rows = await self.connection.execute_fetchall(query, (self.id, *values))
        return [Note(id=note_id, text=text) for note_id, text in rows]


@lifespan
def database_path() -> Path:
    return Path("notes.db")


@lifespan
async def pool(ctx: Context) -> AsyncIterator[ConnectionPool]:
    path = await database_path.use(ctx)
    idle_connections = ConnectionPool()
    async with AsyncExitStack() as stack:
        for _ in range(POOL_SIZE):
            connection = await stack.enter_async_context(aiosqlite.connect(path, isolation_level=None, timeout=30))
            await connection.executescript(SCHEMA)
            idle_connections.put_nowait(connection)
        yield idle_connections


@provider
async def database(ctx: Context) -> AsyncIterator[aiosqlite.Connection]:
    """A transaction, which commits only if the whole call succeeds."""
    idle_connections = await pool.use(ctx)
    connection = await idle_connections.get()
    try:
        # Inside the `try`: SQLite's thread begins the transaction even if this await is cancelled.
        await connection.execute("BEGIN IMMEDIATE")
        yield connection
        await connection.commit()
    except BaseException:
        await connection.rollback()
        raise
    finally:
        idle_connections.put_nowait(connection)


@provider
async def account(ctx: Context) -> Account:
    caller = use_auth(ctx)
    connection = await database.use(ctx)
    key = (caller.issuer, caller.subject)
    await connection.execute_fetchall("INSERT OR IGNORE INTO accounts (issuer, subject) VALUES (?, ?)", key)
    [(account_id,)] = await connection.execute_fetchall("SELECT id FROM accounts WHERE issuer = ? AND subject = ?", key)
    return Account(connection, account_id)


@tool(scopes=["notes:write"])
async def add_note(text: Annotated[str, Field(min_length=1)], ctx: Context) -> Note:
    """Save a note for the caller."""
    return await (await account.use(ctx)).add_note(text)


@tool
async def list_notes(
    ctx: Context, limit: Annotated[int, Field(ge=1, le=1000)] = 100, before: NoteId | None = None
) -> list[Note]:
    """List the caller's notes, newest first. For older ones, pass the last id as `before`."""
    return await (await account.use(ctx)).list_notes(limit, before or 2**63 - 1)


@tool(scopes=["notes:write"])
async def delete_note(id: NoteId, ctx: Context) -> Note:
    """Delete one of the caller's notes, and return it."""
    return await (await account.use(ctx)).delete_note(id)


@resource("server://auth-status")
def auth_status(ctx: Context) -> str:
    """The authenticated caller's subject and scopes."""
    caller = use_auth(ctx)
    return f"signed in as {caller.subject} with {' '.join(sorted(caller.scopes))}"


@resource("notes://{id}")
async def note(id: NoteId, ctx: Context) -> str:
    """The text of one of the caller's notes."""
    return (await (await account.use(ctx)).get_note(id)).text


def create_server(path: Path, auth: Verifier, url: str | None = None) -> Server:
    return Server(
        "notes",
        version="1.0.0",
        tools=[add_note, list_notes, delete_note],
        resources=[auth_status, note],
        providers=[account, database, pool, database_path.provide(lambda: path)],
        url=url,
        auth=auth,
        scopes=["notes:read"],
    )
