"""Resources, resource templates and prompts."""

import pytest
from mcp import types
from mcp_types.methods import serialize_server_result

from gatepost import Context, Server, ToolError, prompt, provider, resource
from tests.support import MODERN, REVISIONS, TransactionLog, build_message, serve_with_client

greeting = provider(lambda ctx: "hello")


@resource("app://status")
async def get_status(ctx: Context) -> str:
    """Server status."""
    return await greeting.use(ctx)


@resource("app://rows/{row}{?wide}")
async def get_row(row: int, ctx: Context, wide: bool = False) -> dict[str, int | bool | str]:
    return {"row": row, "wide": wide, "greeting": await greeting.use(ctx)}


@resource("app://rows/7", mime_type="image/png")
def get_image() -> bytes:
    return b"\x89PNG"


@resource("files://{+path}")
def read_file(path: str) -> str:
    return path


@resource
def get_parts(count: int) -> list[types.TextResourceContents]:
    return [types.TextResourceContents(uri=f"part://{index}", text="part") for index in range(count)]


@prompt
async def review(code: str, ctx: Context, depth: int = 1) -> str:
    """Review code."""
    return f"{await greeting.use(ctx)} {code} {depth + 1}"


@prompt(name="chat")
def build_chat():
    assistant_message = types.PromptMessage(role="assistant", content=types.TextContent(text="two"))
    return ["one", assistant_message, {"role": "assistant", "content": "three"}]


SERVER = Server(
    "s",
    resources=[get_status, get_row, get_image, read_file, get_parts],
    prompts=[review, build_chat],
    providers=[greeting],
)


@pytest.mark.parametrize("revision", REVISIONS)
async def test_static_and_template_resources_get_a_context(revision):
    async with serve_with_client(SERVER, revision) as client:

        async def read_resource(uri):
            result = await client.get_result("resources/read", {"uri": uri})
            assert result == serialize_server_result("resources/read", revision, result)
            return result["contents"]

        assert (await client.get_result("resources/list"))["resources"] == [
            {"name": "get_status", "uri": "app://status", "description": "Server status."},
            {"name": "get_image", "uri": "app://rows/7", "mimeType": "image/png"},
        ]
        templates = (await client.get_result("resources/templates/list"))["resourceTemplates"]
        assert [entry["uriTemplate"] for entry in templates][-1] == "resource://get_parts/{count}"
        assert await read_resource("app://status") == [
            {"uri": "app://status", "mimeType": "text/plain", "text": "hello"}
        ]
        [content] = await read_resource("app://rows/3?wide=true")
        assert (content["mimeType"], content["text"]) == (
            "application/json",
            '{"row":3,"wide":true,"greeting":"hello"}',
        )
        assert await read_resource("app://rows/7") == [
            {"uri": "app://rows/7", "mimeType": "image/png", "blob": "iVBORw=="}
        ]
        assert [part["uri"] for part in await read_resource("resource://get_parts/2")] == ["part://0", "part://1"]
        not_found_error = (await client.get_reply("resources/read", {"uri": "app://other"}))["error"]
        assert (not_found_error["code"], not_found_error["data"]) == (
            -32602 if revision == MODERN else -32002,
            {"uri": "app://other"},
        )
        validation_error = (await client.get_reply("resources/read", {"uri": "app://rows/x"}))["error"]
        assert validation_error["code"] == -32602 and "row: " in validation_error["message"]


@pytest.mark.parametrize("path", ["../secret", "a/%2E%2E/%2E%2E/secret", "/etc/passwd", "a%00b", "..%5Csecret"])
async def test_template_path_traversal_is_rejected_unless_unchecked(path):
    request = build_message("resources/read", {"uri": f"files://{path}"})
    assert "path: must not" in (await SERVER.handle(request))["error"]["message"]
    unchecked_server = Server("s", resources=[resource("files://{+path}", unchecked=["path"])(read_file.function)])
    assert "result" in await unchecked_server.handle(request)


@pytest.mark.parametrize(
    ("uri", "expected_message"),
    [("app://{other}", "no such parameter"), ("app://fixed", "needs a default"), ("{path}", "needs a scheme")],
)
def test_uri_template_must_match_function_signature(uri, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        Server("s", resources=[resource(uri)(read_file.function)])


async def test_prompts_are_listed_rendered_and_validated(revision):
    async with serve_with_client(SERVER, revision) as client:
        entry = (await client.get_result("prompts/list"))["prompts"][0]
        assert entry["arguments"] == [{"name": "code", "required": True}, {"name": "depth", "required": False}]
        result = await client.get_result("prompts/get", {"name": "review", "arguments": {"code": "x", "depth": "2"}})
        assert result["description"] == "Review code."
        assert result["messages"] == [{"role": "user", "content": {"type": "text", "text": "hello x 3"}}]
        messages = [
            (message["role"], message["content"]["text"])
            for message in (await client.get_result("prompts/get", {"name": "chat"}))["messages"]
        ]
        assert messages == [("user", "one"), ("assistant", "two"), ("assistant", "three")]
        for params, expected_message in [
            ({"name": "review"}, "code: Field required"),
            ({"name": "other"}, "Unknown prompt"),
        ]:
            error = (await client.get_reply("prompts/get", params))["error"]
            assert error["code"] == -32602 and expected_message in error["message"]


@pytest.mark.parametrize(
    ("error", "expected_message"), [(OSError("secret"), "Internal error"), (ToolError("Gone"), "Gone")]
)
async def test_failure_rolls_back_and_is_masked_unless_tool_error(revision, error, expected_message):
    transaction_log, reported_names = TransactionLog(), []
    transaction = transaction_log.create_provider()

    async def fail(ctx: Context) -> str:
        await transaction.use(ctx)
        raise error

    server = Server(
        "s",
        resources=[resource("app://fail")(fail)],
        prompts=[prompt(fail)],
        providers=[transaction],
        on_error=lambda error, details: reported_names.append(details.name),
    )
    async with serve_with_client(server, revision) as client:
        for method, params in [("resources/read", {"uri": "app://fail"}), ("prompts/get", {"name": "fail"})]:
            assert (await client.get_reply(method, params))["error"] == {"code": -32603, "message": expected_message}
    assert transaction_log.errors == [error, error]
    assert reported_names == ([] if expected_message == "Gone" else ["fail", "fail"])
