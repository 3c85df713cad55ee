"""Defining, registering and resolving providers."""

import asyncio
import dataclasses
import importlib
import sys
from functools import partial

import pytest

from gatepost import (
    CancelSignal,
    Context,
    Identity,
    MissingProviderError,
    ProviderCycleError,
    RequestCancelled,
    RequestInfo,
    Server,
    provider,
    tool,
)
from gatepost.testing import tool_context
from tests.support import TransactionLog, await_with_timeout, get_text, serve_with_client, wait_forever


def sync_resolver(ctx):
    return "value"


async def async_resolver(ctx):
    return "value"


def sync_generator(ctx):
    yield "value"


async def async_generator(ctx):
    yield "value"


class CallableResolver:
    async def __call__(self, ctx):
        return "value"


RESOLVERS = [
    sync_resolver,
    async_resolver,
    sync_generator,
    async_generator,
    CallableResolver(),
    partial(async_generator),
    lambda ctx: async_resolver(ctx),
    lambda: "value",
]


@pytest.mark.parametrize("resolver", RESOLVERS)
async def test_all_resolver_types_work_as_definition_and_override(resolver):
    defined, other = provider(resolver), provider(lambda ctx: "original")
    use_detached = defined.use
    async with tool_context(providers=[defined, other.provide(resolver)]) as ctx:
        assert [await use_detached(ctx), await other.use(ctx)] == ["value", "value"]


def test_provider_is_immutable_and_named_after_its_function():
    assert provider(sync_resolver).name == "sync_resolver"
    assert provider(name="db")(sync_resolver).name == provider(sync_resolver, name="db").name == "db"
    with pytest.raises(dataclasses.FrozenInstanceError):
        provider(sync_resolver).name = "other"


@pytest.mark.parametrize("name", ["", "  "])
def test_blank_name_is_rejected(name):
    with pytest.raises(ValueError, match="blank"):
        provider(sync_resolver, name=name)


def test_invalid_resolver_is_rejected_at_definition():
    with pytest.raises(TypeError, match="must take ctx or no arguments"):
        provider(lambda ctx, other: 1)
    with pytest.raises(TypeError, match="lambda ctx: value"):
        provider(sync_resolver).provide("a value")


async def test_providers_can_share_a_name():
    first, second = provider(lambda ctx: 1, name="same"), provider(lambda ctx: 2, name="same")
    ctx = tool_context(providers=[first, second])
    assert [await first.use(ctx), await second.use(ctx)] == [1, 2]


async def test_awaitable_returned_by_async_resolver_is_not_awaited():
    future = asyncio.get_running_loop().create_future()

    @provider
    async def value():
        return future

    assert await await_with_timeout(value.use(tool_context(providers=[value]))) is future


async def test_resolver_receives_request_signal_and_identity():
    attributes_provider = provider(lambda ctx: (ctx.request, ctx.signal, ctx.identity))
    context_attributes = {"request": RequestInfo(id=7), "signal": CancelSignal(), "identity": Identity(subject="ada")}
    assert await attributes_provider.use(tool_context(providers=[attributes_provider], **context_attributes)) == tuple(
        context_attributes.values()
    )


async def test_registration_is_explicit_and_copied():
    early, late = provider(sync_resolver, name="early"), provider(sync_resolver, name="late")
    registered = [early]
    ctx = tool_context(providers=registered)
    registered[:] = [late]
    assert await early.use(ctx) == "value"
    for _ in range(2):
        with pytest.raises(MissingProviderError, match="'late' is not registered"):
            await late.use(ctx)


@pytest.mark.parametrize("construct", [tool_context, partial(Server, "s")])
def test_duplicate_registration_is_rejected(construct):
    value = provider(sync_resolver)
    for duplicate in (value, value.provide(async_resolver), value.provide(async_resolver).provide(sync_resolver)):
        with pytest.raises(ValueError, match="'sync_resolver' is registered twice"):
            construct(providers=[value, duplicate])
    with pytest.raises(TypeError, match="not a provider"):
        construct(providers=[sync_resolver])


async def test_override_does_not_mutate_original_and_can_use_other_providers():
    base, value = provider(lambda ctx: 20), provider(lambda ctx: 1, name="value")

    async def double_base(ctx):
        return 2 * await base.use(ctx)

    override = value.provide(double_base)
    assert override is not value and override.name == "value"
    assert await value.use(tool_context(providers=[override, base])) == 40
    assert await override.use(tool_context(providers=[value])) == 1


@pytest.mark.parametrize("create_value", [list, lambda: None])
async def test_concurrent_and_late_readers_share_one_resolution(create_value):
    created_values = []

    @provider
    async def shared(ctx):
        await asyncio.sleep(0)
        created_values.append(create_value())
        return created_values[-1]

    ctx = tool_context(providers=[shared])
    values = [*await asyncio.gather(*(shared.use(ctx) for _ in range(10))), await shared.use(ctx)]
    assert len(created_values) == 1 and all(value is created_values[0] for value in values)


@pytest.mark.parametrize("is_async", [False, True])
async def test_failure_is_cached_and_not_retried(is_async):
    raised = []

    def fail(ctx):
        raised.append(OSError("down"))
        raise raised[-1]

    async def fail_async(ctx):
        fail(ctx)

    failing_provider = provider(fail_async if is_async else fail)
    ctx = tool_context(providers=[failing_provider])
    for _ in range(2):
        errors = await asyncio.gather(failing_provider.use(ctx), failing_provider.use(ctx), return_exceptions=True)
        assert len(raised) == 1 and errors[0] is errors[1] is raised[0]


async def test_reader_timeout_does_not_affect_other_readers():
    release = asyncio.Event()

    @provider
    async def slow(ctx):
        await release.wait()
        return "value"

    ctx = tool_context(providers=[slow])
    waiting_reader = asyncio.create_task(slow.use(ctx))
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0):
            await slow.use(ctx)
    release.set()
    assert [await waiting_reader, await slow.use(ctx)] == ["value", "value"]


async def test_resolver_awaiting_cancelled_future_fails_without_cancelling_reader():
    @provider
    async def failing_provider(ctx):
        future = asyncio.get_running_loop().create_future()
        future.cancel()
        await future

    with pytest.raises(RuntimeError, match="'failing_provider' was cancelled"):
        await failing_provider.use(tool_context(providers=[failing_provider]))


def create_graph(edges, barrier=None):
    """Providers that read their dependencies concurrently, after all have reached `barrier`."""
    nodes = {}

    def create_node(name):
        async def resolver(ctx):
            if barrier:
                await barrier.wait()
            return [name, *await asyncio.gather(*(nodes[other].use(ctx) for other in edges[name]))]

        return provider(resolver, name=name)

    nodes.update({name: create_node(name) for name in edges})
    return nodes, tool_context(providers=nodes.values())


@pytest.mark.parametrize(
    ("edges", "chain"),
    [
        ({"services": ["database"], "database": ["services"]}, "services -> database -> services"),
        ({"a": ["a"]}, "a -> a"),
        ({"entry": ["a"], "a": ["b"], "b": ["c"], "c": ["a"]}, "a -> b -> c -> a"),
    ],
)
async def test_cycle_error_contains_dependency_chain(edges, chain):
    nodes, ctx = create_graph(edges)
    with pytest.raises(ProviderCycleError) as raised:
        await await_with_timeout(next(iter(nodes.values())).use(ctx))
    assert str(raised.value) == f"Context dependency cycle: {chain}"


@pytest.mark.parametrize(("prefix_length", "length"), [(1, 1), (1, 3), (0, 3), (14, 5), (0, 50), (40, 2)])
async def test_cycle_is_detected_among_non_suspending_resolvers(prefix_length, length):
    next_indexes = [*range(1, prefix_length + length), prefix_length]
    nodes = [
        provider(lambda ctx, next_index=next_index: nodes[next_index].use(ctx), name=str(index))
        for index, next_index in enumerate(next_indexes)
    ]
    with pytest.raises(ProviderCycleError) as raised:
        await await_with_timeout(nodes[0].use(tool_context(providers=nodes)))
    chain = " -> ".join(map(str, [*range(prefix_length, prefix_length + length), prefix_length]))
    assert str(raised.value) == f"Context dependency cycle: {chain}"


async def test_cycle_is_detected_among_concurrently_started_resolvers():
    nodes, ctx = create_graph({"a": ["b"], "b": ["c"], "c": ["a"]}, asyncio.Barrier(3))
    errors = await await_with_timeout(
        asyncio.gather(*(node.use(ctx) for node in nodes.values()), return_exceptions=True)
    )
    assert [type(error) for error in errors] == [ProviderCycleError] * 3


async def test_cycle_is_detected_through_captured_context():
    first = provider(lambda: second.use(ctx), name="first")
    second = provider(lambda: first.use(ctx), name="second")
    ctx = tool_context(providers=[first, second])
    with pytest.raises(ProviderCycleError, match="first -> second -> first"):
        await await_with_timeout(first.use(ctx))


async def test_diamond_dependency_is_not_a_cycle():
    nodes, ctx = create_graph({"top": ["left", "right"], "left": ["base"], "right": ["base"], "base": []})
    assert await nodes["top"].use(ctx) == ["top", ["left", ["base"]], ["right", ["base"]]]


async def test_timed_out_wait_is_not_a_cycle():
    timed_out = asyncio.Event()

    @provider
    async def first(ctx):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(second.use(ctx), 0.001)
        timed_out.set()
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        return "first"

    @provider
    async def second(ctx):
        await timed_out.wait()
        return await first.use(ctx)

    ctx = tool_context(providers=[first, second])
    assert await await_with_timeout(asyncio.gather(first.use(ctx), second.use(ctx))) == ["first", "first"]


async def test_resolved_value_can_use_its_dependent():
    lazy = provider(lambda ctx: lambda: dependent.use(ctx))
    dependent = provider(lambda ctx: lazy.use(ctx))
    ctx = tool_context(providers=[lazy, dependent])
    read_later = await dependent.use(ctx)
    assert await read_later() is read_later


def test_context_keeps_values_across_event_loops():
    first = provider(lambda: asyncio.sleep(0, object()))
    second = provider(lambda ctx: first.use(ctx))
    ctx = tool_context(providers=[first, second])
    assert asyncio.run(first.use(ctx)) is asyncio.run(second.use(ctx))


async def test_chain_deeper_than_recursion_limit_resolves():
    chain = [provider(lambda ctx: "end")]
    for _ in range(sys.getrecursionlimit() * 2):
        chain.append(provider(chain[-1].use))
    assert await chain[-1].use(tool_context(providers=chain)) == "end"


async def test_cancellation_is_checked_before_cached_and_uncached_access():
    started = []
    cached, unresolved = provider(sync_resolver), provider(started.append)
    ctx = tool_context(providers=[cached, unresolved])
    await cached.use(ctx)
    ctx.signal.cancel("disconnected")
    for value in (cached, unresolved):
        with pytest.raises(RequestCancelled, match="disconnected"):
            await value.use(ctx)
    assert not started and issubclass(RequestCancelled, Exception)


async def test_cancellation_is_checked_before_a_resolver_starts():
    started = []

    @provider
    async def value(ctx):
        started.append(True)

    ctx = tool_context(providers=[value])
    asyncio.get_running_loop().call_soon(ctx.signal.cancel)
    with pytest.raises(RequestCancelled):
        await value.use(ctx)
    assert not started


async def test_value_resolved_after_cancellation_is_discarded():
    def cancel_and_return(ctx):
        ctx.signal.cancel()
        return "late"

    async def suppress_cancellation(ctx):
        ctx.signal.cancel()
        with pytest.raises(asyncio.CancelledError):
            await wait_forever()
        return "late"

    for value in map(provider, (cancel_and_return, suppress_cancellation)):
        async with tool_context(providers=[value]) as ctx:
            with pytest.raises(RequestCancelled):
                await await_with_timeout(value.use(ctx))


async def test_resolver_runs_only_when_valid_call_uses_it(revision):
    started = []
    value = provider(lambda ctx: started.append(ctx.request.id) or len(started))

    @tool
    async def read(use_provider: bool, ctx: Context) -> int:
        return await value.use(ctx) + await value.use(ctx) if use_provider else 0

    async with serve_with_client(Server("s", tools=[read], providers=[value]), revision) as client:
        for method in ("server/discover", "tools/list", "resources/list", "prompts/list"):
            await client.post(method)
        await client.post("tools/call", {"name": "unknown"})
        await client.call("read", use_provider="invalid")
        await client.call("read", use_provider=False)
        await client.post(
            "tools/call", {"name": "read", "arguments": {"use_provider": True}}, {"origin": "https://other.example"}
        )
        assert started == []
        # The provider cache is per request, even with the same request ID and connection.
        assert [(await client.call("read", use_provider=True))["structuredContent"]["result"] for _ in range(2)] == [
            2,
            4,
        ]
        assert started == [1, 1]


async def test_use_after_request_end_raises(revision):
    contexts = []
    value = provider(sync_resolver)

    @tool
    async def save_context(ctx: Context) -> str:
        contexts.append(ctx)
        return await value.use(ctx)

    async with serve_with_client(Server("s", tools=[save_context], providers=[value]), revision) as client:
        await client.call("save_context")
        with pytest.raises(RuntimeError, match="has ended"):
            await value.use(contexts[0])


@pytest.fixture(scope="module")
def second_copy():
    original_modules = {
        name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "gatepost"
    }
    try:
        return importlib.import_module("gatepost")
    finally:
        sys.modules.update(original_modules)


async def test_provider_from_second_package_copy_works(second_copy, revision):
    transaction_log = TransactionLog()
    transaction = transaction_log.create_provider()
    pool = second_copy.lifespan(async_generator)

    @second_copy.provider
    async def copy_provider(ctx):
        yield await transaction.use(ctx) + await pool.use(ctx)

    @second_copy.provider
    def failing_copy_provider(ctx):
        raise second_copy.ToolError("client message")

    @tool
    async def read(should_fail: bool, context: second_copy.Context) -> str:
        return await (failing_copy_provider if should_fail else copy_provider).use(context)

    assert second_copy.Provider is not type(transaction)
    providers = [transaction, copy_provider, pool, failing_copy_provider]
    async with tool_context(providers=providers) as ctx:
        assert await copy_provider.use(ctx) == "txvalue"
    async with serve_with_client(Server("s", tools=[read], providers=providers), revision) as client:
        assert get_text(await client.call("read", should_fail=False)) == "txvalue"
        assert get_text(await client.call("read", should_fail=True)) == "client message"
