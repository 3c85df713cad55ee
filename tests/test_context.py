"""`ctx`, its attributes, and `tool_context`."""

import asyncio
import copy
import dataclasses
import json

import pytest
from pydantic import TypeAdapter

from gatepost import CancelSignal, Context, Identity, RequestCancelled, RequestInfo, Server, provider, tool, use_auth
from gatepost.auth import AuthError
from gatepost.testing import tool_context
from tests.support import MODERN, TransactionLog, await_with_timeout, serve_with_client


def test_tool_context_defaults_are_independent():
    ctx = tool_context()
    assert ctx.request == RequestInfo(id=0, protocol_version=MODERN, client=None, meta={})
    assert ctx.identity is None and not ctx.signal.cancelled and ctx.signal is not tool_context().signal
    assert tool_context(request=RequestInfo(id=7)).request == dataclasses.replace(ctx.request, id=7)


async def test_tool_contexts_have_separate_caches():
    value = provider(lambda ctx: object())
    first, second = tool_context(providers=[value]), tool_context(providers=[value])
    assert await value.use(first) is await value.use(first) is not await value.use(second)


async def test_generator_provider_requires_async_with():
    transaction_log = TransactionLog()
    transaction = transaction_log.create_provider()
    with pytest.raises(RuntimeError, match="async with tool_context"):
        await transaction.use(tool_context(providers=[transaction]))
    assert transaction_log.log == []
    with pytest.raises(KeyError):
        async with tool_context(providers=[transaction]) as ctx:
            await transaction.use(ctx)
            raise KeyError
    assert transaction_log.log == ["begin tx", "rollback tx"]


def test_use_auth_is_sync_and_raises_without_an_identity():
    ada_identity = Identity(subject="ada")
    assert use_auth(tool_context(identity=ada_identity)) is ada_identity
    with pytest.raises(AuthError, match="no identity"):
        use_auth(tool_context())


def test_request_and_identity_are_deeply_frozen_copies():
    source = {"outer": {"items": [{"inner": 1}]}}
    request = RequestInfo(meta=source, client={"info": source, "capabilities": source})
    identity = Identity(subject="ada", scopes=["read"], claims=source)
    source["outer"]["items"].clear()
    for frozen in (request.meta, request.client.info, request.client.capabilities, identity.claims):
        assert frozen["outer"]["items"] == ({"inner": 1},)
        for mutate in (frozen.clear, frozen["outer"].popitem, frozen["outer"]["items"][0].update):
            with pytest.raises(TypeError, match="frozen"):
                mutate()
    for target, name in [
        (request, "id"),
        (request.client, "info"),
        (identity, "subject"),
        (tool_context(), "identity"),
    ]:
        with pytest.raises(AttributeError):
            setattr(target, name, None)
    assert identity.scopes == frozenset({"read"})


def test_identity_is_serializable_copyable_and_hashable():
    identity = Identity(subject="ada", scopes="read", claims={"groups": ["a"], "email": "ada@example.com"})
    serialized = json.loads(TypeAdapter(Identity).dump_json(identity))
    assert (serialized["scopes"], serialized["claims"]["groups"]) == (["read"], ["a"])
    assert {copy.deepcopy(identity), identity} == {identity}
    assert "example.com" not in repr(identity)


async def test_signal_keeps_first_reason_and_wakes_all_waiters():
    signal = CancelSignal()
    signal.raise_if_cancelled()
    waiters = asyncio.gather(signal.wait(), signal.wait())
    await asyncio.sleep(0)
    await asyncio.to_thread(signal.cancel, "first")
    signal.cancel("second")
    await await_with_timeout(asyncio.gather(waiters, signal.wait()))
    assert await asyncio.to_thread(lambda: (signal.cancelled, signal.reason)) == (True, "first")
    with pytest.raises(RequestCancelled, match="first"):
        signal.raise_if_cancelled()


async def test_request_info_matches_request(revision):
    requests = []

    @tool
    async def record_request(ctx: Context) -> None:
        requests.append(ctx.request)

    async with serve_with_client(Server("s", tools=[record_request]), revision) as client:
        await client.get_reply(
            "tools/call", {"name": "record_request", "_meta": {"trace": ["a"]}}, id="x", capabilities={"roots": {}}
        )
    [request] = requests
    assert (request.id, request.protocol_version, request.meta["trace"]) == ("x", revision, ("a",))
    if revision == MODERN:
        assert (request.client.info["name"], request.client.capabilities) == ("tests", {"roots": {}})
    else:
        assert request.client is None


def test_context_is_usable_in_multiple_event_loops():
    async def get_value():
        return 1

    first, second = provider(get_value), provider(get_value)
    ctx = tool_context(providers=[first, second])
    assert [asyncio.run(value_provider.use(ctx)) for value_provider in (first, second, first)] == [1, 1, 1]
