"""Deferred annotations and `type` aliases."""

from typing import TYPE_CHECKING, Annotated, Literal

import pytest
from mcp import types
from pydantic import BaseModel, Field

from gatepost import Context, Server, provider, tool
from gatepost.testing import tool_context
from tests.support import build_call_message, build_message

if TYPE_CHECKING:
    from sqlite3 import Connection

type Name = str
type Nickname = Annotated[Name, Field(max_length=9)]
type State = Literal["open", "closed"]
type Block = types.TextContent | types.ImageContent
type ListOf[T] = list[T]
type Nullable[T] = T | None
type Unwrapped[T] = T
type ContextAlias = Context
type Tree = int | list[Tree]
TEXT_CONTENT = types.TextContent(text="hello")


async def list_and_call_tool(function, **arguments):
    """Return the tool's `tools/list` entry and its `tools/call` result."""
    server = Server("s", tools=[tool(function, name="work")])
    [tool_entry] = (await server.handle(build_message("tools/list")))["result"]["tools"]
    return tool_entry, (await server.handle(build_call_message("work", arguments)))["result"]


async def test_resolver_annotation_can_use_type_checking_import():
    @provider
    def database(ctx: Context) -> Connection:
        return "real"

    def create_fake_database() -> Connection:
        return "fake"

    assert await database.use(tool_context(providers=[database])) == "real"
    assert await database.use(tool_context(providers=[database.provide(create_fake_database)])) == "fake"


async def test_tool_annotation_can_use_forward_reference():
    @tool
    def work(point: Point) -> Point:
        return point

    class Point(BaseModel):
        x: int

    reply = await Server("s", tools=[work]).handle(build_call_message("work", {"point": {"x": 1}}))
    assert reply["result"]["structuredContent"] == {"x": 1}


async def test_string_annotations_are_resolved():
    def work(ctx: "Context", numbers: list["int"]) -> "int":  # noqa: UP037
        return ctx.request.id + sum(numbers)

    def use_connection(connection: "Connection"): ...  # noqa: UP037

    _, result = await list_and_call_tool(work, numbers="[2, 3]")
    assert result["structuredContent"] == {"result": 6}
    with pytest.raises(TypeError, match="cannot be served: name 'Connection' is not defined"):
        await list_and_call_tool(use_connection)


@pytest.mark.parametrize(
    ("alias", "underlying_type", "value"),
    [
        (Name, str, "Ada"),
        (Nickname, str, "Ada"),
        (Unwrapped[str], str, "Ada"),
        (State, Literal["open", "closed"], "open"),
        (Nullable[str], str | None, "Ada"),
        (Block, types.TextContent | types.ImageContent, TEXT_CONTENT),
        (ListOf[Block], list[types.TextContent | types.ImageContent], [TEXT_CONTENT]),
        (ListOf[int], list[int], [1]),
    ],
)
async def test_return_type_alias_equals_underlying_type(alias, underlying_type, value):
    def return_alias() -> alias:
        return value

    def return_underlying_type() -> underlying_type:
        return value

    assert await list_and_call_tool(return_alias) == await list_and_call_tool(return_underlying_type)


async def test_parameter_type_aliases_are_resolved_including_recursive():
    def work(ctx: ContextAlias, other_ctx: Nullable[Context], tree: Tree, limit: Nullable[int] = 3) -> Tree:
        return [ctx.request.id, other_ctx.request.id, tree, limit]

    tool_entry, result = await list_and_call_tool(work, tree="[2, [3]]", limit="4")
    assert list(tool_entry["inputSchema"]["properties"]) == ["tree", "limit"]
    assert result["structuredContent"] == {"result": [1, 1, [2, [3]], 4]}
