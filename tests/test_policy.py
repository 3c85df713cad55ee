"""`scopes=`, `allow=` and implied scopes."""

import pytest

from gatepost import Identity, Server, prompt, resource, tool
from gatepost.auth import AuthError, JWTVerifier
from tests.support import MODERN, URL, build_call_message, build_message, parse_challenge, serve_with_client

AUTH = JWTVerifier("https://login.example.com")
LIST_RESULT_KEYS = {
    "tools/list": "tools",
    "prompts/list": "prompts",
    "resources/list": "resources",
    "resources/templates/list": "resourceTemplates",
}
ITEM_REQUESTS = [
    ("tools/call", {"name": "get_item"}),
    ("prompts/get", {"name": "get_item"}),
    ("resources/read", {"uri": "app://item"}),
    ("resources/read", {"uri": "rows://7"}),
]


def get_item(row: str = "") -> str:
    return "content"


def create_server(auth, **policy):
    resources = [resource(uri, **policy)(get_item) for uri in ("app://item", "rows://{row}")]
    return Server(
        "s",
        tools=[tool(get_item, **policy)],
        prompts=[prompt(get_item, **policy)],
        resources=resources,
        url=URL,
        auth=auth,
    )


async def test_scoped_item_is_listed_and_access_gets_403(issuer, revision):
    async with serve_with_client(create_server(JWTVerifier(issuer.url), scopes=["b"]), revision) as client:
        client.token = issuer.mint("ada", audience=URL, scopes="a")
        for method, key in LIST_RESULT_KEYS.items():
            assert len((await client.get_result(method))[key]) == 1
        for request in ITEM_REQUESTS:
            assert parse_challenge(await client.post(*request))["scope"] == "a b"


async def test_item_denied_by_allow_is_unlisted_and_unknown(issuer, revision):
    server = create_server(JWTVerifier(issuer.url), allow=lambda identity: identity.claims.get("staff"), scopes=["b"])
    staff_token, guest_token = (
        issuer.mint("ada", audience=URL, scopes="b", staff=True),
        issuer.mint("eve", audience=URL),
    )
    async with (
        serve_with_client(server, revision) as client,
        serve_with_client(Server("s"), revision) as empty_server_client,
    ):
        for client.token in (staff_token, guest_token, staff_token):
            for method, key in LIST_RESULT_KEYS.items():
                list_result = await client.get_result(method)
                assert len(list_result[key]) == (client.token is staff_token)
                assert list_result.get("cacheScope") == ("private" if revision == MODERN else None)
            for request in ITEM_REQUESTS:
                reply = await client.get_reply(*request)
                assert (
                    "result" in reply
                    if client.token is staff_token
                    else reply == await empty_server_client.get_reply(*request)
                )


async def test_hidden_resource_is_not_served_by_broader_template():
    resources = [resource("docs://secret", allow=lambda identity: False)(get_item), resource("docs://{row}")(get_item)]
    server = Server("s", resources=resources, auth=AUTH)
    assert "error" in await server.handle(
        build_message("resources/read", {"uri": "docs://secret"}), identity=Identity("a")
    )


async def is_staff(identity):
    return False


@pytest.mark.parametrize("allow", [lambda identity: identity.claims["missing"], lambda identity: is_staff(identity)])
async def test_failing_allow_predicate_hides_item(allow, caplog):
    reply = await create_server(AUTH, allow=allow).handle(build_call_message("get_item"), identity=Identity("ada"))
    assert reply["error"]["code"] == -32602 and "allow= of 'get_item' raised an exception" in caplog.text


def test_allow_requires_auth_and_sync_function():
    with pytest.raises(ValueError, match="Without auth="):
        create_server(None, allow=bool)
    for allow in (is_staff, None, ["ada"]):
        with pytest.raises(TypeError, match="sync function"):
            tool(get_item, allow=allow)


async def test_list_is_correct_when_visible_sets_exceed_cache_size():
    tools = [
        tool(get_item, name=f"t{index}", allow=lambda identity, index=index: identity.subject == str(index))
        for index in range(100)
    ]
    server = Server("s", tools=tools, auth=AUTH)
    for index in [*range(100), 0]:
        reply = await server.handle(build_message("tools/list"), identity=Identity(str(index)))
        assert [entry["name"] for entry in reply["result"]["tools"]] == [f"t{index}"]


async def test_implied_scopes_are_transitive():
    implied_scopes = {"admin": ["write", "owner"], "owner": "admin", "write": ["read"]}
    server = Server(
        "s", tools=[tool(get_item, scopes="write")], auth=AUTH, scopes="read", implied_scopes=implied_scopes
    )
    for granted_scope in ("owner", "admin", "write"):
        assert "result" in await server.handle(
            build_call_message("get_item"), identity=Identity("ada", scopes=granted_scope)
        )
    with pytest.raises(AuthError, match="lacks the scope write"):
        await server.handle(build_call_message("get_item"), identity=Identity("ada", scopes="read"))


async def test_request_scopes_are_advertised_but_not_required(issuer):
    server = Server("s", url=URL, auth=JWTVerifier(issuer.url), scopes="read", request_scopes="write offline_access")
    async with serve_with_client(server) as client:
        assert parse_challenge(await client.post())["scope"] == "read write"
        client.token = issuer.mint("ada", audience=URL, scopes="read")
        assert (await client.post()).status_code == 200
