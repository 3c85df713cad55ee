"""Recording a dispatched request in the log, the metrics and a trace."""

from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from time import perf_counter

from gatepost.auth.errors import MissingScopeError
from gatepost.protocol.messages import RpcCall
from gatepost.protocol.replies import Reply
from gatepost.providers.scope import RequestScope
from gatepost.telemetry.observer import Observer, TimedStep
from gatepost.telemetry.records import CallRecord

_TRACE_FIELDS = ("traceparent", "tracestate")
_NO_STEP = nullcontext()


async def observe_call(
    observer: Observer, dispatch: Callable[[], Awaitable[Reply | None]], call: RpcCall, scope: RequestScope
) -> Reply | None:
    start_time, outcome = perf_counter(), "error"
    step = TimedStep(observer, "call", call.method, _get_trace_fields(call, scope)) if observer.tracer else None
    try:
        with step or _NO_STEP:
            reply = await dispatch()
        outcome = "cancelled" if reply is None else reply.outcome
        return reply
    except MissingScopeError:
        outcome = "insufficient_scope"
        raise
    except BaseException:
        outcome = "cancelled" if scope.signal.cancelled else outcome
        raise
    finally:
        seconds, handler_name = perf_counter() - start_time, scope.handler_name or ""
        # Never a resource's URI, which contains arguments.
        name = handler_name or str(call.params.get("name", ""))[:100] or None
        if outcome in ("insufficient_scope", "rate_limited"):
            observer.record_rejection(outcome, scope.identity, call.id, call.method, name, seconds=seconds)
        else:
            observer.record_call(CallRecord(outcome, seconds, scope.identity, call.id, call.method, name), handler_name)
        if step is not None and step.span is not None:
            step.span.update_name(f"{call.method} {handler_name}".strip())
            step.span.set_attributes({"mcp.method.name": call.method, "mcp.protocol.version": call.version.name})
            step.end(outcome)


def _get_trace_fields(call: RpcCall, scope: RequestScope) -> dict[str, str]:
    """Return the trace context from `_meta`, or else from the HTTP headers."""
    fields = call.params.get("_meta") or {}
    if "traceparent" not in fields:
        fields = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope.http.get("headers", ())}
    return {name: fields[name] for name in _TRACE_FIELDS if isinstance(fields.get(name), str)}
