"""Teardown of generator providers: order, commit, rollback, timeouts and cancellation."""

import asyncio
import threading
from contextlib import suppress

import anyio
import pytest
from mcp.types import CallToolResult, TextContent
from pydantic import BaseModel

from gatepost import CancelSignal, Context, RequestCancelled, Server, ToolError, provider, tool
from gatepost.testing import tool_context
from tests.support import (
    TransactionLog,
    await_with_timeout,
    build_call_message,
    get_text,
    serve_with_client,
    wait_forever,
)


def create_server(*providers, handler_body=None, errors=None, **options):
    @tool
    async def work(ctx: Context) -> str:
        for value in providers:
            await value.use(ctx)
        return await handler_body() if handler_body else "done"

    on_error = None if errors is None else lambda error, details: errors.append(error)
    return Server("s", tools=[work], providers=providers, on_error=on_error, **options)


async def raise_os_error():
    raise OSError("disk full")


async def test_non_generator_value_is_not_closed():
    close_calls = []

    class Closeable:
        close = aclose = __exit__ = __aexit__ = lambda *args: close_calls.append(args)

    value = provider(lambda ctx: Closeable())
    async with tool_context(providers=[value]) as ctx:
        await value.use(ctx)
    assert close_calls == []


async def test_teardown_runs_in_reverse_setup_order(revision):
    transaction_log = TransactionLog()
    inner = transaction_log.create_provider("inner")
    outer, last = transaction_log.create_provider("outer", dependency=inner), transaction_log.create_provider("last")
    async with serve_with_client(create_server(outer, last, inner), revision) as client:
        await client.call("work")
        assert transaction_log.log == [
            "begin inner",
            "begin outer",
            "begin last",
            "commit last",
            "commit outer",
            "commit inner",
        ]


async def test_result_is_serialized_before_teardown_and_sent_after(revision):
    committing, release = asyncio.Event(), asyncio.Event()

    @provider
    async def rows(ctx):
        row_ids = [1, 2]
        yield row_ids
        row_ids.clear()
        committing.set()
        await release.wait()

    @tool
    async def read(ctx: Context):
        return await rows.use(ctx)

    async with serve_with_client(Server("s", tools=[read], providers=[rows]), revision) as client:
        call = asyncio.create_task(client.call("read"))
        await await_with_timeout(committing.wait())
        await client.get_result("tools/list")  # A premature response would arrive during this round trip.
        assert not call.done()
        release.set()
        assert (await call)["structuredContent"] == {"result": [1, 2]}


class Count(BaseModel):
    value: int


def create_mutated_count():
    count = Count(value=1)
    count.value = "many"
    return count


@pytest.mark.parametrize(
    ("create_result", "expected_text"),
    [
        (lambda: 1 / 0, "Tool execution failed"),
        (lambda: CallToolResult(content=[TextContent(text="no")], is_error=True), "no"),
        (lambda: "not a count", "Tool execution failed"),
        (create_mutated_count, "Tool execution failed"),
    ],
    ids=["exception", "error result", "invalid output", "mutated model"],
)
async def test_handler_failure_rolls_back(revision, create_result, expected_text):
    transaction_log = TransactionLog()
    transaction = transaction_log.create_provider()

    async def work(ctx: Context):
        await transaction.use(ctx)
        return create_result()

    work.__annotations__["return"] = CallToolResult if expected_text == "no" else Count
    async with serve_with_client(Server("s", tools=[tool(work)], providers=[transaction]), revision) as client:
        result = await client.call("work")
    assert (result["isError"], get_text(result)) == (True, expected_text)
    assert transaction_log.log == ["begin tx", "rollback tx"]


async def test_provider_receives_original_exception_and_cannot_suppress_it(revision):
    transaction_log, errors = TransactionLog(), []

    @provider
    def suppressing_provider(ctx):
        with suppress(Exception):
            yield

    async with serve_with_client(
        create_server(
            transaction_log.create_provider(), suppressing_provider, handler_body=raise_os_error, errors=errors
        ),
        revision,
    ) as client:
        assert (await client.call("work"))["isError"]
    assert transaction_log.log == ["begin tx", "rollback tx"]
    assert transaction_log.errors == errors and str(errors[0]) == "disk full"


async def test_failed_commit_fails_call_and_rolls_back_remaining_providers(revision):
    transaction_log, errors = TransactionLog(), []
    providers = [
        transaction_log.create_provider("a"),
        transaction_log.create_provider("b", on_commit=raise_os_error),
        transaction_log.create_provider("c"),
    ]
    async with serve_with_client(create_server(*providers, errors=errors), revision) as client:
        result = await client.call("work")
    assert (result["isError"], get_text(result)) == (True, "Tool execution failed")
    assert transaction_log.log[3:] == ["commit c", "rollback b", "rollback a"]
    assert [str(error) for error in errors] == ["disk full"]


async def test_provider_can_translate_exception_to_tool_error(revision):
    @provider
    def translating_provider(ctx):
        try:
            yield
        except OSError:
            raise ToolError("Out of space") from None

    async with serve_with_client(
        create_server(translating_provider, handler_body=raise_os_error, errors=[]), revision
    ) as client:
        assert get_text(await client.call("work")) == "Out of space"


async def test_failed_rollback_is_reported_with_original_error():
    errors = []

    @provider
    def failing_rollback(ctx):
        try:
            yield
        finally:
            raise KeyError("rollback")

    await create_server(failing_rollback, handler_body=raise_os_error, errors=errors).handle(build_call_message("work"))
    assert [type(error) for error in errors] == [OSError, KeyError]


@pytest.mark.parametrize(("yield_count", "expected_message"), [(0, "without yielding"), (2, "more than once")])
async def test_generator_must_yield_exactly_once(yield_count, expected_message):
    @provider
    def invalid_generator(ctx):
        yield from range(yield_count)

    with pytest.raises(RuntimeError, match=expected_message):
        async with tool_context(providers=[invalid_generator]) as ctx:
            await invalid_generator.use(ctx)


async def test_timeout_gives_error_result_and_rolls_back(revision, assert_no_warnings):
    transaction_log, errors = TransactionLog(), []
    async with serve_with_client(
        create_server(transaction_log.create_provider(), handler_body=wait_forever, errors=errors, timeout=0.05),
        revision,
    ) as client:
        result = await client.call("work")
    assert (result["isError"], get_text(result)) == (True, "The call timed out after 0.05 s")
    assert [type(error) for error in transaction_log.errors] == [RequestCancelled] and errors == []


async def test_started_teardown_ignores_timeout_and_disconnect(revision, assert_no_warnings):
    transaction_log, committing, contexts = TransactionLog(), asyncio.Event(), []
    context_recorder = provider(contexts.append)

    async def commit_slowly():
        committing.set()
        await contexts[0].signal.wait()
        await asyncio.sleep(0.3)  # The slow commit under test; longer than timeout=0.25.

    providers = [
        context_recorder,
        transaction_log.create_provider("a"),
        transaction_log.create_provider("b", on_commit=commit_slowly),
    ]
    async with serve_with_client(create_server(*providers, timeout=0.25), revision) as client:
        connection = await client.start_call("work")
        await await_with_timeout(committing.wait())
        connection.close()
    assert transaction_log.log[2:] == ["commit b", "commit a"]


async def test_commit_time_does_not_count_toward_call_timeout():
    transaction = TransactionLog().create_provider(on_commit=lambda: asyncio.sleep(0.3))
    reply = await create_server(transaction, timeout=0.2).handle(build_call_message("work"))
    assert get_text(reply["result"]) == "done"


@pytest.mark.parametrize("cancel_method", ["task", "anyio scope"])
async def test_teardown_completes_despite_repeated_cancellation(cancel_method):
    transaction_log, rolling_back, release = TransactionLog(), asyncio.Event(), asyncio.Event()

    @provider
    async def slow_teardown(ctx):
        try:
            yield
        finally:
            rolling_back.set()
            await release.wait()
            transaction_log.log.append("slow teardown done")

    server, scope = (
        create_server(slow_teardown, transaction_log.create_provider(), handler_body=wait_forever),
        anyio.CancelScope(),
    )

    async def call_in_scope():
        with scope:
            await server.handle(build_call_message("work"))

    call = asyncio.create_task(call_in_scope())
    await await_with_timeout(transaction_log.began.wait())
    cancel = call.cancel if cancel_method == "task" else scope.cancel
    cancel()
    await await_with_timeout(rolling_back.wait())
    for _ in range(3):
        cancel()
        await asyncio.sleep(0)
    release.set()
    await await_with_timeout(asyncio.wait([call]))
    assert transaction_log.log == ["begin tx", "rollback tx", "slow teardown done"]
    assert isinstance(transaction_log.errors[0], RequestCancelled) and (call.cancelled() or scope.cancelled_caught)


async def test_teardown_timeout_fails_call_and_rolls_back_remaining_providers(revision):
    transaction_log, errors = TransactionLog(), []
    providers = [transaction_log.create_provider("a"), transaction_log.create_provider("stuck", on_commit=wait_forever)]
    async with serve_with_client(create_server(*providers, errors=errors, teardown_timeout=0.05), revision) as client:
        assert (await client.call("work"))["isError"]
    assert transaction_log.log[2:] == ["rollback a"]
    assert "'stuck' exceeded its deadline" in str(errors[0])


@pytest.mark.parametrize("handler_body", [None, raise_os_error])
async def test_task_groups_and_cancel_scopes_work_across_the_yield(handler_body):
    errors = []

    @provider
    async def background(ctx):
        async with anyio.create_task_group() as group, asyncio.timeout(60):
            group.start_soon(wait_forever)
            with anyio.move_on_after(60):
                yield
            group.cancel_scope.cancel()

    reply = await await_with_timeout(
        create_server(background, handler_body=handler_body, errors=errors).handle(build_call_message("work"))
    )
    assert reply["result"]["isError"] is bool(handler_body)
    assert [str(error) for error in errors] == (["disk full"] if handler_body else [])


@pytest.mark.parametrize("create_task_group", [asyncio.TaskGroup, anyio.create_task_group])
async def test_provider_task_group_failure_fails_call(create_task_group):
    transaction_log, errors = TransactionLog(), []

    async def crash():
        await transaction_log.began.wait()
        await raise_os_error()

    @provider
    async def background(ctx):
        async with create_task_group() as group:
            group.create_task(crash())
            yield

    server = create_server(background, transaction_log.create_provider(), handler_body=wait_forever, errors=errors)
    assert (
        get_text((await await_with_timeout(server.handle(build_call_message("work"))))["result"])
        == "Tool execution failed"
    )
    assert transaction_log.log == ["begin tx", "rollback tx"]
    assert errors[1].subgroup(OSError)


async def test_pending_resolver_is_cancelled_before_its_dependencies_close():
    transaction_log = TransactionLog()
    transaction = transaction_log.create_provider()

    @provider
    async def pending_provider(ctx):
        await transaction.use(ctx)
        with suppress(asyncio.CancelledError):
            waiting.set()
            await wait_forever()
        with pytest.raises(RequestCancelled):
            yield
        transaction_log.log.append("pending provider rolled back")

    waiting = asyncio.Event()
    async with tool_context(providers=[transaction, pending_provider]) as ctx:
        reader = asyncio.create_task(pending_provider.use(ctx))
        await await_with_timeout(waiting.wait())
        reader.cancel()
    assert transaction_log.log == ["begin tx", "pending provider rolled back", "commit tx"]


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_teardown_can_use_only_open_providers(is_cancelled):
    transaction_log, results = TransactionLog(), []
    earlier, later, unused = (transaction_log.create_provider(name) for name in ("earlier", "later", "unused"))

    @provider
    async def audit(ctx):
        try:
            yield
        finally:
            results.extend(
                await asyncio.gather(*(value.use(ctx) for value in (earlier, later, unused)), return_exceptions=True)
            )

    async with tool_context(providers=[earlier, audit, later, unused]) as ctx:
        for value in (earlier, audit, later):
            await value.use(ctx)
        if is_cancelled:
            ctx.signal.cancel()
    assert results[0] == "earlier"
    assert "already torn down" in str(results[1]) and "cannot start during teardown" in str(results[2])


async def test_sync_tool_runs_in_thread_and_can_use_providers(revision):
    transaction_log = TransactionLog()
    transaction = transaction_log.create_provider()

    @tool
    def work(ctx: Context) -> str:
        assert threading.current_thread() is not threading.main_thread()
        return anyio.from_thread.run(transaction.use, ctx)

    async with serve_with_client(Server("s", tools=[work], providers=[transaction]), revision) as client:
        assert get_text(await client.call("work")) == "tx"
    assert transaction_log.log == ["begin tx", "commit tx"]


async def test_providers_stay_open_until_a_cancelled_thread_ends(revision, assert_no_warnings):
    transaction_log, release, contexts = TransactionLog(), threading.Event(), []
    transaction = transaction_log.create_provider()

    @tool
    def work(ctx: Context) -> None:
        contexts.append(ctx)
        anyio.from_thread.run(transaction.use, ctx)
        release.wait(10)
        transaction_log.log.append(f"thread ends, cancelled: {ctx.signal.cancelled}")

    async with serve_with_client(Server("s", tools=[work], providers=[transaction]), revision) as client:
        connection = await client.start_call("work")
        await await_with_timeout(transaction_log.began.wait())
        await client.get_result("tools/list")
        connection.close()
        await await_with_timeout(contexts[0].signal.wait())
        await client.get_result("tools/list")
        release.set()
        await await_with_timeout(transaction_log.ended.wait())
    assert transaction_log.log == ["begin tx", "thread ends, cancelled: True", "rollback tx"]


async def test_cancelled_sync_tool_queued_for_thread_never_runs():
    executions, signal, release = [], CancelSignal(), threading.Event()
    tools = [tool(lambda: executions.append(True), name="work"), tool(lambda: release.wait(10), name="block")]
    server = Server("s", tools=tools, max_threads=1)
    blocking_call = asyncio.create_task(server.handle(build_call_message("block")))
    call = asyncio.create_task(server.handle(build_call_message("work"), signal=signal))
    await anyio.wait_all_tasks_blocked()
    signal.cancel()
    assert await await_with_timeout(call) is None
    release.set()
    await await_with_timeout(blocking_call)
    assert executions == []
