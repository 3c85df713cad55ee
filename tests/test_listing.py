"""Tool metadata, pagination, cache hints, completions and mirrored headers."""

from typing import Annotated, Literal

import mcp_types as types
import pytest
from pydantic import Field

from gatepost import Context, Server, prompt, resource, tool, use_auth
from tests.support import URL, StubVerifier, build_call_message, build_message, get_text, serve_with_client


def create_tools(count):
    return [tool(lambda: None, name=f"t{index}") for index in range(count)]


async def test_titles_annotations_and_icons_are_listed(revision):
    icon, hints = types.Icon(src="https://example.com/i.png"), types.ToolAnnotations(read_only_hint=True)
    tool_with_metadata = tool(lambda: None, name="t", title="T", icons=[icon], annotations=hints, meta={"team": "a"})
    async with serve_with_client(Server("s", tools=[tool_with_metadata]), revision) as client:
        [listed] = (await client.get_result("tools/list"))["tools"]
    assert (listed["title"], listed["icons"], listed["_meta"]) == ("T", [{"src": icon.src}], {"team": "a"})
    assert listed["annotations"] == {"readOnlyHint": True}


async def test_pagination_returns_each_item_once(revision):
    async with serve_with_client(Server("s", tools=create_tools(7), page_size=3), revision) as client:
        pages = [await client.get_result("tools/list")]
        while "nextCursor" in pages[-1]:
            pages.append(await client.get_result("tools/list", {"cursor": pages[-1]["nextCursor"]}))
        assert (await client.get_reply("tools/list", {"cursor": "invalid"}))["error"]["code"] == types.INVALID_PARAMS
    assert [len(page["tools"]) for page in pages] == [3, 3, 1]
    assert [item["name"] for page in pages for item in page["tools"]] == [f"t{index}" for index in range(7)]


@pytest.mark.parametrize(("auth", "cache_scope"), [(None, "public"), (StubVerifier(), "private")])
async def test_cache_scope_is_public_only_without_auth(auth, cache_scope):
    logo = resource("app://logo", name="logo", cache_ttl=5)(lambda: "logo")
    async with serve_with_client(Server("s", resources=[logo], cache_ttl=60, auth=auth), token="ada") as client:
        listed, read = (
            await client.get_result("resources/list"),
            await client.get_result("resources/read", {"uri": "app://logo"}),
        )
    assert [(result["ttlMs"], result["cacheScope"]) for result in (listed, read)] == [
        (60_000, cache_scope),
        (5000, cache_scope),
    ]


async def test_completions_use_values_literals_and_functions_and_require_scopes(revision):
    async def complete_street(prefix, arguments, ctx):
        return [f"{use_auth(ctx).subject} {arguments['city']} {prefix}{index}" for index in range(150)]

    @prompt(scopes=["maps"], complete={"city": ["Paris", "Parma", "Rome"], "street": complete_street})
    def visit(city: str, street: str, pace: Literal["slow", "swift", "fast"], ctx: Context) -> str:
        return city

    def build_params(name, prefix):
        ref, context = {"type": "ref/prompt", "name": "visit"}, {"arguments": {"city": "Rome"}}
        return {"ref": ref, "argument": {"name": name, "value": prefix}, "context": context}

    async with serve_with_client(
        Server("s", prompts=[visit], url=URL, auth=StubVerifier()), revision, "ada+maps"
    ) as client:
        queries = [("city", "par"), ("pace", "s"), ("street", "v")]
        city, pace, street = [
            (await client.get_result("completion/complete", build_params(*query)))["completion"] for query in queries
        ]
        client.token = "ada"
        assert (
            await client.send(build_message("completion/complete", build_params("city", ""), revision))
        ).status_code == 403
    assert (city["values"], pace["values"]) == (["Paris", "Parma"], ["slow", "swift"])
    assert (street["values"][0], len(street["values"]), street["hasMore"]) == ("ada Rome v0", 100, True)


async def test_mirrored_header_must_match_argument():
    @tool
    def locate(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]) -> str:
        return region

    async with serve_with_client(Server("s", tools=[locate])) as client:
        body = build_call_message("locate", {"region": "eu"})
        assert get_text((await client.send(body, {"mcp-param-region": "eu"})).json()["result"]) == "eu"
        for headers in ({"mcp-param-region": "us"}, {}):
            response = await client.send(body, headers)
            assert (response.status_code, response.json()["error"]["code"]) == (400, types.HEADER_MISMATCH)
