"""Real upstreams behind the gateway."""

import asyncio
import json
import shutil
from contextlib import asynccontextmanager

import mcp_types as types
import pytest
from mcp import Client, MCPError, StdioServerParameters

from gatepost.gateway import Upstream
from gatepost.testing import connect
from tests.gateway.upstreams import create_gateway
from tests.interop.processes import (
    NODE_BIN_DIRECTORY,
    SCORED_SCENARIO_COUNTS,
    assert_conforms,
    start_asgi_server,
    start_gatepost,
    wait_for_port,
)
from tests.support import LEGACY, MODERN, find_free_port, get_text, serve_with_client, start_process

EVERYTHING_COMMAND = str(NODE_BIN_DIRECTORY / "mcp-server-everything")
CALL_INTERVAL = 0.005
PYTHON_UPSTREAM_REQUESTS = {
    "tools": {"add": {"a": 2**70, "b": 1}, "fail": {}},
    "uris": ["upstream://about", "upstream://pages/7"],
    "prompts": {"build_prompt": {"topic": "tea"}},
}
EVERYTHING_REQUESTS = {
    "tools": {
        "echo": {"message": "héllo"},
        "get-sum": {"a": "wrong"},
        "get-tiny-image": {},
        "get-annotated-message": {"messageType": "error", "includeImage": True},
        "get-resource-links": {"count": 2},
        "get-structured-content": {"location": "Chicago"},
        "trigger-long-running-operation": {"duration": 0.2, "steps": 2},
        "trigger-elicitation-request": {},
        "trigger-sampling-request": {"prompt": "hi"},
    },
    "uris": ["demo://resource/static/document/architecture.md"],
    "prompts": {"args-prompt": {"city": "Paris"}},
}


async def handle_elicitation(context, params):
    return types.ElicitResult(action="accept", content={"name": "Ada"})


async def handle_sampling(context, params):
    return types.CreateMessageResult(role="assistant", content=types.TextContent(text="Hi"), model="m")


CALLBACKS = {"elicitation_callback": handle_elicitation, "sampling_callback": handle_sampling}


async def collect_responses(client, requests, prefix=""):
    """Return every listing and result, without the name `prefix` and without per-hop fields."""

    def normalize(model):
        fields = model.model_dump(mode="json", exclude_none=True, exclude={"ttl_ms", "cache_scope", "result_type"})
        meta = {key: value for key, value in fields.pop("meta", {}).items() if key != types.SERVER_INFO_META_KEY}
        return fields | {"meta": meta, "name": fields.get("name", "").removeprefix(prefix)}

    async def on_progress(progress, total, text):
        responses.append(progress)

    # `execution` exists only in the 2025 protocol versions, and roots are not passed to a local process.
    responses = [
        normalize(tool) | {"execution": None} for tool in (await client.list_tools()).tools if "roots" not in tool.name
    ]
    responses += map(normalize, (await client.list_prompts()).prompts)
    responses += map(normalize, (await client.list_resources()).resources)
    responses += map(normalize, (await client.list_resource_templates()).resource_templates)
    for name, arguments in requests["tools"].items():
        responses.append(normalize(await client.call_tool(prefix + name, arguments, progress_callback=on_progress)))
    responses += [normalize(await client.read_resource(uri)) for uri in requests["uris"]]
    responses += [
        normalize(await client.get_prompt(prefix + name, arguments)) for name, arguments in requests["prompts"].items()
    ]
    with pytest.raises(MCPError):
        await client.read_resource(requests["uris"][0] + "-not")
    return responses


@asynccontextmanager
async def start_upstream(kind):
    """Yield the server as a `Client` target and as an `Upstream`, and the requests to send to it."""
    if kind == "everything on stdio":
        target = StdioServerParameters(command=EVERYTHING_COMMAND, args=["stdio"])
        yield target, Upstream("up", command=EVERYTHING_COMMAND, args=["stdio"]), EVERYTHING_REQUESTS
    elif kind == "everything on HTTP":  # the TypeScript SDK of 2025, with sessions
        url = f"http://127.0.0.1:{(port := find_free_port())}/mcp"
        async with start_process(shutil.which("node"), EVERYTHING_COMMAND, "streamableHttp", env={"PORT": str(port)}):
            await wait_for_port(port)
            yield url, Upstream("up", url=url), EVERYTHING_REQUESTS
    else:
        name, _, revision = kind.partition(" ")
        requests = PYTHON_UPSTREAM_REQUESTS | {
            "tools": PYTHON_UPSTREAM_REQUESTS["tools"] | ({"greet": {}} if name == "sdk" else {})
        }
        async with start_asgi_server("uvicorn", f"tests.interop.upstream_apps:{name}_app") as (_, origin):
            yield origin + "/mcp", Upstream("up", url=origin + "/mcp", revision=revision or None), requests


@pytest.mark.parametrize(
    "kind", [f"sdk {MODERN}", f"sdk {LEGACY}", "fastmcp", "everything on stdio", "everything on HTTP"]
)
async def test_gateway_responses_match_direct_responses(kind):
    async with start_upstream(kind) as (target, upstream, requests):
        async with Client(target, mode="legacy" if LEGACY in kind else "auto", **CALLBACKS) as client:
            direct_responses = await collect_responses(client, requests)
        for mode in ("auto", "legacy"):
            async with connect(create_gateway(upstream), "ada", mode=mode, **CALLBACKS) as client:
                assert await collect_responses(client, requests, "up_") == direct_responses


async def test_upstream_restart_does_not_affect_other_upstream():
    port, results = find_free_port(), {"stable": [], "unstable": []}
    stop, result_added = asyncio.Event(), asyncio.Event()

    async def call_repeatedly(client, name):
        while not stop.is_set():
            results[name].append(await client.call(f"{name}_add", a=1, b=2))
            result_added.set()
            await asyncio.sleep(CALL_INTERVAL)

    async def wait_for_unstable_result(is_error):
        async with asyncio.timeout(30):
            while not results["unstable"] or results["unstable"][-1]["isError"] != is_error:
                result_added.clear()
                await result_added.wait()

    def start_sdk_upstream(port=None):
        return start_asgi_server("uvicorn", "tests.interop.upstream_apps:sdk_app", port)

    async with start_sdk_upstream() as (_, stable_origin), start_sdk_upstream(port) as (unstable_process, origin):
        stable = Upstream("stable", url=stable_origin + "/mcp")
        unstable = Upstream("unstable", url=origin + "/mcp", revision=LEGACY)
        async with (
            serve_with_client(create_gateway(stable, unstable), token="ada") as client,
            asyncio.TaskGroup() as group,
        ):
            for name in [*results] * 4:
                group.create_task(call_repeatedly(client, name))
            await wait_for_unstable_result(is_error=False)
            unstable_process.kill()
            await wait_for_unstable_result(is_error=True)
            async with start_sdk_upstream(port):
                await wait_for_unstable_result(is_error=False)
                stop.set()
    assert len(results["stable"]) > 50
    assert all(result["structuredContent"] == {"total": 3} for result in results["stable"])
    error_texts = [get_text(result) for result in results["unstable"] if result["isError"]]
    assert all(text.startswith("The upstream 'unstable'") for text in error_texts)


@pytest.mark.parametrize("revision", SCORED_SCENARIO_COUNTS)
async def test_conformance_suite_passes_through_gateway(revision, tmp_path):
    async with start_gatepost("examples/everything.py", "--log-level", "warning") as (_, origin):
        config = {"subscriptions": True, "upstreams": {"everything": {"url": origin + "/mcp", "prefix": ""}}}
        (tmp_path / "gateway.json").write_text(json.dumps(config))
        async with start_gatepost(tmp_path / "gateway.json", "--log-level", "warning") as (_, gateway_origin):
            await assert_conforms(gateway_origin + "/mcp", revision, tmp_path)
