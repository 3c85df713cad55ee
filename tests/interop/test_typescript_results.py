"""The TypeScript clients validate each result against its output schema, and must neither throw nor warn."""

import pytest
from pydantic import EmailStr, NameEmail

from gatepost import Server
from tests.handler_support import create_constant_tool
from tests.interop.node import run_node_script
from tests.result_cases import NONCONFORMING_RESULTS, VALID_RESULTS
from tests.support import serve_app

EMAIL_RESULTS = [(EmailStr, "josé@example.com"), (NameEmail, "Ada <ada@example.com>")]


@pytest.mark.parametrize("version", [1, 2])
async def test_typescript_client_accepts_every_result(version):
    cases = {"ok": [*VALID_RESULTS, *EMAIL_RESULTS], "error": NONCONFORMING_RESULTS}
    tools = [
        create_constant_tool(annotation, value, f"{outcome}_{index}")
        for outcome, results in cases.items()
        for index, (annotation, value, *_) in enumerate(results)
    ]
    async with serve_app(Server("s", tools=tools, on_error=lambda *_: None)) as origin:
        report = await run_node_script("call_all_tools.mjs", {"url": f"{origin}/mcp", "version": version})
    assert report == {"outcomes": {tool.name: tool.name.partition("_")[0] for tool in tools}, "warnings": []}
