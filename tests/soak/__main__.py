"""Entry point of `make soak`. Runs on loopback, with a timeout proportional to `--calls`."""

import argparse
import asyncio
import json
import tempfile
from pathlib import Path

import uvloop

from tests.soak.driver import run_soak

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--calls", type=int, default=1_000_000)
parser.add_argument("--callers", type=int, default=1000)
parser.add_argument("--seed", type=int, default=1)
options = parser.parse_args()
with tempfile.TemporaryDirectory() as output_directory:
    soak_coroutine = run_soak(options.calls, options.callers, Path(output_directory), options.seed)
    print(json.dumps(uvloop.run(asyncio.wait_for(soak_coroutine, 60 + options.calls / 200)), indent=2))
