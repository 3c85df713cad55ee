"""The mcp 1.x client, which ends its session on any error status. It runs in a separate virtual environment."""

import json
import sys

import pytest

from gatepost import Server, tool
from tests.support import run_command, serve_app

CLIENT_SCRIPT = """
import asyncio, json, sys
from mcp import ClientSession
from mcp.client.streamable_http import streamable_http_client

async def main():
    async with streamable_http_client(sys.argv[1]) as (read, write, _), ClientSession(read, write) as session:
        await session.initialize()
        results = [await session.call_tool(name) for name in ("limited", "limited", "unlimited")]
    print(json.dumps([[result.isError, result.content[0].text] for result in results]))

asyncio.run(main())
"""


@pytest.mark.timeout(600)
async def test_rate_limit_does_not_end_session(tmp_path):
    python = tmp_path / "bin/python"
    for command in ([sys.executable, "-m", "venv", tmp_path], [python, "-m", "pip", "install", "mcp==1.30.0"]):
        exit_code, output = await run_command(*command, timeout=500)
        assert exit_code == 0, output
    tools = [tool(lambda: "first", name="limited", rate_limit="1/hour"), tool(lambda: "still open", name="unlimited")]
    async with serve_app(Server("s", tools=tools)) as origin:
        exit_code, output = await run_command(python, "-c", CLIENT_SCRIPT, origin + "/mcp", cwd=tmp_path)
    assert exit_code == 0, output
    first, rejected, last = json.loads(output.splitlines()[0])
    assert (first, last) == ([False, "first"], [False, "still open"]) and rejected[0] and "try again in" in rejected[1]
