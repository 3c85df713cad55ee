"""Sends mixed calls from many callers with injected faults, then audits the ledger."""

import asyncio
import json
import random
import sqlite3
from collections import Counter
from contextlib import closing

import httptools

from tests.gateway.upstreams import wait_until
from tests.support import (
    GATEPOST,
    LEGACY,
    MODERN,
    ROOT,
    URL,
    FakeIssuer,
    RawClient,
    await_with_timeout,
    build_headers,
    build_message,
    create_http_client,
    get_rsa_key,
    parse_events,
    read_line_containing,
    start_process,
)

CONNECTION_COUNT = 48
SCENARIO_WEIGHTS = {"succeeds": 50, "streams": 5, "runs in a thread": 3, "reads": 15, "races a disconnect": 5}
SCENARIO_WEIGHTS |= dict.fromkeys(
    ("tool fails", "provider fails", "commit fails", "times out", "is abandoned", "is cancelled"), 3
)
SCENARIO_WEIGHTS |= {"has a forged token": 1}
SCENARIO_TOOLS = {"runs in a thread": "write_in_thread", "times out": "write_with_timeout"}
COMMITTING_SCENARIOS = ("succeeds", "streams", "runs in a thread")


class Connection:
    """A minimal keep-alive HTTP client, fast enough for a million calls."""

    def __init__(self, port):
        self._port, self._writer = port, None

    async def send(self, body, headers):
        if self._writer is None:
            self._reader, self._writer = await asyncio.open_connection("127.0.0.1", self._port)
        content = json.dumps(body)
        fields = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._writer.write(
            f"POST /mcp HTTP/1.1\r\nhost: h\r\ncontent-length: {len(content)}\r\n{fields}\r\n{content}".encode()
        )
        self._parser, self._body, self._is_complete = httptools.HttpResponseParser(self), b"", False

    def on_body(self, chunk):
        self._body += chunk

    def on_message_complete(self):
        self._is_complete = True

    async def read_chunk(self):
        data = await await_with_timeout(self._reader.read(65536), 30)
        assert data, "The server closed the connection"
        self._parser.feed_data(data)

    async def read_reply(self):
        """Return the status code and the last JSON-RPC message."""
        while not self._is_complete:
            await self.read_chunk()
        text = self._body.decode()
        messages = [json.loads(text)] if text.startswith("{") else parse_events(text) or [{}]
        return self._parser.get_status_code(), messages[-1]

    def disconnect(self):
        if self._writer is not None:
            self._writer.close()
        self._writer = None


class SoakDriver:
    def __init__(self, issuer, client, caller_count, seed):
        self.issuer, self.client, self.caller_count, self.random = issuer, client, caller_count, random.Random(seed)
        self.port = int(client.origin.rpartition(":")[2])
        self.calls = []
        """The scenario and caller of each call, by call index."""
        self.forged_token = issuer.mint("unpublished")
        self.mint_tokens("one")

    def mint_tokens(self, key):
        self.tokens = [self.issuer.mint(key, sub=f"user{index}") for index in range(self.caller_count)]
        self.client.token = self.tokens[0]

    async def make_calls(self, count):
        end = len(self.calls) + count

        async def run_worker(session_id):
            connection, cancel_connection = Connection(self.port), Connection(self.port)
            while len(self.calls) < end:
                await self.make_call(connection, cancel_connection, session_id)
            connection.disconnect()
            cancel_connection.disconnect()

        await asyncio.gather(*map(run_worker, range(CONNECTION_COUNT)))

    async def make_call(self, connection, cancel_connection, session_id):
        [scenario], caller, index = (
            self.random.choices([*SCENARIO_WEIGHTS], SCENARIO_WEIGHTS.values()),
            self.random.randrange(self.caller_count),
            len(self.calls),
        )
        self.calls.append((scenario, caller))
        revision = LEGACY if scenario == "is cancelled" else self.random.choice([MODERN, LEGACY])
        params = {"uri": "soak://me"} if scenario == "reads" else {"name": SCENARIO_TOOLS.get(scenario, "write")}
        params["_meta"] = {"scenario": scenario, "call": index, "progressToken": 1}
        # All calls have the same request ID, so only the caller and session ID distinguish them.
        body = build_message("resources/read" if scenario == "reads" else "tools/call", params, revision)
        headers = build_headers(
            body, revision, self.forged_token if scenario == "has a forged token" else self.tokens[caller]
        )
        headers["mcp-session-id"] = session_id
        await connection.send(body, headers)
        if scenario in ("is abandoned", "races a disconnect"):
            await asyncio.sleep(self.random.random() * 0.03)
            return connection.disconnect()
        if scenario == "is cancelled":
            await connection.read_chunk()
            await cancel_connection.send(
                {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}, headers
            )
            assert (await cancel_connection.read_reply())[0] == 202
        status, reply = await connection.read_reply()
        result = reply.get("result", {})
        if scenario == "has a forged token":
            assert status in (401, 503)
        elif scenario == "is cancelled":
            assert (status, result) == (200, {})
        elif scenario in (*COMMITTING_SCENARIOS, "reads"):
            assert (
                result.get("contents" if scenario == "reads" else "content", [{}])[0].get("text")
                == f"user{caller} {index}"
            ), reply
        else:
            assert result["isError"], (scenario, reply)

    async def get_process_stats(self):
        return (await self.client.call("get_process_stats"))["structuredContent"]

    async def wait_until_idle(self, idle_stats):
        """Return the process stats once the task and socket counts are at most those of `idle_stats`."""

        async def is_idle():
            stats = await self.get_process_stats()
            return all(stats[name] <= idle_stats[name] for name in ("tasks", "sockets"))

        await wait_until(is_idle)
        return await self.get_process_stats()

    async def rotate_keys(self):
        self.issuer.keys.append(get_rsa_key("two").as_dict(private=False))
        self.mint_tokens("two")

        async def is_accepted():
            return (await self.client.post()).status_code == 200

        await wait_until(is_accepted)
        del self.issuer.keys[0]

    def audit_ledger(self, path):
        with closing(sqlite3.connect(path)) as ledger:
            rows = ledger.execute("SELECT call, subject FROM writes").fetchall()
            unbalanced_query = "SELECT call FROM steps GROUP BY call HAVING sum(step = 'set up') != 1 OR count(*) != 2"
            assert ledger.execute(unbalanced_query).fetchall() == []
            [(setup_count,)] = ledger.execute("SELECT count(DISTINCT call) FROM steps")
        stored = dict(rows)
        assert len(stored) == len(rows)
        for index, (scenario, caller) in enumerate(self.calls):
            allowed = (
                [f"user{caller}"]
                if scenario in COMMITTING_SCENARIOS
                else [None, f"user{caller}"]
                if scenario == "races a disconnect"
                else [None]
            )
            assert stored.get(index) in allowed, (index, scenario)
        return {"calls": Counter(scenario for scenario, _ in self.calls), "setups": setup_count, "writes": len(stored)}


async def run_soak(call_count, caller_count, output_directory, seed=1, key_refresh_interval=None):
    async with FakeIssuer().serve() as issuer, create_http_client() as http:
        env = {"LEDGER": str(output_directory / "ledger.db"), "GATEPOST_URL": URL, "GATEPOST_ISSUER": issuer.url}
        if key_refresh_interval is not None:
            env["KEY_REFRESH_INTERVAL"] = str(key_refresh_interval)
        command = [*GATEPOST, "serve", "tests.soak.service", "--port", 0, "--log-level", "error"]
        async with start_process(*command, env=env, cwd=ROOT) as child:
            driver = SoakDriver(
                issuer,
                RawClient(http, (await read_line_containing(child.stdout, "listening on")).split()[-1] + "/mcp"),
                caller_count,
                seed,
            )
            idle_stats = await driver.get_process_stats()
            await driver.make_calls(call_count // 4)
            await driver.rotate_keys()
            await driver.make_calls(call_count // 4)
            warm_stats = await driver.wait_until_idle(idle_stats)
            issuer.is_unavailable = True
            await driver.make_calls(call_count // 4)
            issuer.is_unavailable = False
            await driver.make_calls(call_count - len(driver.calls))
            final_stats = await driver.wait_until_idle(idle_stats)
            child.terminate()
            assert await await_with_timeout(child.communicate(), 20) == (b"", b"")
    # Half of the calls run between the two measurements, so this allows at most 1.25 objects per call.
    max_object_growth = min(5000, call_count * 5 // 8)
    assert final_stats["objects"] < warm_stats["objects"] + max_object_growth, (warm_stats, final_stats)
    assert final_stats["kilobytes"] < warm_stats["kilobytes"] * (1 + min(0.1, call_count / 80_000)), (
        warm_stats,
        final_stats,
    )
    return driver.audit_ledger(output_directory / "ledger.db") | {"warm": warm_stats, "final": final_stats}
