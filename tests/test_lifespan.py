"""Lifespan providers: startup, shutdown and background task failures."""

import asyncio

import pytest

from gatepost import Context, Identity, MissingProviderError, Server, lifespan, provider, tool
from gatepost.testing import tool_context
from tests.support import (
    TransactionLog,
    await_with_timeout,
    build_call_message,
    get_text,
    serve_with_client,
    wait_forever,
)


def create_logging_lifespan(log, name, dependency=None):
    async def resolver(ctx):
        if dependency:
            await dependency.use(ctx)
        log.append(f"start {name}")
        yield [name, ctx.identity]
        log.append(f"stop {name}")

    return lifespan(resolver, name=name)


async def test_values_start_in_order_stop_in_reverse_and_restart():
    log = []
    settings = create_logging_lifespan(log, "settings")
    pool = create_logging_lifespan(log, "pool", dependency=settings)
    server = Server("s", providers=[pool, settings, create_logging_lifespan(log, "cache")])
    for _ in range(2):
        with pytest.raises(RuntimeError, match="not running"):
            server.get(pool)
        async with server, server:
            assert server.get(pool) == ["pool", None]
            assert log == ["start settings", "start pool", "start cache"]
        assert log[3:] == ["stop cache", "stop pool", "stop settings"]
        log.clear()


async def test_requests_share_one_value(revision):
    counter = lifespan(list)

    @tool
    async def count(ctx: Context) -> str:
        (await counter.use(ctx)).append(1)
        return str(len(await counter.use(ctx)))

    async with serve_with_client(Server("s", tools=[count], providers=[counter]), revision) as client:
        assert [get_text(await client.call("count")) for _ in range(2)] == ["1", "2"]


async def test_override_has_lifespan_scope_and_can_take_context():
    base, value = lifespan(lambda: "base"), lifespan(lambda: "original")
    async with Server("s", providers=[value.provide(lambda ctx: base.use(ctx)), base]) as server:
        assert server.get(value) == "base"


async def test_lifespan_provider_cannot_use_request_provider():
    request_provider = provider(lambda ctx: 1, name="account")
    server = Server("s", providers=[request_provider, create_logging_lifespan([], "pool", dependency=request_provider)])
    with pytest.raises(MissingProviderError, match="'account' is per-request"):
        await server.__aenter__()


async def test_startup_failure_is_raised_and_stops_started_values():
    log, is_healthy = [], False

    @lifespan
    async def failing_startup():
        if not is_healthy:
            raise OSError("no database")

    server = Server(
        "s", providers=[create_logging_lifespan(log, "first"), failing_startup, create_logging_lifespan(log, "last")]
    )
    with pytest.raises(OSError, match="no database"):
        await server.__aenter__()
    assert log == ["start first", "stop first"]
    is_healthy = True
    async with server:
        assert log[2:] == ["start first", "start last"]
    assert log[4:] == ["stop last", "stop first"]


async def test_shutdown_failure_is_raised_and_other_values_stop():
    log = []

    @lifespan
    def failing_shutdown():
        yield
        raise OSError("cannot close")

    with pytest.raises(OSError, match="cannot close"):
        async with Server("s", providers=[create_logging_lifespan(log, "first"), failing_shutdown]):
            pass
    assert log == ["start first", "stop first"]


async def test_handle_requires_startup_only_for_lifespan_values():
    pool, errors = lifespan(list), []

    @tool
    async def work(pooled: bool, ctx: Context) -> str:
        return str(await pool.use(ctx)) if pooled else "ok"

    server = Server("s", tools=[work], providers=[pool], on_error=lambda error, details: errors.append(error))
    assert get_text((await server.handle(build_call_message("work", {"pooled": False})))["result"]) == "ok"
    assert (await server.handle(build_call_message("work", {"pooled": True})))["result"]["isError"]
    assert "async with server" in str(errors[0])


async def test_shutdown_cancels_calls_and_waits_for_teardown(assert_no_warnings):
    transaction_log = TransactionLog()
    pool = create_logging_lifespan(transaction_log.log, "pool")
    transaction = transaction_log.create_provider(dependency=pool)

    @tool
    async def wait(ctx: Context) -> None:
        await transaction.use(ctx)
        await wait_forever()

    async with Server("s", tools=[wait], providers=[pool, transaction]) as server:
        call = asyncio.create_task(server.handle(build_call_message("wait")))
        await await_with_timeout(transaction_log.began.wait())
    assert await call is None
    assert transaction_log.log == ["start pool", "begin tx", "rollback tx", "stop pool"]


async def test_task_group_failure_is_logged_immediately(caplog):
    crash, stopped = asyncio.Event(), asyncio.Event()

    async def run_worker():
        await crash.wait()
        raise OSError("worker failed")

    @lifespan
    def shutdown_tracker():
        yield
        stopped.set()

    @lifespan
    async def workers():
        async with asyncio.TaskGroup() as group:
            group.create_task(run_worker())
            yield

    async with Server("s", providers=[shutdown_tracker, workers]) as server:
        crash.set()
        await await_with_timeout(stopped.wait())
        with pytest.raises(RuntimeError, match="not running"):
            server.get(workers)
    assert "worker failed" in caplog.text


async def test_tool_context_starts_value_lazily_without_identity():
    log = []
    pool = create_logging_lifespan(log, "pool")
    async with tool_context(
        providers=[pool, create_logging_lifespan(log, "unused")], identity=Identity(subject="ada")
    ) as ctx:
        assert await pool.use(ctx) == ["pool", None]
    assert log == ["start pool", "stop pool"]


def create_crashing_value(crash):
    async def fail_on_event():
        await crash.wait()
        crash.clear()
        raise OSError("worker failed")

    @lifespan
    async def workers():
        async with asyncio.TaskGroup() as group:
            task = group.create_task(fail_on_event())
            yield
            task.cancel()

    return workers


async def test_restart_after_crash_does_not_wait_for_stalled_clients():
    crash, log = asyncio.Event(), []

    @tool
    async def export(size: int) -> str:
        return "x" * size

    server = Server(
        "s",
        tools=[export],
        providers=[create_logging_lifespan(log, "pool"), create_crashing_value(crash)],
        teardown_timeout=60,
    )
    async with serve_with_client(server) as client:
        upload, upload_writer = await client.start(build_call_message("export", {"size": 1}), omitted_byte_count=3)
        download, download_writer = await client.start(build_call_message("export", {"size": 20_000_000}))
        await await_with_timeout(download.readline())
        crash.set()
        assert b" 503 " in await await_with_timeout(upload.readline())
        assert get_text(await await_with_timeout(client.call("export", size=1))) == "x"
        assert log == ["start pool", "stop pool", "start pool"]
        upload_writer.close()
        download_writer.transport.abort()


async def test_crash_rolls_back_and_fails_running_calls_before_values_stop(revision):
    transaction_log = TransactionLog()
    crash, rollback_started, finish_rollback = asyncio.Event(), asyncio.Event(), asyncio.Event()
    pool = create_logging_lifespan(transaction_log.log, "pool")
    transaction = transaction_log.create_provider(dependency=pool)

    @provider
    async def slow_rollback(ctx):
        try:
            yield
        finally:
            rollback_started.set()
            await finish_rollback.wait()
            await pool.use(ctx)

    @tool
    async def wait(ctx: Context) -> None:
        await slow_rollback.use(ctx)
        await transaction.use(ctx)
        await wait_forever()

    @tool
    async def use_pool(ctx: Context) -> str:
        transaction_log.log.append("use pool")
        return (await pool.use(ctx))[0]

    providers = [pool, create_crashing_value(crash), transaction, slow_rollback]
    server = Server("s", tools=[wait, use_pool], providers=providers)
    async with serve_with_client(server, revision) as client:
        running_call = asyncio.create_task(client.call("wait"))
        await await_with_timeout(transaction_log.began.wait())
        crash.set()
        await await_with_timeout(rollback_started.wait())
        assert (await server.handle(build_call_message("use_pool")))["result"]["isError"]
        next_call = asyncio.create_task(client.call("use_pool"))
        await client.http.get(client.origin + "/healthz")
        finish_rollback.set()
        result = await await_with_timeout(running_call)
        assert result["isError"] and "background task of the server failed" in get_text(result)
        assert get_text(await await_with_timeout(next_call)) == "pool"
        assert transaction_log.log == ["start pool", "begin tx", "rollback tx", "stop pool", "start pool", "use pool"]
