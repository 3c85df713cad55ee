"""Random provider graphs, with delays, failures, cycles and cancellation."""

import asyncio
from dataclasses import dataclass

from hypothesis import given, settings
from hypothesis import strategies as st

from gatepost import CancelSignal, Context, RequestCancelled, Server, provider, tool
from tests.support import await_with_timeout, build_call_message

PROVIDER_COUNT = 7
LOOP_ITERATIONS = st.integers(0, 4)
RARELY_TRUE = st.sampled_from([False] * 11 + [True])


@dataclass
class Node:
    dependencies: list
    is_concurrent: bool
    has_zero_timeout: bool
    is_generator: bool
    delay: int
    suppresses_cancellation: bool
    fails_setup: bool
    fails_commit: bool
    suppresses_errors: bool


# The fields of `Node` after `dependencies`.
NODE_OPTIONS = st.tuples(
    st.booleans(), RARELY_TRUE, st.sampled_from([True, True, False]), LOOP_ITERATIONS, *[RARELY_TRUE] * 4
)


def create_graph_strategy(is_cyclic):
    """Return a strategy for `PROVIDER_COUNT` provider nodes, followed by the tool's node."""
    nodes = []
    for index in range(PROVIDER_COUNT + 1):
        candidates = range(PROVIDER_COUNT if is_cyclic else index)
        min_size = 1 if index == PROVIDER_COUNT else 0
        dependencies = (
            st.lists(st.sampled_from(candidates), min_size=min_size, max_size=3) if index or is_cyclic else st.just([])
        )
        nodes.append(st.tuples(dependencies, NODE_OPTIONS).map(lambda fields: Node(fields[0], *fields[1])))
    return st.tuples(*nodes)


async def yield_to_loop(iteration_count):
    for _ in range(iteration_count):
        await asyncio.sleep(0)


async def run_graph(nodes, cancel_after, cancel_task):
    log, providers = [], []

    async def run_node(node, ctx):
        try:
            await yield_to_loop(node.delay)
        except asyncio.CancelledError:
            if not node.suppresses_cancellation:
                raise
        if node.has_zero_timeout:
            for index in node.dependencies:
                try:
                    async with asyncio.timeout(0):
                        await providers[index].use(ctx)
                except TimeoutError:
                    pass
        elif node.is_concurrent:
            await asyncio.gather(*(providers[index].use(ctx) for index in node.dependencies))
        else:
            for index in node.dependencies:
                await providers[index].use(ctx)
        if node.fails_setup:
            raise OSError("setup")

    def create_provider(index, node):
        async def resolve_value(ctx):
            log.append(("start", index))
            await run_node(node, ctx)

        async def generate_value(ctx):
            await resolve_value(ctx)
            log.append(("open", index))
            task = asyncio.current_task()
            try:
                yield
            except Exception as error:
                await yield_to_loop(node.delay)
                log.append(("cancelled" if isinstance(error, RequestCancelled) else "rollback", index))
                if not node.suppresses_errors:
                    raise
            else:
                await yield_to_loop(node.delay)
                log.append(("failed commit" if node.fails_commit else "commit", index))
                if node.fails_commit:
                    raise OSError("commit")
            finally:
                log.append(("closed" if task is asyncio.current_task() else "wrong task", index))

        return provider(generate_value if node.is_generator else resolve_value, name=str(index))

    @tool
    async def run(ctx: Context) -> str:
        await run_node(nodes[-1], ctx)
        log.append(("returned", ctx.signal.cancelled))
        return "done"

    providers += [create_provider(index, node) for index, node in enumerate(nodes[:-1])]
    server, signal = Server("s", tools=[run], providers=providers, on_error=lambda *_: None), CancelSignal()
    asyncio.get_running_loop().set_exception_handler(lambda loop, details: log.append(("loop error", details)))
    call = asyncio.create_task(server.handle(build_call_message("run"), signal=signal))
    if cancel_after is not None:
        await yield_to_loop(cancel_after)
        (call if cancel_task else signal).cancel()
    await await_with_timeout(asyncio.wait([call]))
    log_at_reply = list(log)
    await yield_to_loop(20)
    assert log == log_at_reply, "a provider ran after the response"
    assert asyncio.all_tasks() == {asyncio.current_task()}
    return log, "interrupted" if call.cancelled() else call.result()


CANCEL_AFTER = st.none() | st.integers(0, 40)


@settings(max_examples=400)
@given(create_graph_strategy(is_cyclic=False), CANCEL_AFTER, st.booleans())
def test_acyclic_graph_preserves_teardown_invariants(nodes, cancel_after, cancel_task):
    assert_teardown_invariants(nodes, cancel_after, cancel_task)


@settings(max_examples=200)
@given(create_graph_strategy(is_cyclic=True), CANCEL_AFTER, st.booleans())
def test_cyclic_graph_preserves_teardown_invariants(nodes, cancel_after, cancel_task):
    assert_teardown_invariants(nodes, cancel_after, cancel_task)


def assert_teardown_invariants(nodes, cancel_after, cancel_task):
    log, reply = asyncio.run(run_graph(nodes, cancel_after, cancel_task))

    def get_logged_values(*kinds):
        return [index for kind, index in log if kind in kinds]

    assert len(get_logged_values("start")) == len(set(get_logged_values("start"))), "a provider was resolved twice"
    assert sorted(get_logged_values("closed")) == sorted(get_logged_values("open")), (
        "a provider was not torn down once, in its task"
    )
    assert not get_logged_values("loop error")
    outcomes = [kind for kind, _ in log if kind in ("commit", "failed commit", "rollback")]
    first_failure_index = next((index for index, kind in enumerate(outcomes) if kind != "commit"), len(outcomes))
    assert set(outcomes[first_failure_index + 1 :]) <= {"rollback"}, "a commit followed a failure"
    if "commit" in outcomes:
        assert get_logged_values("returned") == [False]
    teardown_order = get_logged_values("commit", "failed commit", "rollback")
    assert teardown_order == [index for index in reversed(get_logged_values("open")) if index in teardown_order]
    if reply is None:
        assert cancel_after is not None and not outcomes
    elif reply != "interrupted":
        succeeded = get_logged_values("returned") == [False] and "failed commit" not in outcomes
        assert reply["result"]["isError"] is not succeeded
        assert not succeeded or set(outcomes) <= {"commit"}
