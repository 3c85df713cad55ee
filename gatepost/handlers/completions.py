"""Completing an argument of a prompt or a resource template."""

from collections.abc import Iterable, Mapping
from functools import partial
from itertools import islice
from typing import Any

from gatepost.handlers.base import Handler
from gatepost.handlers.threads import call_function
from gatepost.protocol.messages import RpcCall
from gatepost.protocol.results import ResultSerializer
from gatepost.providers.context import Context

MAX_COMPLETION_VALUES = 100


class CompletionHandler(Handler):
    """Runs with the scopes and the timeout of its `owner`, and may use providers like any other handler."""

    def __init__(self, owner: Handler, sources: Mapping[str, Any], serializer: ResultSerializer) -> None:
        """`sources` maps each argument name to its values, or to a function that returns them."""
        self.name, self.key, self.scopes, self.timeout = owner.name, owner.key, owner.scopes, owner.timeout
        self._sources = sources
        self._serializer = serializer

    async def invoke(self, call: RpcCall, arguments: Mapping[str, Any], ctx: Context) -> Any:
        name, prefix = call.params["argument"]["name"], call.params["argument"]["value"]
        source = self._sources.get(name, ())
        if callable(source):
            other_arguments = (call.params.get("context") or {}).get("arguments") or {}
            return await call_function(partial(source, prefix, other_arguments, ctx), ctx)
        return (value for value in source if str(value).casefold().startswith(prefix.casefold()))

    def serialize(self, call: RpcCall, value: Iterable[object]) -> bytes:
        values = [str(item) for item in islice(value, MAX_COMPLETION_VALUES + 1)]
        completion = {"values": values[:MAX_COMPLETION_VALUES], "hasMore": len(values) > MAX_COMPLETION_VALUES}
        return self._serializer.serialize_result({"completion": completion}, call.version)
