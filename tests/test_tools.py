"""Schemas, arguments, results and errors of tools."""

import asyncio
import dataclasses
import datetime
import enum
import json
from functools import partial, wraps
from inspect import Parameter, Signature
from typing import Annotated, Any, Literal

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mcp import MCPError, types
from mcp.server.mcpserver import Image
from mcp.shared.exceptions import ConnectionClosedError
from mcp_types.methods import serialize_server_result
from pydantic import BaseModel, ConfigDict, Field

from gatepost import Context, Identity, Server, ToolError, provider, tool
from gatepost.testing import connect, tool_context
from tests.support import MODERN, REVISIONS, build_call_message, build_message, get_text, serve_with_client


class Color(enum.Enum):
    RED = "red"


class Point(BaseModel):
    x: int
    y: int = 0


class Tree(BaseModel):
    at: Point
    children: list[Tree] = []


class PointWithPassword(Point):
    password: str = "hunter2"


class Aliased(BaseModel):
    user_id: int = Field(alias="userId")


@dataclasses.dataclass
class Size:
    width: int


async def list_tool(definition):
    reply = await Server("s", tools=[definition]).handle(build_message("tools/list"))
    return reply["result"]["tools"][0]


async def call_tool(definition, **arguments):
    server = Server("s", tools=[definition], on_error=lambda *_: None)
    return (await server.handle(build_call_message(definition.name, arguments)))["result"]


def create_echo_tool(annotation, default=...):
    async def echo(value=default) -> str:
        return repr(value)

    echo.__annotations__["value"] = annotation
    return tool(echo)


async def test_direct_call_skips_validation_and_keeps_function_metadata():
    @tool(name="sum", scopes=["math"])
    async def add(a: int, b: int, ctx: Context) -> int:
        """Add."""
        return a + b

    assert await add("a", "b", tool_context()) == "ab"
    assert (add.__name__, add.__doc__) == ("add", "Add.")


async def test_schemas_and_descriptions_come_from_annotations_and_the_docstring():
    @tool
    def move(to: Annotated[Point, Field(description="Destination")], ctx: Context, color: Color = Color.RED) -> Point:
        """Move a point.

        Second paragraph.
        """

    entry = await list_tool(move)
    assert entry["description"] == "Move a point.\n\nSecond paragraph."
    assert list(entry["inputSchema"]["properties"]) == ["to", "color"] and entry["inputSchema"]["required"] == ["to"]
    to = entry["inputSchema"]["properties"]["to"]
    assert (to["description"], to["properties"]["x"]) == ("Destination", {"type": "integer"})
    assert entry["outputSchema"]["properties"].keys() == {"x", "y"}
    assert "$ref" not in json.dumps(entry) and "$defs" not in json.dumps(entry)


async def test_ref_is_kept_only_for_recursive_model():
    @tool
    def echo_tree(tree: Tree) -> Tree:
        return tree

    entry, tree = await list_tool(echo_tree), {"at": {"x": 1}, "children": [{"at": {"x": 2}}]}
    assert entry["inputSchema"]["$defs"].keys() == entry["outputSchema"]["$defs"].keys() == {"Tree"}
    jsonschema.validate({"tree": tree}, entry["inputSchema"])
    jsonschema.validate((await call_tool(echo_tree, tree=json.dumps(tree)))["structuredContent"], entry["outputSchema"])


async def test_tool_without_parameters_has_empty_properties():
    schema = (await list_tool(tool(lambda: "", name="work")))["inputSchema"]
    assert schema == {"type": "object", "properties": {}, "additionalProperties": False}


async def test_parameters_can_have_reserved_names_or_aliases():
    @tool
    def join_values(schema: int, model_config: int, _hidden: int, from_: Annotated[int, Field(alias="from")]) -> str:
        return f"{schema}{model_config}{_hidden}{from_}"

    assert get_text(await call_tool(join_values, **{"schema": 1, "model_config": 2, "_hidden": 3, "from": 4})) == "1234"


async def test_client_cannot_override_partial_arguments():
    async def query(text: str, tenant: str) -> str:
        return f"{tenant}:{text}"

    partial_tool = tool(partial(query, tenant="bound"))
    assert get_text(await call_tool(partial_tool, text="q")) == "bound:q"
    assert (await call_tool(partial_tool, text="q", tenant="other"))["isError"]


async def test_decorated_async_function_is_awaited():
    async def inner(value: int) -> int:
        return value

    wrapped = tool(wraps(inner)(lambda **arguments: inner(**arguments)))
    assert (await call_tool(wrapped, value=3))["structuredContent"] == {"result": 3}


def take_positional_only(value, /): ...
def take_variadic(**values): ...
def take_unresolved_type(value: Nowhere): ...  # noqa: F821
def take_unsupported_type(value: asyncio.Lock): ...
def yield_result():
    yield


@pytest.mark.parametrize(
    "function", [take_positional_only, take_variadic, take_unresolved_type, take_unsupported_type, yield_result]
)
def test_unsupported_signature_error_names_tool(function):
    with pytest.raises(TypeError, match=f"The tool '{function.__name__}' cannot be served"):
        Server("s", tools=[tool(function)])


def test_registration_errors_name_the_cause():
    with pytest.raises(TypeError, match="not decorated with @tool"):
        Server("s", tools=[append_to_default])
    with pytest.raises(ValueError, match="registered twice"):
        Server("s", tools=[tool(append_to_default), tool(append_to_default)])
    with pytest.raises(TypeError, match="no option 'scope'"):
        tool(scope=["admin"])(append_to_default)
    with pytest.raises(TypeError, match="name="):
        tool("a_name")


def append_to_default(items: list[int] = []) -> int:  # noqa: B006
    items.append(1)
    return len(items)


async def test_mutable_default_is_not_shared_between_calls():
    server = Server("s", tools=[tool(append_to_default)])
    for _ in range(2):
        assert (await server.handle(build_call_message("append_to_default")))["result"]["structuredContent"] == {
            "result": 1
        }


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (Point, Point(x=1), {"x": 1, "y": 0}),
        (Point, {"x": 1}, {"x": 1, "y": 0}),
        (Point, PointWithPassword(x=1), {"x": 1, "y": 0}),
        (Aliased, Aliased(userId=1), {"userId": 1}),
        (Size, Size(2), {"width": 2}),
        (Point | Size, Size(2), {"width": 2}),
        (dict[str, Any], {"none": None, "big": 10**30}, {"none": None, "big": 10**30}),
        (int, 3, {"result": 3}),
        (None, None, {"result": None}),
        (list[Tree], [Tree(at=Point(x=1))], {"result": [{"at": {"x": 1, "y": 0}, "children": []}]}),
        (list[str], [], {"result": []}),
        (Point | None, Point(x=1), {"result": {"x": 1, "y": 0}}),
        (datetime.date, datetime.date(2027, 1, 4), {"result": "2027-01-04"}),
        (Any, Point(x=1), {"x": 1, "y": 0}),
        (Any, [1, "é"], {"result": [1, "é"]}),
        (Any, float("nan"), {"result": None}),
    ],
)
async def test_result_has_structured_content_and_json_text(annotation, value, expected):
    async def get_value():
        return value

    get_value.__annotations__["return"] = annotation
    result = await call_tool(tool(get_value))
    assert result["structuredContent"] == json.loads(get_text(result)) == expected
    if annotation is not Any:
        jsonschema.validate(expected, (await list_tool(tool(get_value)))["outputSchema"])


@pytest.mark.parametrize("annotation", [str, Any, Literal['"quoted"\n'], Annotated[str, Field(min_length=1)]])
async def test_str_result_is_plain_text(annotation):
    async def get_value():
        return '"quoted"\n'

    get_value.__annotations__["return"] = annotation
    result = await call_tool(tool(get_value))
    assert get_text(result) == '"quoted"\n' and "structuredContent" not in result
    assert "outputSchema" not in await list_tool(tool(get_value))


TEXT = types.TextContent(text="text")
LINK = types.ResourceLink(name="file", uri="file:///a")


@pytest.mark.parametrize(
    ("annotation", "value", "expected_types"),
    [
        (types.TextContent, TEXT, ["text"]),
        (list[types.ContentBlock], [TEXT, LINK], ["text", "resource_link"]),
        (list[types.ContentBlock], [], []),
        (Any, ["text", Image(data=b"png")], ["text", "image"]),
        (Image, Image(data=b"png"), ["image"]),
        (types.CallToolResult | str, types.CallToolResult(content=[LINK], _meta={"k": 1}), ["resource_link"]),
    ],
)
async def test_sdk_content_types_pass_through(annotation, value, expected_types):
    async def get_value():
        return value

    get_value.__annotations__["return"] = annotation
    result = await call_tool(tool(get_value))
    assert [block["type"] for block in result["content"]] == expected_types and "structuredContent" not in result
    assert result["_meta"].get("k") == (1 if isinstance(value, types.CallToolResult) else None)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)
ECHO_SERVER = Server("s", tools=[tool(lambda value: value, name="echo")])


@given(JSON_VALUES, st.sampled_from(REVISIONS), st.integers() | st.text())
def test_json_value_round_trips_and_matches_sdk_serialization(value, revision, request_id):
    reply = asyncio.run(
        ECHO_SERVER.handle(build_call_message("echo", {"value": value}, revision=revision, id=request_id))
    )
    result = reply["result"]
    assert reply["id"] == request_id and result == serialize_server_result("tools/call", revision, result)
    if isinstance(value, str):
        assert get_text(result) == value
    else:
        assert result["structuredContent"] == (value if isinstance(value, dict) else {"result": value})


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)
    day: datetime.date


@pytest.mark.parametrize(
    ("annotation", "default", "argument", "expected"),
    [
        (list[int], ..., "[1, 2]", [1, 2]),
        (Point, ..., ' {"x": 1}\r\n', Point(x=1)),
        (dict[str, int] | None, None, '{"a": 1}', {"a": 1}),
        (int | None, 5, "null", None),
        (bool, ..., "true", True),
        (Literal[1, 2], ..., "2", 2),
        (str, ..., "[1, 2]", "[1, 2]"),
        (str | None, None, "null", "null"),
        (str | list[int], ..., "[1]", "[1]"),
        (Any, ..., '{"a": 1}', '{"a": 1}'),
        (Literal["1", 1], ..., "1", "1"),
        (int, 5, None, 5),
        (str, "default", None, "default"),
        (int | None, 5, None, None),
        (Any, 5, None, None),
        (int, Field(default=7), None, 7),
        (Strict, ..., {"day": "2027-01-04"}, Strict(day=datetime.date(2027, 1, 4))),
    ],
)
async def test_json_strings_and_nulls_are_coerced_by_annotation(annotation, default, argument, expected):
    assert get_text(await call_tool(create_echo_tool(annotation, default), value=argument)) == repr(expected)


async def test_invalid_arguments_give_an_error_result_that_names_each_path(revision):
    @tool
    def delete(points: list[Point], count: int, dry_run: bool = False) -> str:
        return "ran"

    async with serve_with_client(Server("s", tools=[delete]), revision) as client:
        result = await client.call("delete", points=[{"x": 1}, {"x": "secret"}], count=None)
        assert result["isError"] and "points.1.x: " in get_text(result) and "count: " in get_text(result)
        assert "secret" not in get_text(result)
        result = await client.call("delete", points=[], count=1, dryrun=True)
        assert result["isError"] and "dryrun: Unknown argument (did you mean 'dry_run'?)" in get_text(result)
        many_errors_result = await client.call(
            "delete", points=[], count=1, **{f"key{index}": index for index in range(10_000)}
        )
        assert get_text(many_errors_result).endswith("and 9980 more")
        assert (await client.get_reply("tools/call", {"name": "missing"}))["error"]["code"] == -32602


async def test_first_unknown_argument_without_close_match_lists_known_arguments():
    @tool
    def search(query: str, ctx: Context, limit: int = 10) -> str:
        return "ran"

    assert get_text(await call_tool(search, query="a", limt=1, colour=1, size=1)) == (
        "Invalid arguments: limt: Unknown argument (did you mean 'limit'?); "
        "colour: Unknown argument (known arguments: 'query', 'limit'); size: Unknown argument"
    )


@pytest.mark.parametrize(
    ("parameter_count", "expected_suffix"), [(0, "(known arguments: none)"), (20, "'p19')"), (25, "'p19' and 5 more)")]
)
async def test_list_of_known_arguments_is_bounded(parameter_count, expected_suffix):
    def work(**arguments):
        return "ran"

    names = [f"p{index}" for index in range(parameter_count)]
    work.__signature__ = Signature([Parameter(name, Parameter.KEYWORD_ONLY, default=0) for name in names])
    assert get_text(await call_tool(tool(work), colour=1)).endswith(expected_suffix)


async def test_ctx_argument_is_rejected_and_ignored_arguments_are_dropped():
    @tool(ignore_arguments=["sessionId"])
    def work(ctx: Context) -> str:
        return "ran"

    assert get_text(await call_tool(work, sessionId="abc")) == "ran"
    assert "ctx: Unknown argument" in get_text(await call_tool(work, ctx={}))


def create_failing_server(error, on_error, in_provider=False):
    async def fail(ctx: Context) -> str:
        raise error

    failing_provider = provider(fail)
    work = tool((lambda ctx: failing_provider.use(ctx)) if in_provider else fail, name="work")
    return Server("s", tools=[work], providers=[failing_provider], on_error=on_error)


@pytest.mark.parametrize("in_provider", [False, True])
@pytest.mark.parametrize(
    "wrap", [lambda error: error, lambda error: ExceptionGroup("", [ExceptionGroup("", [error]), error])]
)
async def test_tool_error_message_is_sent_to_client(revision, in_provider, wrap):
    reported_errors = []
    async with serve_with_client(
        create_failing_server(wrap(ToolError("No such note")), reported_errors.append, in_provider), revision
    ) as client:
        result = await client.call("work")
    assert (result["isError"], get_text(result), reported_errors) == (True, "No such note", [])


@pytest.mark.parametrize(
    "error",
    [
        OSError("password=hunter2"),
        ExceptionGroup("", [ToolError("client message"), OSError()]),
        ConnectionClosedError(-32000, "to 10.0.0.1"),
    ],
)
async def test_unexpected_exception_is_masked_and_passed_to_on_error(revision, error):
    reported_errors = []

    async def on_error(error, details):
        await asyncio.sleep(0)
        reported_errors.append((error, details))

    async with serve_with_client(create_failing_server(error, on_error), revision) as client:
        result = await client.call("work")
    assert result["isError"] and result["content"] == [{"type": "text", "text": "Tool execution failed"}]
    [(original, details)] = reported_errors
    assert original is error and (details.name, details.request.id) == ("work", 1)
    with pytest.raises(AttributeError):
        details.name = "other"


async def test_protocol_error_keeps_its_code(revision):
    error = MCPError(types.MISSING_REQUIRED_CLIENT_CAPABILITY, "Needs roots", {"requiredCapabilities": {"roots": {}}})
    async with serve_with_client(create_failing_server(error, None), revision) as client:
        response = await client.post("tools/call", {"name": "work"})
    assert response.status_code == (400 if revision == MODERN else 200)
    assert response.json()["error"] == {"code": -32021, "message": "Needs roots", "data": error.data}


@pytest.mark.parametrize("on_error", [None, lambda error, details: 1 / 0])
async def test_error_is_logged_if_on_error_is_absent_or_fails(on_error, caplog):
    reply = await create_failing_server(OSError("the cause"), on_error).handle(build_call_message("work", id="a\nb"))
    assert get_text(reply["result"]) == "Tool execution failed"
    assert "the cause" in caplog.text and "'a\\nb'" in caplog.text


async def test_output_schema_is_distinct_per_return_type():
    def create_tool_returning(annotation, index):
        def work() -> annotation: ...

        return tool(work, name=f"work_{index}")

    annotations = [int, int, bool, int | float, float | int]
    server = Server("s", tools=map(create_tool_returning, annotations, range(5), strict=True))
    tool_entries = (await server.handle(build_message("tools/list")))["result"]["tools"]
    integer, number = {"type": "integer"}, {"type": "number"}
    assert [entry["outputSchema"]["properties"]["result"] for entry in tool_entries] == [
        integer,
        integer,
        {"type": "boolean"},
        {"anyOf": [integer, number]},
        {"anyOf": [number, integer]},
    ]


async def test_tool_can_return_identity():
    @tool
    def whoami(ctx: Context) -> Identity:
        return ctx.identity

    ada = Identity(subject="ada", claims={"groups": [{"id": 1}]})
    reply = await Server("s", tools=[whoami]).handle(build_call_message("whoami"), identity=ada)
    assert reply["result"]["structuredContent"]["claims"] == {"groups": [{"id": 1}]}


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_sdk_client_lists_and_calls_tools(mode):
    @tool
    def get_center(points: list[Point]) -> Point:
        return Point(x=sum(point.x for point in points) // len(points))

    async with connect(Server("geometry", version="2", tools=[get_center]), mode=mode) as client:
        assert (client.protocol_version == MODERN) is (mode == "auto")
        assert [entry.name for entry in (await client.list_tools()).tools] == ["get_center"]
        result = await client.call_tool("get_center", {"points": [{"x": 1}, {"x": 3}]})
        assert result.structured_content == {"x": 2, "y": 0}


async def test_connect_propagates_assertion_error_unwrapped():
    with pytest.raises(AssertionError, match="test failure"):
        async with connect(Server("s")):
            raise AssertionError("test failure")
