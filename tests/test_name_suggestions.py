"""An unknown name gets a suggestion only if one is close, and another library's option gets its equivalent."""

import pytest

from gatepost import Server
from gatepost.auth import JWTVerifier
from gatepost.testing import tool_context
from tests.handler_support import call_definition, create_echo_tool
from tests.support import GATEPOST, get_text, run_command


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("timout", "did you mean 'timeout'"),
        ("maxBodySize", "did you mean 'max_body_size'"),
        ("scope", "did you mean 'scopes'"),
        ("allow_origins", "did you mean 'allowed_origins'"),
        ("lifespan", "@lifespan in place of @asynccontextmanager, and list it in providers="),
        ("tool", "did you mean 'tools'"),
        ("description", "use instructions="),
        ("middleware", "ASGI middleware"),
        ("port", "gatepost serve --port"),
        ("stateless_http", "always stateless"),
        ("token_verifier", "auth=JWTVerifier"),
    ],
)
def test_unknown_setting_error_names_the_fix(name, expected):
    with pytest.raises(ValueError, match=f"'{name}' is not a setting; .*{expected}"):
        Server("s", **{name: 1})


@pytest.mark.parametrize("name", ["colour", "tags", "logger", "database", "x", ""])
def test_unrelated_setting_gets_no_suggestion(name):
    with pytest.raises(ValueError, match=f"^'{name}' is not a setting$"):
        Server("s", **{name: 1})


@pytest.mark.parametrize(("name", "is_suggested"), [("valeu", True), ("Value", True), ("customer", False)])
async def test_unknown_argument_gets_a_suggestion_only_if_close(name, is_suggested):
    text = get_text(await call_definition(create_echo_tool(int), value=1, **{name: 1}))
    assert f"{name}: Unknown argument" in text and ("did you mean" in text) == is_suggested


async def test_shared_variable_prefix_does_not_make_names_close(tmp_path):
    env = {"GATEPOST_UPSTREAMS__A__URL": "http://127.0.0.1:1/mcp", "GATEPOST_COLOUR": "red"}
    exit_code, output = await run_command(*GATEPOST, "serve", "--port", 0, env=env, cwd=tmp_path)
    assert exit_code == 1 and "'GATEPOST_COLOUR' is not a setting" in output and "did you mean" not in output


@pytest.mark.parametrize(
    ("create_object", "name", "expected"),
    [
        (lambda: Server("s"), "tool", r"tools=\[...\]"),
        (lambda: Server("s"), "run", "gatepost serve"),
        (lambda: Server("s"), "colour", "has no attribute 'colour'$"),
        (tool_context, "info", r'ctx.log\("info"'),
        (tool_context, "report_progress", "ctx.progress"),
        (tool_context, "colour", "has no attribute 'colour'$"),
    ],
)
def test_missing_attribute_error_names_the_equivalent(create_object, name, expected):
    with pytest.raises(AttributeError, match=expected):
        getattr(create_object(), name)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"tools": create_echo_tool(int)}, "tools must be a list"),
        ({"resources": [create_echo_tool(int)]}, "list it in tools="),
        ({"upstreams": ["http://127.0.0.1/mcp"]}, "must be a gatepost.gateway.Upstream"),
        ({"auth": JWTVerifier}, "verifier instance"),
    ],
)
def test_argument_of_the_wrong_type_error_names_the_fix(arguments, expected):
    with pytest.raises(TypeError, match=expected):
        Server("s", **arguments)
