import sys

import pytest

from tests.support import ROOT, run_command


@pytest.mark.parametrize("target", ["headers", "session_id", "arguments", "settings"])
async def test_seeded_fuzz_run_finds_no_failure(target, tmp_path):
    options = ["-atheris_runs=3000", "-seed=1", "-len_control=0", "-max_len=400", f"-artifact_prefix={tmp_path}/"]
    exit_code, output = await run_command(sys.executable, "-m", "tests.fuzz", target, *options, cwd=ROOT)
    assert exit_code == 0 and "Done 3000" in output, output[-3000:]
