"""Resolvers that return futures and other awaitables, and misuse of providers and `ctx`."""

import asyncio
import functools
import weakref
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock, Mock

import pytest
from mcp.server.mcpserver import Context as SdkContext

from gatepost import Context, ProviderCycleError, RequestCancelled, Server, lifespan, provider, use_auth
from gatepost.testing import tool_context
from tests.support import await_with_timeout, wait_forever

pytestmark = pytest.mark.usefixtures("assert_no_warnings")


@pytest.fixture(params=[False, True], ids=["asyncio", "uvloop"])
def anyio_backend(request):
    return "asyncio", {"use_uvloop": request.param}


async def run_ready_callbacks():
    """Yield until tasks that use no I/O or timers have blocked."""
    for _ in range(20):
        await asyncio.sleep(0)


class AwaitablePool:
    is_connected = False

    def __await__(self):
        yield from asyncio.sleep(0).__await__()
        self.is_connected = True
        return self


@pytest.mark.parametrize("decorator", [provider, lifespan])
async def test_futures_and_other_awaitables_are_awaited(decorator):
    first, second = decorator(lambda: 1), decorator(lambda: asyncio.get_running_loop().run_in_executor(None, int, "2"))
    gathered, pool = decorator(lambda ctx: asyncio.gather(first.use(ctx), second.use(ctx))), decorator(AwaitablePool)
    async with tool_context(providers=[first, second, gathered, pool]) as ctx:
        assert await gathered.use(ctx) == [1, 2]
        assert (await pool.use(ctx)).is_connected


async def test_task_is_awaited_by_provider_but_not_by_lifespan():
    result = provider(lambda: asyncio.create_task(asyncio.sleep(0, "result")))
    assert await result.use(tool_context(providers=[result])) == "result"
    background = lifespan(lambda: asyncio.create_task(wait_forever()))
    async with asyncio.timeout(10), Server("s", providers=[background]) as server:
        assert server.get(background).cancel()


async def test_cycle_through_gather_is_detected():
    value = provider(lambda ctx: asyncio.gather(value.use(ctx)))
    with pytest.raises(ProviderCycleError):
        await await_with_timeout(value.use(tool_context(providers=[value])))


@pytest.mark.parametrize("create_future", [asyncio.gather, asyncio.create_task])
@pytest.mark.parametrize("is_cancelled_in_resolver", [False, True])
async def test_exclusive_future_is_cancelled_before_request_ends(create_future, is_cancelled_in_resolver):
    started, log = asyncio.Event(), []

    async def run_query():
        started.set()
        try:
            await wait_forever()
        finally:
            await asyncio.sleep(0)
            log.append("cancelled")

    @provider
    def value(ctx):
        if is_cancelled_in_resolver:
            ctx.signal.cancel()
        return create_future(run_query())

    async with tool_context(providers=[value]) as ctx:
        reader = asyncio.create_task(value.use(ctx))
        await await_with_timeout(started.wait())
        ctx.signal.cancel()
        with pytest.raises(RequestCancelled):
            await await_with_timeout(reader)
    assert log == ["cancelled"]


@pytest.mark.parametrize("cache_type", [dict, weakref.WeakValueDictionary])
@pytest.mark.parametrize("kind", ["task", "gather", "future"])
@pytest.mark.parametrize("is_created_by_resolver", [False, True])
async def test_shared_future_survives_cancelled_request(kind, cache_type, is_created_by_resolver):
    release, cache = asyncio.get_running_loop().create_future(), cache_type()

    async def load_value():
        return await release

    def get_shared_future():
        if "key" not in cache:
            create_future = {"task": asyncio.create_task, "gather": asyncio.gather}.get(kind)
            cache["key"] = future = create_future(load_value()) if create_future else release
            return future
        return cache["key"]

    if not is_created_by_resolver:
        get_shared_future()
        await run_ready_callbacks()
    value = provider(get_shared_future)
    async with tool_context(providers=[value]) as ctx:
        reader = asyncio.create_task(value.use(ctx))
        await run_ready_callbacks()
        assert "key" in cache and not reader.done()
        ctx.signal.cancel()
        with pytest.raises(RequestCancelled):
            await await_with_timeout(reader)
    asyncio.get_running_loop().call_soon(release.set_result, "loaded")
    assert await await_with_timeout(value.use(tool_context(providers=[value]))) == (
        ["loaded"] if kind == "gather" else "loaded"
    )


@pytest.mark.parametrize("decorator", [provider, lifespan])
@pytest.mark.parametrize("name", [5, b"db", ["db"], False])
def test_name_must_be_a_string(decorator, name):
    for arguments in ([], [list]):
        with pytest.raises(TypeError, match=r'name must be a str, got \w+; write name="..."'):
            decorator(*arguments, name=name)


def test_positional_name_error_suggests_keyword():
    with pytest.raises(TypeError, match=r"@provider\(name="):
        provider("db")


@pytest.mark.parametrize(
    "ctx",
    [None, {}, Context, SimpleNamespace(identity=None), Mock(), MagicMock(spec=Context), AsyncMock(), SdkContext()],
    ids=lambda ctx: type(ctx).__name__,
)
@pytest.mark.parametrize("function", [provider(list).use, use_auth], ids=["use", "use_auth"])
def test_non_context_argument_raises_type_error(function, ctx):
    with pytest.raises(TypeError, match=r"ctx must be a Context.*tool_context.*current_context"):
        function(ctx)


def test_context_cannot_be_constructed():
    for arguments, keywords in [([], {}), ([Mock()], {}), ([1, 2, 3], {}), ([], {"identity": None})]:
        with pytest.raises(TypeError, match="tool_context"):
            Context(*arguments, **keywords)


def add_suffix(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return function(*arguments) + " decorated"

    return wrapper


@pytest.mark.parametrize(("decorator", "label"), [(provider, "@provider"), (lifespan, "@lifespan")])
def test_decorator_above_provider_fails_at_construction(decorator, label):
    decorated = add_suffix(decorator(lambda: "value", name="db"))
    for construct in (functools.partial(Server, "s"), tool_context):
        with pytest.raises(TypeError, match=f"'db' has a decorator above {label}.*below {label}"):
            construct(providers=[decorated])


async def test_decorator_below_provider_runs():
    value = provider(add_suffix(lambda ctx: "value"))
    assert await value.use(tool_context(providers=[value])) == "value decorated"
