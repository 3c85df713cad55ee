"""Decorators around definitions, methods, and other callables that bind arguments."""

import asyncio
import inspect
import threading
from functools import cache, partial, partialmethod, update_wrapper, wraps

import pytest

from gatepost import Context, Identity, Server, ToolError, prompt, resource, tool
from gatepost.auth import AuthError
from tests.handler_support import call_definition, call_tool, list_tool
from tests.support import URL, StubVerifier, build_call_message, build_message, get_text


def check_name(arguments):
    if arguments["name"] != "admin":
        raise ToolError("Forbidden")


def guard_sync(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        check_name(kwargs)
        return function(*args, **kwargs)

    return wrapper


def guard_async(function):
    @wraps(function)
    async def wrapper(*args, **kwargs):
        check_name(kwargs)
        result = function(*args, **kwargs)
        return await result if inspect.isawaitable(result) else result

    return wrapper


def guard_without_copying_attributes(function):
    return update_wrapper(lambda **kwargs: check_name(kwargs) or function(**kwargs), function, updated=())


class ForwardingGuard:
    def __init__(self, function):
        self._function, self.__doc__ = function, function.__doc__

    def __getattr__(self, name):
        return getattr(self._function, name)

    def __call__(self, **kwargs):
        check_name(kwargs)
        return self._function(**kwargs)


class UpdatedGuard:
    def __init__(self, function):
        update_wrapper(self, function)

    async def __call__(self, **kwargs):
        return await guard_async(self.__wrapped__)(**kwargs)


def greet_sync(name: str, ctx: Context) -> str:
    """Greet."""
    return f"Hello, {name}"


async def greet_async(name: str, ctx: Context) -> str:
    """Greet."""
    return f"Hello, {name}"


@pytest.mark.parametrize("is_above", [True, False])
@pytest.mark.parametrize("function", [greet_sync, greet_async])
@pytest.mark.parametrize(
    "guard", [guard_sync, guard_async, guard_without_copying_attributes, ForwardingGuard, UpdatedGuard]
)
async def test_decorator_runs_when_served(guard, function, is_above):
    decorated = guard(tool(function, name="work")) if is_above else tool(guard(function), name="work")
    tool_entry = await list_tool(decorated)
    assert (tool_entry["description"], tool_entry["inputSchema"]["properties"]) == (
        "Greet.",
        {"name": {"type": "string"}},
    )
    server = Server("s")
    await server.add(decorated)
    assert get_text(await call_tool(server, name="admin")) == "Hello, admin"
    assert get_text(await call_tool(server, name="guest")) == "Forbidden"
    await server.remove(decorated)
    assert (await server.handle(build_message("tools/list")))["result"]["tools"] == []


async def test_decorator_runs_above_resource_and_prompt():
    server = Server(
        "s",
        resources=[guard_async(resource("users://{name}")(greet_sync))],
        prompts=[guard_sync(prompt(greet_async))],
    )
    read_reply = await server.handle(build_message("resources/read", {"uri": "users://guest"}))
    prompt_reply = await server.handle(
        build_message("prompts/get", {"name": "greet_async", "arguments": {"name": "guest"}})
    )
    assert read_reply["error"]["message"] == prompt_reply["error"]["message"] == "Forbidden"


def test_decorator_without_wraps_is_rejected_with_fix():
    def decorate(function):
        return lambda *args, **kwargs: function(*args, **kwargs)

    for decorated in (decorate(tool(greet_sync)), tool(decorate(greet_sync), name="work")):
        with pytest.raises(TypeError, match=r"apply functools\.wraps"):
            Server("s", tools=[decorated])


async def test_sync_wrapper_of_async_tool_runs_in_thread():
    definition = tool(greet_async)
    assert inspect.iscoroutinefunction(definition) and not inspect.iscoroutinefunction(tool(greet_sync))

    @wraps(definition)
    def wrapper(**kwargs):
        return f"{asyncio.run(definition(**kwargs))} {threading.current_thread() is threading.main_thread()}"

    assert get_text(await call_definition(wrapper, name="Ada")) == "Hello, Ada False"


@pytest.mark.parametrize(
    "wrap", [guard_sync, tool, lambda inner: tool(guard_async(inner)), lambda inner: tool(partial(inner))]
)
async def test_wrapping_a_definition_keeps_its_access_rules(wrap):
    inner = tool(greet_sync, scopes=["admin"], allow=lambda identity: identity.subject == "ada")
    server = Server("s", tools=[wrap(inner)], url=URL, auth=StubVerifier())
    request = build_call_message("greet_sync", {"name": "admin"})
    assert (
        get_text((await server.handle(request, identity=Identity("ada", scopes="admin")))["result"]) == "Hello, admin"
    )
    assert "error" in await server.handle(request, identity=Identity("bob", scopes="admin"))
    with pytest.raises(AuthError):
        await server.handle(request, identity=Identity("ada"))


def test_wrapping_a_definition_cannot_replace_its_access_rules():
    with pytest.raises(TypeError, match="would replace its scopes="):
        tool(tool(greet_sync, scopes=["admin"]), scopes=["read"])


class Notes:
    label = "class"

    def __init__(self, label="instance"):
        self.label = label

    @tool
    async def instance_method(self, name: str) -> str:
        return f"{self.label} {name}"

    @guard_sync
    @tool
    def guarded_above(self, name: str) -> str:
        return f"{self.label} {name}"

    @tool
    @guard_async
    def guarded_below(self, name: str) -> str:
        return f"{self.label} {name}"

    @tool
    @cache  # noqa: B019
    def cached(self, name: str) -> str:
        return f"{self.label} {name}"

    @tool
    def unusual_receiver(this, name: str) -> str:
        return f"{this.label} {name}"

    @tool
    @classmethod
    async def class_below(cls, name: str) -> str:
        return f"{cls.label} {name}"

    @classmethod
    @tool
    def class_above(cls, name: str) -> str:
        return f"{cls.label} {name}"

    @tool
    @staticmethod
    def static_below(name: str) -> str:
        return f"static {name}"

    @staticmethod
    @tool
    async def static_above(name: str) -> str:
        return f"static {name}"

    def join(self, prefix: str, name: str, suffix: str = "") -> str:
        return f"{prefix} {name}{suffix}"

    partial_method = tool(partialmethod(join, "partial", suffix=""), name="partial_method")
    undecorated_partial_method = partialmethod(join, "partial", suffix="")

    @resource
    def recent(self) -> str:
        return self.label

    async def __call__(self, name: str) -> str:
        return f"{self.label} {name}"


@pytest.mark.parametrize(
    ("attribute", "expected_prefix"),
    [
        *(
            (name, "instance")
            for name in ("instance_method", "guarded_above", "guarded_below", "cached", "unusual_receiver")
        ),
        ("class_below", "class"),
        ("class_above", "class"),
        ("static_below", "static"),
        ("static_above", "static"),
        ("partial_method", "partial"),
    ],
)
async def test_method_is_bound(attribute, expected_prefix):
    notes, expected = Notes(), f"{expected_prefix} admin"
    direct_result = getattr(notes, attribute)(name="admin")
    assert (await direct_result if inspect.isawaitable(direct_result) else direct_result) == expected
    assert list((await list_tool(getattr(notes, attribute)))["inputSchema"]["properties"]) == ["name"]
    server = Server("s", tools=[getattr(notes, attribute)])
    assert get_text(await call_tool(server, attribute, name="admin")) == expected
    await server.remove(getattr(Notes if expected_prefix in ("class", "static") else notes, attribute))
    assert (await server.handle(build_message("tools/list")))["result"]["tools"] == []


async def test_instances_have_separate_bindings():
    first, second = Notes("first"), Notes("second")
    renamed = tool(second.instance_method, name="other")
    server = Server("s", tools=[first.instance_method, renamed], resources=[first.recent])
    assert get_text(await call_tool(server, "instance_method", name="a")) == "first a"
    assert get_text(await call_tool(server, "other", name="a")) == "second a"
    read_reply = await server.handle(build_message("resources/read", {"uri": "resource://recent"}))
    assert read_reply["result"]["contents"][0]["text"] == "first"
    assert await Notes.instance_method(second, "a") == "second a"
    with pytest.raises(ValueError, match="not registered"):
        await server.remove(second.instance_method)


@pytest.mark.parametrize(
    "definition",
    [
        Notes.instance_method,
        Notes.guarded_above,
        Notes.guarded_below,
        Notes.partial_method,
        vars(Notes)["class_below"],
        tool(Notes.join),
    ],
)
def test_unbound_method_is_rejected(definition):
    with pytest.raises(TypeError, match="unbound method; pass it from an instance"):
        Server("s", tools=[definition])


def join(prefix: str, name: str) -> str:
    return f"{prefix} {name}"


def inject_prefix(function):
    @wraps(function)
    def wrapper(**kwargs):
        return function(prefix="injected", **kwargs)

    wrapper.__signature__ = inspect.Signature([inspect.Parameter("name", inspect.Parameter.KEYWORD_ONLY)])
    return wrapper


@pytest.mark.parametrize(
    ("decorated", "expected"),
    [
        (tool(partial(join, "fixed"), name="work"), "fixed admin"),
        (tool(guard_sync(partial(join, prefix="fixed")), name="work"), "fixed admin"),
        (partial(tool(join, name="work"), prefix="fixed"), "fixed admin"),
        (tool(partial(Notes().join, prefix="fixed", suffix="!"), name="work"), "fixed admin!"),
        (tool(Notes().undecorated_partial_method, name="work"), "partial admin"),
        (tool(Notes(), name="work"), "instance admin"),
        (tool(inject_prefix(join), name="work"), "injected admin"),
        (inject_prefix(tool(join, name="work")), "injected admin"),
    ],
)
async def test_bound_arguments_are_hidden_from_the_client(decorated, expected):
    assert (await list_tool(decorated))["inputSchema"]["properties"] == {"name": {"type": "string"}}
    server = Server("s", tools=[decorated])
    assert get_text(await call_tool(server, name="admin")) == expected
    assert "prefix: Unknown argument" in get_text(await call_tool(server, name="admin", prefix="client"))


@tool
def search(query="all", limit: int = 5) -> str:
    return f"{query} {limit}"


class Plugin:
    search_tool = search

    @tool
    def add(first: int, second: int) -> str:
        return str(first + second)


async def test_function_that_is_not_a_method_is_not_bound():
    assert get_text(await call_definition(Plugin().search_tool, limit=2)) == "all 2"
    for owner in (Plugin, Plugin()):
        assert get_text(await call_definition(owner.add, first=1, second=2)) == "3"


def convert_to_text(function):
    @wraps(function)
    def wrapper(count):
        return str(function(len(count)))

    wrapper.__annotations__ = {"count": list[int], "return": str}
    return wrapper


@pytest.mark.parametrize("is_above", [False, True])
async def test_annotations_that_a_decorator_changes_are_used(is_above):
    def get_totals(count: int) -> dict[str, int]:
        return {"count": count}

    decorated = convert_to_text(tool(get_totals)) if is_above else tool(convert_to_text(get_totals))
    assert get_text(await call_tool(Server("s", tools=[decorated]), "get_totals", count=[7, 8])) == "{'count': 2}"
