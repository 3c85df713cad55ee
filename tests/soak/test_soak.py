from tests.soak.driver import SCENARIO_WEIGHTS, run_soak


async def test_short_soak_passes_audit(tmp_path):
    report = await run_soak(3200, 100, tmp_path, key_refresh_interval=0.2)
    assert report["calls"].keys() == SCENARIO_WEIGHTS.keys() and report["setups"] > report["writes"] > 1600
