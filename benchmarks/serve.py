"""Runs one benchmarked server. All use the same uvicorn settings, and the `gc` settings of `gatepost serve`."""

import gc
import json
import socket
import sys
from importlib import import_module

import uvicorn

if __name__ == "__main__":
    name, options, descriptor = sys.argv[1:]
    module, options = import_module(f"benchmarks.apps.{name}"), json.loads(options)
    app = module.build_server(**options) if descriptor == "stdio" else module.create_app(**options)
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000, 10, 10)
    if descriptor == "stdio":
        sys.exit(module.serve_stdio(app))
    config = uvicorn.Config(
        app, loop="uvloop", http="httptools", ws="none", log_level="error", access_log=False, proxy_headers=False
    )
    uvicorn.Server(config).run([socket.socket(fileno=int(descriptor))])
