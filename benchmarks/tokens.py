"""Uncached tokens: the CPU cost of verifying one, and the memory retained after 100,000."""

import asyncio
import statistics
import time
import tracemalloc

from benchmarks.harness import start_server
from benchmarks.reference import CALL
from gatepost import Identity
from gatepost.auth import AuthError
from gatepost.auth.verifiers.introspection_cache import IntrospectionCache

TOKEN_COUNT, BATCH_SIZE = 100_000, 20_000
MEMORY_RATIO_FLOOR = 0.95
"""Memory after the first batch divided by memory after the last: 1 if nothing grows."""


def run(runner):
    tokens = runner.mint_tokens(TOKEN_COUNT)
    costs, cached_costs, memory = ({"gatepost": [], "sdk": []} for _ in range(3))
    with start_server("gatepost", issuer=runner.issuer) as gatepost, start_server("sdk", issuer=runner.issuer) as sdk:
        for server in (gatepost, sdk):
            server.send(CALL, 0, runner.tokens[0]).raise_for_status()
        for first_id in range(0, TOKEN_COUNT, BATCH_SIZE):
            for server in (gatepost, sdk):
                costs[server.name].append(
                    server.measure_load(CALL, tokens[first_id : first_id + BATCH_SIZE], first_id=first_id)
                )
                cached_first_id = first_id + BATCH_SIZE - 1000
                cached_costs[server.name].append(
                    server.measure_load(CALL, tokens[cached_first_id : cached_first_id + 1000], 2, cached_first_id)
                )
                memory[server.name].append(server.rss_megabytes)
    runner.report("Call, new token, µs", {name: statistics.median(samples) for name, samples in costs.items()}, floor=1)
    verification_costs = {
        name: statistics.median(samples) - statistics.median(cached_costs[name]) for name, samples in costs.items()
    }
    runner.report("Of which the token, µs", verification_costs, floor=1)
    runner.report(
        "JWT cache, process MB",
        {"after 100,000": memory["gatepost"][-1], "after 20,000": memory["gatepost"][0]},
        MEMORY_RATIO_FLOOR,
    )
    runner.report("Look-up caches, MB", asyncio.run(fill_lookup_caches()), MEMORY_RATIO_FLOOR)


async def fill_lookup_caches():
    """The caches behind introspection and Clerk, in this process, with every second token inactive and no network."""

    async def introspect(token, resource):
        if int(token) % 2:
            raise AuthError("Not active")
        return Identity(subject=token, expires_at=time.time() + 3600)

    lookups, sizes = IntrospectionCache(introspect, max_failures=TOKEN_COUNT), {}
    tracemalloc.start()
    for number in range(1, TOKEN_COUNT + 1):
        await asyncio.gather(lookups.verify(str(number), "resource"), return_exceptions=True)
        if number in (TOKEN_COUNT // 2, TOKEN_COUNT):
            sizes = {f"after {number:,}": tracemalloc.get_traced_memory()[0] / 2**20} | sizes
    tracemalloc.stop()
    return sizes
