"""A stdio upstream for tests of process management. It imports only the standard library, so it starts quickly."""

import json
import os
import sys

TOOLS = {
    "get_pid": os.getpid,
    "list_environment": lambda: sorted(os.environ),
    "crash": lambda: os._exit(1),
    "export": lambda row_count: [{}] * row_count,
}


def call_tool(params):
    value = TOOLS[params["name"]](**params.get("arguments", {}))
    return {"content": [{"type": "text", "text": json.dumps(value)}], "structuredContent": {"result": value}}


HANDLERS = {
    "initialize": lambda params: {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}},
    "tools/list": lambda params: {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in TOOLS]},
    "tools/call": call_tool,
}

if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            result = HANDLERS[request["method"]](request.get("params"))
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
