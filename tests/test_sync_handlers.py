"""The thread limit for sync handlers, and exceptions that are not an `Exception`."""

import asyncio
import threading

import anyio
import pytest

from gatepost import Context, Identity, Server, prompt, provider, tool
from tests.support import StubVerifier, TransactionLog, await_with_timeout, build_call_message, build_message, get_text


async def test_anyio_threads_are_available_while_handler_threads_are_busy():
    barrier = threading.Barrier(41, timeout=10)
    value = provider(lambda: anyio.to_thread.run_sync(str, "value"))

    @tool
    def work(ctx: Context) -> str:
        barrier.wait()
        return anyio.from_thread.run(value.use, ctx)

    server = Server("s", tools=[work], providers=[value])
    calls = asyncio.gather(*(server.handle(build_call_message("work")) for _ in range(40)))
    await anyio.wait_all_tasks_blocked()
    await await_with_timeout(anyio.to_thread.run_sync(barrier.wait))
    assert [get_text(reply["result"]) for reply in await await_with_timeout(calls)] == ["value"] * 40


@pytest.mark.parametrize(("subject", "expected_thread_count"), [("eve", 4), (None, 5)])
async def test_authenticated_caller_cannot_exhaust_max_threads(subject, expected_thread_count):
    started, release = asyncio.Queue(), threading.Event()

    @tool
    def block() -> None:
        anyio.from_thread.run_sync(started.put_nowait, None)
        release.wait(10)

    tools = [block, tool(lambda: "pong", name="ping")]
    server = Server("s", tools=tools, max_threads=5, auth=StubVerifier() if subject else None)
    identity = subject and Identity(subject, StubVerifier.issuer)
    calls = asyncio.gather(*(server.handle(build_call_message("block"), identity=identity) for _ in range(20)))
    for _ in range(expected_thread_count):
        await await_with_timeout(started.get())
    if subject:
        reply = await await_with_timeout(
            server.handle(build_call_message("ping"), identity=Identity("ada", StubVerifier.issuer))
        )
        assert get_text(reply["result"]) == "pong"
    await anyio.wait_all_tasks_blocked()
    assert started.empty()
    release.set()
    assert not any(reply["result"]["isError"] for reply in await await_with_timeout(calls))


class CustomBaseException(BaseException):
    pass


SOURCES = ["sync tool", "async tool", "sync resolver", "async resolver", "setup", "teardown", "completer"]


@pytest.mark.parametrize("error_type", [SystemExit, KeyboardInterrupt, GeneratorExit, CustomBaseException])
@pytest.mark.parametrize("source", SOURCES)
async def test_base_exception_fails_only_its_call(source, error_type):
    transaction_log, errors, error = TransactionLog(), [], error_type("secret")
    transaction = transaction_log.create_provider()

    def raise_in(current_source):
        if current_source == source:
            raise error

    @provider
    async def async_value():
        raise_in("async resolver")

    @provider
    async def generated_value():
        raise_in("setup")
        yield
        raise_in("teardown")

    providers = [transaction, provider(lambda: raise_in("sync resolver")), async_value, generated_value]

    async def use_providers(ctx):
        await transaction.use(ctx)
        await asyncio.gather(*(value.use(ctx) for value in providers))

    @tool
    def sync_work(ctx: Context) -> None:
        anyio.from_thread.run(use_providers, ctx)
        raise_in("sync tool")

    @tool
    async def async_work(ctx: Context) -> None:
        await use_providers(ctx)
        raise_in("async tool")

    def complete_name(prefix, arguments, ctx):
        anyio.from_thread.run(use_providers, ctx)
        raise_in("completer")

    @prompt(complete={"name": complete_name})
    def greet(name: str) -> str:
        return name

    server = Server(
        "s",
        tools=[sync_work, async_work],
        prompts=[greet],
        providers=providers,
        on_error=lambda error, details: errors.append(error),
    )
    if source == "completer":
        params = {"ref": {"type": "ref/prompt", "name": "greet"}, "argument": {"name": "name", "value": ""}}
        reply = await server.handle(build_message("completion/complete", params))
        assert reply["error"]["message"] == "Internal error"
    else:
        reply = await server.handle(build_call_message("sync_work" if source == "sync tool" else "async_work"))
        assert get_text(reply["result"]) == "Tool execution failed"
    assert [reported.__cause__ for reported in errors] == [error]
    assert transaction_log.log == ["begin tx", "rollback tx"]


@pytest.mark.parametrize("error_type", [asyncio.CancelledError, StopIteration])
async def test_control_flow_exception_in_sync_tool_gives_error_result(error_type):
    @tool
    def work() -> None:
        raise error_type

    errors = []
    server = Server("s", tools=[work], on_error=lambda error, details: errors.append(error))
    assert (await await_with_timeout(server.handle(build_call_message("work"))))["result"]["isError"]
    assert isinstance(errors[0].__cause__, error_type)
