import json
from pathlib import Path

from tests.support import await_with_timeout, start_process

INTEROP_DIRECTORY = Path(__file__).parent


async def run_node_script(script, argument):
    """Run a script in this directory with one JSON argument, and parse the last line of its output as JSON."""
    async with start_process("node", INTEROP_DIRECTORY / script, json.dumps(argument)) as child:
        output, errors = await await_with_timeout(child.communicate(), 100)
    assert child.returncode == 0, (output + errors).decode()
    return json.loads(output.splitlines()[-1])
