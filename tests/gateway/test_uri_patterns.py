"""`include`, `exclude` and `scopes` hold for every spelling of a URI."""

import asyncio
import posixpath
import unicodedata
from urllib.parse import unquote, urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mcp.server.subscriptions import ResourceUpdated
from pydantic_core import Url

from gatepost import Server, resource
from gatepost.gateway import Upstream
from tests.gateway.upstreams import RecordingUpstream, create_gateway, serve_upstream, start_gateway, wait_until
from tests.support import LEGACY, await_with_timeout, parse_challenge, serve_with_client
from tests.test_subscriptions import build_listen_message

SECRET_SPELLINGS = [
    "file:///secret/key",
    "file:///public/../secret/key",
    "file:///public/%2e%2E/secret/key",
    "file:///public/%252e%252e%252fsecret/key",
    "file:///public/a%2Fb/../../secret/key",
    "file:///public/..\\secret\\key",
    "file:///public/.\t./secret/key",
    "file:///public/\uff0e\uff0e/secret/key",
    "file:///public/..;/secret/key",
    "file:///public/x?/../../secret/key",
    "file:///./secret/./key",
    "file:////secret//key",
    "file:///%73ecret%2Fkey",
    "file:///%2525252525252573ecret/key",
    "FILE:///SECRET/key",
    "file://localhost/secret/key",
    "file://any.example/secret/key",
    "file://%2Fpublic/secret/key",
    "file:/secret/key",
    "file:secret/key",
    " file:///sec\nret/key ",
    "file:///secret./key",
    "file:///\uff53ecret/key",
]


def create_filter(**patterns):
    return Upstream("up", command="unused", **patterns).uri_filter


def is_allowed(uri, **patterns):
    return create_filter(**patterns).allows_expansion(uri, "{+uri}")


@pytest.mark.parametrize("uri", SECRET_SPELLINGS)
def test_spelling_does_not_bypass_patterns(uri):
    assert not is_allowed(uri, exclude=["file:///secret/*"])
    assert not is_allowed(uri, include=["file:///public/*"])


@pytest.mark.parametrize(
    ("pattern", "uri"),
    [
        *(
            ("file:///key.pem", f"file:///key.pem{suffix}")
            for suffix in ["?x", "#x", "%00.md", "/", "/.", "/.?x", " ?x"]
        ),
        ("*.pem", "file:///a%3Fb/key.pem?x"),
        ("*/secret/*", "file:///a%2Fsecret%5Ckey"),
        ("file://localhost//Secret/./*", "file:///secret/key"),
        ("file:/%73ecret/*", "file:///secret/key"),
        ("file:///my%20files/*", "file:///my files/key"),
        ("file:///C:/secret/*", "file://c|\\secret\\key"),
        ("file:///caf\u00e9/*", "file:///cafe%CC%81/key"),
        ("file:///cafe\u0301/*", "file:///CAF%C3%89/key"),
        ("file:///log[0-9]/?.txt", "file:///log%31/%61.txt"),
        ("https://a.example/secret/*", "https://ada@A.example.:0443/secret/key"),
        ("https://a.example/secret/*", "https://x%2F@a.example/secret/key"),
        ("https://a.example/secret/*", "https:a.example/secret/key"),
        ("https://a.example:443/*", "https://a.example"),
        ("https://b\u00fccher.example/*", "https://xn--bcher-kva.example/key"),
        ("https://xn--bcher-kva.example/*", "https://b\u00fccher.example/key"),
        ("http://192.0.2.1/*", "http://0xc0000201/key"),
        ("http://[2001:db8::1]/*", "http://[2001:db8:0::1]:80/key"),
        ("docs://secret/*", "docs:///secret/key"),
        ("docs://secret/*", "docs://./secret/key"),
        ("db://query?table=users", "db://query?limit=1&table=%75sers#x"),
    ],
)
def test_exclude_matches_equivalent_spelling(pattern, uri):
    assert not is_allowed(uri, exclude=[pattern])
    assert is_allowed("other://public/readme", exclude=[pattern])


@pytest.mark.parametrize(
    ("pattern", "uri", "expected"),
    [
        ("file:///public/*", "file://localhost/public/./a%20b..c?version=1#top", True),
        ("file://localhost/%70ublic/*", "file:/public/a", True),
        ("file:///public/*", "file://public/secret", False),
        ("file:///*.md", "file:///key?.md", False),
        ("file:///*.md", "file:///key%00.md", False),
        ("file:///a%2A", "file:///abc", False),
        ("https://a.example/*", "https://a.example:443/x", True),
        ("https://a.example/*", "https://a.example\\@b.example/x", False),
        ("user://*@a.example", "user://ada%40a.example", True),
        ("db://query?table=public*", "db://query?table=public_notes", True),
        ("db://query?table=public*", "db://query", False),
    ],
)
def test_include_requires_every_interpretation_to_match(pattern, uri, expected):
    assert is_allowed(uri, include=[pattern]) is expected


def test_pattern_that_names_a_template_applies_to_its_uris():
    assert create_filter(include=["db://users/{id}"]).allows_expansion("db://users/7", "db://users/{id}")
    assert not create_filter(exclude=["db://users/{id}"]).allows_expansion("db://%75sers/7", "db://{table}/{id}")
    assert create_filter(exclude=["db://{+path}"]).allows_expansion("db://users/7", "db://users/{id}")


@pytest.mark.parametrize(
    ("template", "uri", "expected"),
    [
        ("users://{id}/{field}", "users://7/salary", False),
        ("users://{id}/{field}", "users://7/%73alary", False),
        ("users://{+path}", "users://7/salary", False),
        ("users://{name}/salary", "users://7/salary", False),
        ("users://administrator/{field}", "users://administrator/salary", False),
        ("users://{id}/{field}", "users://7/name", True),
        ("users://admin-{id}/salary", "users://admin-7/salary", True),
    ],
)
def test_excluded_template_is_not_readable_through_another(template, uri, expected):
    assert create_filter(exclude=["users://{id}/salary"]).allows_expansion(uri, template) is expected


@pytest.mark.parametrize(
    ("tag", "expected"),
    {"c%23": True, "why%3F": True, "a%3Bb": True, "c#": False, "a%00": False, "%2E%2E": False}.items(),
)
def test_include_admits_encoded_delimiters_in_simple_expansions(tag, expected):
    uri_filter = create_filter(include=["tags://*/posts"])
    assert uri_filter.allows_expansion(f"tags://{tag}/posts", "tags://{tag}/posts") is expected
    assert not uri_filter.allows_expansion(f"tags://{tag}/posts", "tags://{+tag}/posts")


@pytest.mark.parametrize("query", ["..", "a" * 9000], ids=["parent", "long"])
def test_ambiguous_uri_is_rejected_only_by_patterns_that_can_match_it(query):
    uri = f"search://notes?q={query}"
    assert is_allowed(uri, exclude=["delete_*", "admin.*", "reset"])
    for pattern in ("*.pem", "sea*secret", "search://secret/*"):
        assert not is_allowed(uri, exclude=["delete_*", pattern])


@settings(max_examples=500)
@given(
    st.sampled_from(["file", "HTTPS", "docs"]),
    st.sampled_from(["", "localhost", "a.example", "A.example.", "0xc0000201", "192.0.513", "xn--bcher-kva.example"]),
    st.lists(st.sampled_from(["Secret", "secret.", "key.pem", ".", "..", ""]), max_size=3),
    st.sampled_from(
        [
            "*/secret/*",
            "*.pem",
            "file:///secret",
            "docs:secret/*",
            "https://a.example/*",
            "*192.0.2.1*",
            "*b\u00fccher*",
        ]
    ),
)
def test_plain_uri_gets_the_same_decision_as_an_equivalent_spelling(scheme, host, segments, pattern):
    uri = "/".join([f"{scheme}://{host}", *segments])
    for option in ("include", "exclude"):
        patterns = {option: [pattern, "other://x"]}
        assert is_allowed(uri, **patterns) == is_allowed("\t" + uri, **patterns)


def complete_field(values, user_id="7", **patterns):
    result = {"completion": {"values": values}}
    params = {
        "ref": {"type": "ref/resource", "uri": "users://{+id}/{field}"},
        "argument": {"name": "field", "value": ""},
        "context": {"arguments": {"id": user_id}},
    }
    create_filter(**patterns).filter_result("completion/complete", params, result)
    return result["completion"]["values"]


def test_completion_omits_values_of_an_excluded_template():
    assert complete_field(["name", "salary"], exclude=["users://{id}/salary"]) == ["name"]


def test_completion_drops_values_once_its_work_limit_is_reached():
    values, user_id = [f"field{index}" for index in range(100)], "a./" * 150 + "x%3Fx%23x%3B?a#b;c"
    assert complete_field(values, exclude=["users://admin/*"]) == values
    assert 0 < len(complete_field(values, user_id, exclude=["users://admin/*"])) < 100
    assert complete_field(values, user_id * 2, exclude=["delete_*"]) == values


@st.composite
def generate_spelling(draw, paths):
    def encode_character(character):
        if character.isalpha():
            character = draw(st.sampled_from([character, character.upper(), chr(ord(character) + 0xFEE0)]))
        elif character == "/":
            character = draw(st.sampled_from(["/", "/", "//", "/./", "\\"]))
        for _ in range(draw(st.sampled_from([0, 0, 0, 1, 2]))):
            character = "".join(f"%{byte:02x}" for byte in character.encode())
        return character + draw(st.sampled_from(["", "", "", "\t", "\n"]))

    prefix = draw(st.sampled_from(["file:///", "file:/", "FILE://localhost/", " file:////"]))
    return prefix + "".join(map(encode_character, draw(paths))) + draw(st.sampled_from(["", "?a=b", "#c", " "]))


@given(generate_spelling(st.just("secret/key")), generate_spelling(st.just("public/key")))
def test_equivalent_spellings_get_the_same_decision(secret_uri, public_uri):
    for patterns in ({"exclude": ["file:///secret/key"]}, {"include": ["file:///public/*"]}):
        assert not is_allowed(secret_uri, **patterns)
        assert is_allowed(public_uri, **patterns)


@settings(max_examples=300)
@given(
    generate_spelling(
        st.lists(st.sampled_from(["public", "secret", "..", ".", "a?", "a#", ""]), max_size=5).map(
            lambda segments: "/".join([*segments, "key"])
        )
    )
)
def test_allowed_uri_never_resolves_to_a_forbidden_path(uri):
    paths = {urlsplit(uri).path, Url(uri).path, urlsplit(unquote(uri)).path}
    for _ in range(2):
        paths |= {unquote(path) for path in paths}
    paths |= {unicodedata.normalize("NFKC", path).replace("\\", "/") for path in paths}
    is_secret = any(posixpath.normpath("/" + path.lower().lstrip("/")).startswith("/secret/") for path in paths)
    assert not (is_secret and is_allowed(uri, exclude=["file:///secret/*"]))
    assert not (is_secret and is_allowed(uri, include=["file:///public/*"]))


class FileUpstream(RecordingUpstream):
    """Serves any URI, and lists a secret under another spelling."""

    def __init__(self):
        super().__init__()
        self.capabilities = {"tools": {}, "resources": {}, "completions": {}}
        uris = ["file:///public/a", "file:///public/../secret/key", "file://localhost/%73ecret/key"]
        templates = ["file:///public/{+path}", "file:///{+path}", "file://localhost/secret/{name}"]
        self.handlers = {
            "resources/list": lambda request: {"resources": [{"name": "r", "uri": uri} for uri in uris]},
            "resources/templates/list": lambda request: {
                "resourceTemplates": [{"name": "t", "uriTemplate": template} for template in templates]
            },
            "resources/read": lambda request: {
                "contents": [{"uri": uri, "text": ""} for uri in (request.params["uri"], "file:///secret/child")]
            },
            "completion/complete": lambda request: {"completion": {"values": ["public/a", "secret/key"], "total": 2}},
        }


@pytest.mark.parametrize("patterns", [{"exclude": ["file:///secret/*"]}, {"include": ["file:///public/*"]}], ids=str)
async def test_lists_reads_and_subscriptions_apply_patterns(patterns):
    upstream_app = FileUpstream()
    async with (
        serve_upstream(upstream_app, **patterns) as upstream,
        serve_with_client(create_gateway(upstream, subscriptions=True), LEGACY, "ada") as client,
    ):
        session = await client.open_session()
        assert [item["uri"] for item in (await session.get_result("resources/list"))["resources"]] == [
            "file:///public/a"
        ]
        assert "secret" not in str(await session.get_result("resources/templates/list"))
        for uri in SECRET_SPELLINGS:
            for method in ("resources/read", "resources/subscribe"):
                assert (await session.get_reply(method, {"uri": uri}))["error"]["code"] == -32002
        await session.get_result("resources/read", {"uri": "file:///public/b%20c"})
    assert [request.params["uri"] for request in upstream_app.get_requests("resources/read")] == [
        "file:///public/b%20c"
    ]


async def test_completions_and_contents_omit_excluded_resources():
    async with start_gateway(FileUpstream(), exclude=["file:///secret/*"]) as client:
        reference = {"type": "ref/resource", "uri": "file:///{+path}"}
        for typed_value, expected in {"": ["public/a"], "secret/": [], "public/../": []}.items():
            params = {"ref": reference, "argument": {"name": "path", "value": typed_value}}
            assert (await client.get_result("completion/complete", params))["completion"] == {"values": expected}
        contents = (await client.get_result("resources/read", {"uri": "file:///public/a"}))["contents"]
    assert [item["uri"] for item in contents] == ["file:///public/a"]


async def test_excluded_uri_is_not_acknowledged_and_gets_no_update():
    source = Server("s", resources=[resource("file:///{+path}", name="file")(lambda path: path)], subscriptions=True)
    uris = ["file:///public/../secret/key", "file:///public/a"]
    async with (
        serve_upstream(source, exclude=["file:///secret/*"]) as upstream,
        serve_with_client(create_gateway(upstream, subscriptions=True), token="ada") as client,
        client.stream(build_listen_message(*uris)) as messages,
    ):
        assert (await anext(messages))["params"]["notifications"]["resourceSubscriptions"] == uris[1:]
        update = asyncio.ensure_future(await_with_timeout(anext(messages)))

        async def publish_updates():
            for uri in uris:
                await source.publish(ResourceUpdated(uri))
            return update.done()

        await wait_until(publish_updates)
        assert update.result()["params"]["uri"] == uris[1]


async def test_spelling_does_not_bypass_scopes():
    upstream_app = FileUpstream()
    async with start_gateway(upstream_app, LEGACY, scopes=["files"]) as client:
        for uri in SECRET_SPELLINGS:
            response = await client.post("resources/read", {"uri": uri})
            assert (
                response.json()["error"]["code"] == -32002
                if response.is_success
                else parse_challenge(response)["scope"] == "files"
            )
    assert upstream_app.get_requests("resources/read") == []


async def test_keys_that_differ_only_in_case_are_not_forwarded():
    upstream_app = FileUpstream()
    async with start_gateway(upstream_app, LEGACY) as client:
        await client.get_result("resources/read", {"uri": "file:///public/a", "URI": "file:///secret/key", "Other": 1})
        await client.get_result("tools/call", {"name": "up_echo", "Name": "delete_all"})
    assert upstream_app.get_requests("resources/read")[0].params == {"uri": "file:///public/a", "Other": 1}
    assert upstream_app.get_requests("tools/call")[0].params == {"name": "echo"}
