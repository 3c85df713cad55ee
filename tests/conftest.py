import gc
import logging
import time
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

from gatepost.testing import DevIssuer
from tests.support import LEGACY, MODERN, FakeIssuer

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Exclude modules and test items from garbage collection, so that a full collection scans only the tests' data."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=[MODERN, LEGACY])
def revision(request):
    return request.param


@pytest.fixture(scope="session")
def issuer():
    with DevIssuer() as running_issuer:
        yield running_issuer


@pytest.fixture
async def fake_issuer():
    async with FakeIssuer().serve() as running_issuer:
        yield running_issuer


@pytest.fixture
def assert_no_warnings(caplog):
    """Fails the test if a record of level WARNING or higher is logged."""
    yield
    assert [record for record in caplog.get_records("call") if record.levelno >= logging.WARNING] == []


@pytest.fixture
def advance_clock(monkeypatch):
    """`advance_clock(seconds)` advances the clock of token verification. The event loop's clock is unchanged."""
    offset = 0

    def advance(seconds):
        nonlocal offset
        offset += seconds

    shifted_time = SimpleNamespace(time=lambda: time.time() + offset, monotonic=lambda: time.monotonic() + offset)
    for module in ("verifiers.key_set", "claims", "verifiers.introspection_cache"):
        monkeypatch.setattr(f"gatepost.auth.{module}.time", shifted_time)
    return advance
