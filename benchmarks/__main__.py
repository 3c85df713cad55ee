"""`make bench`. Prints measurements and their ratios, and fails if a ratio is below its floor."""

import argparse
import compileall
import shutil
import statistics
import sys
from dataclasses import replace
from importlib import import_module

import gatepost
from benchmarks.apps.common import URL
from benchmarks.harness import UnexpectedResponseError
from benchmarks.publish import Row, publish
from gatepost.testing import DevIssuer

SUITES = ["reference", "wide", "interfaces", "tokens", "gateway", "production"]


class BenchmarkRunner:
    def __init__(self, issuer, options):
        self._issuer, self.issuer, self.rounds, self.seconds = issuer, issuer.url, options.rounds, options.seconds
        self.tokens = self.mint_tokens(1000)
        self.rows = {}
        self.suite = None

    def mint_tokens(self, count):
        return [
            self._issuer.mint(f"user{index}", audience=URL, scopes="notes", expires_in=86400) for index in range(count)
        ]

    def measure_medians(self, servers, measure, rounds=None):
        """Measure interleaved rounds after a warm-up round. A baseline with an unexpected response is excluded."""
        measurements = {server: [] for server in servers}
        for _ in range((rounds or self.rounds) + 1):
            for server in list(measurements):
                try:
                    measurements[server].append(measure(server))
                except UnexpectedResponseError as error:
                    if server is servers[0]:
                        raise
                    print(f"  {error}")
                    del measurements[server]
        return {
            getattr(server, "name", server): statistics.median(samples[1:]) for server, samples in measurements.items()
        }

    def measure_cpu_costs(self, servers, request, rounds=None):
        def measure(server):
            effective_request = (
                replace(request, marker='"result"', marker_count=1) if server.name == "bare" else request
            )
            return server.measure_load(effective_request, self.tokens, self.seconds)

        return self.measure_medians(servers, measure, rounds)

    def report(self, title, measurements, floor=None, baselines=None):
        """Lower is better. The ratio is the lowest of `baselines`, or else the second value, divided by the first."""
        gatepost_value, *other_values = measurements.values()
        baseline_values = (
            [measurements[name] for name in baselines if name in measurements] if baselines else other_values[:1]
        )
        row = Row(title, measurements, min(baseline_values) / gatepost_value if baseline_values else None, floor)
        self.rows.setdefault(self.suite, []).append(row)
        print(row, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", action="append", choices=SUITES)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=int, default=1)
    parser.add_argument("--publish", action="store_true", help="write the results into docs/benchmarks.md")
    options = parser.parse_args()
    if not (shutil.which("wrk") and shutil.which("node")):
        sys.exit("The benchmarks need wrk (apt-get install wrk) and Node")
    compileall.compile_dir(gatepost.__path__[0], quiet=1)  # as pip has done for the baselines
    with DevIssuer() as issuer:
        runner = BenchmarkRunner(issuer, options)
        for runner.suite in options.suite or SUITES:
            import_module(f"benchmarks.{runner.suite}").run(runner)
    if options.publish:
        publish(runner.rows)
    failed_titles = [row.title for rows in runner.rows.values() for row in rows if row.is_below_floor]
    sys.exit(f"Below the floor: {'; '.join(failed_titles)}" if failed_titles else 0)


main()
