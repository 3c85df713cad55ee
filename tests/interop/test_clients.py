"""The official conformance suite, TypeScript client and Inspector."""

import json

import pytest

from tests.interop.node import run_node_script
from tests.interop.processes import NODE_BIN_DIRECTORY, SCORED_SCENARIO_COUNTS, assert_conforms, start_gatepost
from tests.support import GATEPOST, LEGACY, MODERN, await_with_timeout, read_line_containing, start_process


@pytest.mark.parametrize("revision", SCORED_SCENARIO_COUNTS)
async def test_scored_conformance_scenarios_pass(revision, tmp_path):
    async with start_gatepost("examples/everything.py") as (_, origin):
        await assert_conforms(origin + "/mcp", revision, tmp_path)


@pytest.fixture
async def demo(tmp_path):
    async with start_process(*GATEPOST, "demo", "--port", 0, cwd=tmp_path) as child:
        yield (
            (await read_line_containing(child.stdout, "Endpoint")).split()[-1],
            await read_line_containing(child.stdout, "eyJ"),
        )


@pytest.mark.parametrize(("mode", "revision"), [("auto", MODERN), ("legacy", LEGACY)])
async def test_typescript_client_lists_and_calls_demo_tools(demo, mode, revision):
    report = await run_node_script("list_and_call.mjs", {"url": demo[0], "token": demo[1], "mode": mode})
    assert "add_note" in report["names"] and (report["text"], report["revision"]) == ("hi", revision)


async def test_inspector_lists_and_calls_demo_tools(demo, tmp_path):
    async def run_inspector(*arguments):
        command = [
            NODE_BIN_DIRECTORY / "mcp-inspector",
            "--cli",
            demo[0],
            "--header",
            f"Authorization: Bearer {demo[1]}",
            "--method",
        ]
        async with start_process(*command, *arguments, env={"HOME": str(tmp_path)}) as child:
            output, errors = await await_with_timeout(child.communicate(), 60)
        assert child.returncode == 0, errors.decode()
        return json.loads(output)

    assert "add_note" in [tool["name"] for tool in (await run_inspector("tools/list"))["tools"]]
    call_result = await run_inspector("tools/call", "--tool-name", "add_note", "--tool-arg", "text=hi")
    assert call_result["structuredContent"]["text"] == "hi"
