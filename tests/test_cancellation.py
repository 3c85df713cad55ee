"""Request cancellation: client disconnects on real sockets, signals and timeouts."""

import asyncio
import gc
import sqlite3
from contextlib import closing

import pytest

from gatepost import CancelSignal, Context, RequestCancelled, Server, provider, tool
from gatepost.auth import JWTVerifier
from gatepost.demo import notes
from tests.support import (
    REVISIONS,
    URL,
    TransactionLog,
    await_with_timeout,
    build_call_message,
    get_text,
    serve_with_client,
    wait_forever,
)


@pytest.mark.parametrize("revision", REVISIONS)
async def test_disconnect_cancels_handler_and_pending_resolvers(revision, assert_no_warnings):
    started, cleanups, errors = asyncio.Event(), asyncio.Queue(), []

    @provider
    async def pending_value(ctx):
        try:
            started.set()
            await wait_forever()
        finally:
            await asyncio.sleep(0)  # A second task.cancel() would interrupt this cleanup.
            cleanups.put_nowait("resolver")

    @tool
    async def wait(ctx: Context) -> None:
        try:
            await pending_value.use(ctx)
        finally:
            await asyncio.sleep(0)
            cleanups.put_nowait(ctx.signal.reason)

    server = Server("s", tools=[wait], providers=[pending_value], on_error=lambda *args: errors.append(args))
    async with serve_with_client(server, revision) as client:
        connection = await client.start_call("wait")
        await await_with_timeout(started.wait())
        connection.close()
        assert {await await_with_timeout(cleanups.get()), await await_with_timeout(cleanups.get())} == {
            "resolver",
            "The client disconnected",
        }
    assert errors == []


async def test_handler_that_suppresses_cancellation_does_not_commit(revision, assert_no_warnings):
    transaction_log = TransactionLog()
    transaction = transaction_log.create_provider()

    @tool
    async def ignore_cancellation(ctx: Context) -> str:
        await transaction.use(ctx)
        with pytest.raises(asyncio.CancelledError):
            await wait_forever()
        return "done"

    async with serve_with_client(Server("s", tools=[ignore_cancellation], providers=[transaction]), revision) as client:
        connection = await client.start_call("ignore_cancellation")
        await await_with_timeout(transaction_log.began.wait())
        connection.close()
        await await_with_timeout(transaction_log.ended.wait())
    assert [type(error) for error in transaction_log.errors] == [RequestCancelled]


@pytest.mark.parametrize("is_simultaneous", [False, True])
async def test_disconnects_during_transactions_roll_back_and_release_pool(
    is_simultaneous, revision, issuer, tmp_path, assert_no_warnings
):
    started_calls, writing_calls, finished_calls, statements = asyncio.Queue(), asyncio.Queue(), asyncio.Queue(), []

    @provider
    def call_tracker(ctx):
        try:
            yield started_calls.put_nowait(None)
        finally:
            finished_calls.put_nowait(None)

    @tool
    async def write_and_wait(index: int, ctx: Context) -> None:
        await call_tracker.use(ctx)
        await (await notes.account.use(ctx)).add_note("rolled back")
        writing_calls.put_nowait(index)
        await wait_forever()

    path = tmp_path / "notes.db"
    server = Server(
        "s",
        tools=[write_and_wait, notes.add_note],
        providers=[notes.account, notes.database, notes.pool, notes.database_path.provide(lambda: path), call_tracker],
        url=URL,
        auth=JWTVerifier(issuer.url),
    )
    async with serve_with_client(server, revision, issuer.mint("ada", audience=URL, scopes="notes:write")) as client:
        pool = server.get(notes.pool)
        for _ in range(2):
            pool.put_nowait(connection := pool.get_nowait())
            await connection.set_trace_callback(statements.append)
        writers = [await client.start_call("write_and_wait", index=index) for index in range(50)]
        for _ in writers:
            await await_with_timeout(started_calls.get())
        for _ in range(1 if is_simultaneous else 50):
            writers[await await_with_timeout(writing_calls.get())].close()
        for writer in writers:
            writer.close()
        for _ in writers:
            await await_with_timeout(finished_calls.get())
        begin_count = statements.count("BEGIN IMMEDIATE")
        assert begin_count >= 2 if is_simultaneous else begin_count == 50
        assert (statements.count("ROLLBACK"), statements.count("COMMIT"), pool.qsize()) == (begin_count, 0, 2)
        assert not (await client.call("add_note", text="committed"))["isError"]
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("SELECT text FROM notes").fetchall() == [("committed",)]


async def test_completed_request_is_not_marked_cancelled(revision):
    signals, monitoring_started = [], asyncio.Event()

    @tool
    async def slow(ctx: Context) -> None:
        signals.append(ctx.signal)
        await monitoring_started.wait()

    async def detect_disconnect_monitoring(scope, receive, send):
        async def receive_event():
            if signals:  # The body was read before the handler started, so this call waits for a disconnect.
                monitoring_started.set()
            return await receive()

        await server(scope, receive_event if scope["type"] == "http" else receive, send)

    server = Server("s", tools=[slow])
    async with serve_with_client(detect_disconnect_monitoring, revision) as client:
        await await_with_timeout(client.call("slow"))
    assert not signals[0].cancelled


async def test_request_cancelled_by_its_handler_sends_no_response(revision, assert_no_warnings):
    @tool
    async def cancel_request(ctx: Context) -> str:
        ctx.signal.cancel()
        return "discarded"

    async with serve_with_client(Server("s", tools=[cancel_request]), revision) as client:
        response = await client.post("tools/call", {"name": "cancel_request"})
        assert (response.status_code, response.text) == (200, "")


async def test_cancelled_handle_notifies_signal_waiter_and_returns_none():
    reasons, waiting, signal = [], asyncio.Event(), CancelSignal()

    @tool
    async def wait(ctx: Context) -> None:
        waiting.set()
        await ctx.signal.wait()
        reasons.append(ctx.signal.reason)

    server = Server("s", tools=[wait])
    call = asyncio.create_task(server.handle(build_call_message("wait"), signal=signal))
    await await_with_timeout(waiting.wait())
    signal.cancel("test reason")
    assert await await_with_timeout(call) is None and call.cancelling() == 0
    assert await server.handle(build_call_message("wait"), signal=signal) is None
    assert reasons == ["test reason"]


async def test_tool_timeout_overrides_default_and_does_not_cancel_caller_signal():
    signal = CancelSignal()
    server = Server("s", tools=[tool(wait_forever, timeout=0.01)])
    reply = await await_with_timeout(server.handle(build_call_message("wait_forever"), signal=signal))
    assert "timed out after 0.01 s" in get_text(reply["result"]) and not signal.cancelled


async def test_handler_awaiting_cancelled_task_fails():
    errors = []

    @tool
    async def await_cancelled_task() -> None:
        task = asyncio.create_task(wait_forever())
        task.cancel()
        await task

    server = Server("s", tools=[await_cancelled_task], on_error=lambda error, details: errors.append(error))
    assert (await server.handle(build_call_message("await_cancelled_task")))["result"]["isError"] and len(errors) == 1


async def test_successful_request_creates_no_reference_cycles():
    transaction = TransactionLog().create_provider()

    @tool
    async def work(ctx: Context) -> str:
        return await transaction.use(ctx) + str(ctx.request.id)

    server = Server("s", tools=[work], providers=[transaction])
    await server.handle(build_call_message("work"))
    gc.collect()
    gc.disable()
    try:
        for _ in range(20):
            await server.handle(build_call_message("work"))
        assert gc.collect() == 0
    finally:
        gc.enable()
