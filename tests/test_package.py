"""The distributed package: its public names, type information and installation."""

import json
import re
import sys
from importlib import import_module

import pytest

from gatepost import Server
from tests.support import ROOT, read_line_containing, run_command, start_process

TYPED_PROGRAM = ROOT / "tests" / "typed_program.py"
EXPECTED_ERROR_LINES = {
    number for number, line in enumerate(TYPED_PROGRAM.read_text().splitlines(), 1) if line.endswith("# wrong")
}

REFERENCE_PAGE = (ROOT / "docs" / "reference.md").read_text()
PUBLIC_MODULES = [
    "gatepost",
    *(f"gatepost.{name}" for name in ("auth", "auth.clerk", "gateway", "middleware", "sdk", "testing")),
]


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_public_names_match_reference_table(module):
    rows = re.findall(rf"^\| `{module}` \|(.*?)\|", REFERENCE_PAGE, re.MULTILINE)
    assert set(import_module(module).__all__) == set(re.findall(r"`(\w+)`", "".join(rows)))


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_public_names_match_api_reference(module):
    rendered_names = re.findall(rf"^::: {module}\.(\w+)$", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE)
    assert sorted(rendered_names) == sorted(import_module(module).__all__)


def test_server_members_match_reference_table():
    members = "".join(re.findall(r"^\|(.*?)\|", REFERENCE_PAGE.partition("## Server")[2], re.MULTILINE))
    assert {name for name in dir(Server("s")) if name[0] != "_"} == set(re.findall(r"`(\w+)[(`]", members))


async def test_minimal_server_imports_no_optional_modules():
    _, output = await run_command(
        sys.executable, "-c", "import gatepost, sys; gatepost.Server('s'); print(*sys.modules)"
    )
    optional_modules = {
        "redis",
        "limits",
        "prometheus_client",
        "opentelemetry.sdk",
        "authlib",
        "pydantic_settings",
        "typer",
    }
    assert "gatepost" in output and not optional_modules & set(output.split())


async def test_mypy_infers_provider_types_and_rejects_mistyped_override():
    _, output = await run_command(sys.executable, "-m", "mypy", "--strict", TYPED_PROGRAM, cwd=ROOT)
    assert {int(number) for number in re.findall(r"typed_program.py:(\d+): error", output)} == EXPECTED_ERROR_LINES, (
        output
    )


async def test_pyright_infers_provider_types_and_rejects_mistyped_override():
    command = [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable, TYPED_PROGRAM]
    _, output = await run_command(*command, cwd=ROOT, env={"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"})
    diagnostics = json.loads(output)["generalDiagnostics"]
    assert {entry["range"]["start"]["line"] + 1 for entry in diagnostics} == EXPECTED_ERROR_LINES, output


@pytest.mark.interop
@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["wheel", "git"])
async def test_installed_package_runs_demo_outside_checkout(source, tmp_path):
    async def run_successfully(*command):
        exit_code, output = await run_command(*command, timeout=500, cwd=tmp_path)
        assert exit_code == 0, output

    await run_successfully(sys.executable, "-m", "venv", "env")
    pip, requirement = tmp_path / "env/bin/pip", f"git+{ROOT.as_uri()}"
    if source == "wheel":
        await run_successfully(pip, "wheel", "--no-deps", ROOT)
        [requirement] = tmp_path.glob("gatepost-*.whl")
    await run_successfully(pip, "install", "-c", ROOT / "constraints.txt", requirement)
    assert list(tmp_path.glob("env/lib/*/site-packages/gatepost/py.typed"))
    async with start_process(tmp_path / "env/bin/gatepost", "demo", "--port", "0", cwd=tmp_path) as child:
        _, output = await run_command("sh", "-c", await read_line_containing(child.stdout, "curl "))
    assert json.loads(output)["result"]["structuredContent"]["text"] == "Hello from curl"
