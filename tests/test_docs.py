"""The manual: its examples run, its links resolve, and its tables list every option."""

import inspect
import json
import re
import sys
from dataclasses import fields
from types import ModuleType

import pytest
import yaml
from mcp import Client, StdioServerParameters

from gatepost import Identity
from gatepost.gateway import Upstream
from gatepost.gateway.config import CONFIG_KEYS, create_gateway_server, load_gateway_config
from tests.support import GATEPOST, ROOT, build_call_message, get_text

README = ROOT / "README.md"
DOCS_PAGES = sorted((ROOT / "docs").glob("*.md"))
PAGES = [README, ROOT / "CHANGELOG.md", *DOCS_PAGES]
CLIENTS_PAGE = ROOT / "docs/clients.md"


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


# The tutorial's examples are separate files, which test_tutorial.py runs.
EXAMPLE_PAGES = [page for page in PAGES if read_code_blocks(page, "python") and page.name != "tutorial.md"]


@pytest.fixture
def load_examples(monkeypatch, tmp_path):
    """Returns a function that executes a page's first `example_count` Python examples in one module."""
    monkeypatch.chdir(tmp_path)

    def load_examples(page, example_count=None):
        module = ModuleType("example")
        monkeypatch.setitem(sys.modules, "example", module)
        for example in read_code_blocks(page, "python")[:example_count]:
            exec(compile(example, page.name, "exec"), vars(module))
        return module

    return load_examples


@pytest.mark.parametrize("page", EXAMPLE_PAGES, ids=lambda page: page.name)
async def test_python_examples_and_their_tests_run(page, load_examples):
    namespace = vars(load_examples(page))
    for name, test in list(namespace.items()):
        if name.startswith("test_") and inspect.iscoroutinefunction(test):
            await test()
    assert any(getattr(value, "__module__", "").startswith("gatepost") for value in namespace.values())


async def test_readme_servers_handle_tool_calls(load_examples):
    response = await load_examples(README, 1).server.handle(build_call_message("greet", {"name": "Ada"}))
    assert get_text(response["result"]) == "Hello, Ada!"
    identity = Identity(subject="ada", scopes=["notes:write"])
    message = build_call_message("add_note", {"text": "hi"})
    response = await load_examples(README, 2).server.handle(message, identity=identity)
    assert get_text(response["result"]) == "Saved"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_site_navigation_lists_every_page():
    navigation = json.dumps(yaml.safe_load((ROOT / "mkdocs.yml").read_text())["nav"])
    assert {ROOT / path for path in re.findall(r'"([^"]+\.md)"', navigation)} == set(PAGES)


def test_option_tables_list_every_setting_and_upstream_option():
    for page, names in (("settings.md", CONFIG_KEYS), ("gateway.md", [field.name for field in fields(Upstream)][1:])):
        first_column = re.findall(r"^\|(.*?)\|", (ROOT / "docs" / page).read_text(), re.MULTILINE)
        assert set(names) <= set(re.findall(r"`(\w+)`", "".join(first_column)))


def test_gateway_configuration_files_load(monkeypatch):
    for name in ("DOCS_TOKEN", "GATEWAY_CLIENT_SECRET"):
        monkeypatch.setenv(name, "secret")
    [documented_config] = read_code_blocks(ROOT / "docs/gateway.md", "toml")
    assert (ROOT / "examples/gateway.toml").read_text().endswith(documented_config)
    files = ["examples/gateway.toml", "deploy/gateway.toml", "deploy/kubernetes/gateway.toml"]
    servers = [create_gateway_server(load_gateway_config(ROOT / file)) for file in files]
    assert [server.name for server in servers] == ["acme", "gateway", "gateway"]


def read_client_entries():
    """Return the server entries of all JSON examples in clients.md."""
    configs = map(json.loads, read_code_blocks(CLIENTS_PAGE, "json"))
    return [entry for config in configs for entry in (config.get("mcpServers") or config["servers"]).values()]


def test_client_examples_define_one_transport_per_entry():
    entries = read_client_entries()
    assert entries
    for entry in entries:
        assert ("url" in entry) != ("command" in entry)
        assert entry.get("type") in (None, "http" if "url" in entry else "stdio")
        if "headers" in entry:
            assert re.fullmatch(r"Bearer \$\{[\w:-]+\}", entry["headers"]["Authorization"])


def test_client_examples_declare_referenced_inputs():
    for example in read_code_blocks(CLIENTS_PAGE, "json"):
        declared_ids = {declaration["id"] for declaration in json.loads(example).get("inputs", [])}
        assert set(re.findall(r"\$\{input:(.*?)\}", example)) == declared_ids


async def test_client_stdio_example_serves_readme_server(tmp_path):
    (tmp_path / "hello.py").write_text(read_code_blocks(README, "python")[0])
    [documented_arguments] = {tuple(entry["args"]) for entry in read_client_entries() if "command" in entry}
    arguments = [argument.replace("/path/to/project", str(tmp_path)) for argument in documented_arguments]
    async with Client(StdioServerParameters(command=GATEPOST[0], args=GATEPOST[1:] + arguments, cwd=ROOT)) as client:
        assert (await client.call_tool("greet", {"name": "Ada"})).content[0].text == "Hello, Ada!"
