"""Follows docs/tutorial.md in an empty directory, with the page's own files and shell commands."""

import json
import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, get_text, read_line_containing, run_command, start_process

TUTORIAL = (ROOT / "docs/tutorial.md").read_text()
FILES = dict(re.findall(r"Save this as\s`(\S+)`:\n\n```python\n(.*?)^```", TUTORIAL, re.MULTILINE | re.DOTALL))
INSTALL_SCRIPT, SERVE_COMMAND, AUTHENTICATED_REQUEST, ANONYMOUS_REQUEST, TEST_COMMAND = re.findall(
    r"^```sh\n(.*?)^```", TUTORIAL, re.MULTILINE | re.DOTALL
)
DOCUMENTED_URL = "http://127.0.0.1:8000/mcp"


async def run_script(script, project_directory, environment, **options):
    exit_code, output = await run_command("sh", "-ec", script, cwd=project_directory, env=environment, **options)
    assert exit_code == 0, output
    return output


async def follow_tutorial(project_directory, scripts_directory):
    """Run the steps after the installation, with the `gatepost` and `pytest` commands in `scripts_directory`."""
    assert len(FILES) == TUTORIAL.count("```python")
    for name, source in FILES.items():
        (project_directory / name).write_text(source)
    environment = {"PATH": f"{scripts_directory}{os.pathsep}{os.environ['PATH']}", "PORT": "0", "no_proxy": "*"}

    async with start_process("sh", "-c", f"exec {SERVE_COMMAND}", cwd=project_directory, env=environment) as server:
        url = (await read_line_containing(server.stdout, "http://127.0.0.1:")).split()[-1]
        environment["TOKEN"] = await read_line_containing(server.stdout, "eyJ")  # the prefix of every JWT

        output = await run_script(AUTHENTICATED_REQUEST.replace(DOCUMENTED_URL, url), project_directory, environment)
        assert f"The response contains `{get_text(json.loads(output)['result'])}`" in TUTORIAL

        output = await run_script(ANONYMOUS_REQUEST.replace(DOCUMENTED_URL, url), project_directory, environment)
        assert output.startswith("HTTP/1.1 401")
        assert re.search(r"^www-authenticate: Bearer .*resource_metadata=", output, re.MULTILINE | re.IGNORECASE)

    assert "2 passed" in await run_script(TEST_COMMAND, project_directory, environment)


async def test_tutorial_server_responds_and_its_tests_pass(tmp_path):
    await follow_tutorial(tmp_path, Path(sys.executable).parent)


@pytest.mark.interop
@pytest.mark.timeout(600)
async def test_tutorial_works_in_new_virtual_environment(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    environment = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PIP_CONSTRAINT": str(ROOT / "constraints.txt"),
    }
    install_script = INSTALL_SCRIPT.replace("/path/to/gatepost", shlex.quote(str(ROOT)))
    await run_script(install_script, tmp_path, environment, timeout=500)
    await follow_tutorial(tmp_path, tmp_path / ".venv/bin")
