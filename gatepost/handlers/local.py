"""The handlers of decorated functions."""

import inspect
import re
from collections.abc import Awaitable, Callable, Collection, Mapping
from functools import partial
from typing import Any

import mcp_types as types
from mcp.server.mcpserver.resources.templates import ResourceSecurity
from mcp.shared.inbound import find_invalid_x_mcp_header, x_mcp_header_map
from mcp.shared.uri_template import UriTemplate
from pydantic.errors import PydanticUserError

from gatepost.handlers.arguments import UNBOUND_METHOD_MESSAGE, Arguments, InvalidArgumentsError
from gatepost.handlers.base import Handler, ItemHandler
from gatepost.handlers.callables import is_async_callable
from gatepost.handlers.completions import CompletionHandler
from gatepost.handlers.definitions import Definition, resolve_definition
from gatepost.handlers.results import (
    get_return_type,
    serialize_prompt_result,
    serialize_resource_result,
    serialize_tool_result,
)
from gatepost.handlers.threads import call_function
from gatepost.protocol.item_kinds import serialize_list_item
from gatepost.protocol.messages import RpcCall
from gatepost.protocol.results import ResultSerializer
from gatepost.protocol.versions import ProtocolVersion
from gatepost.providers.context import Context
from gatepost.storage.rate_counter import parse_rates
from gatepost.utils.sequences import to_list

_LISTED_OPTIONS = ("title", "icons", "annotations", "meta")


class LocalHandler(ItemHandler):
    has_local_effects = True
    _list_model: Any

    def __init__(
        self, definition: Definition[..., Any], serializer: ResultSerializer, ignored_arguments: Collection[str]
    ) -> None:
        function, options = definition.function, definition.options
        if _is_generator(function):
            raise TypeError("it is a generator function; a handler must return its result, not yield it")
        if not callable(function):
            raise TypeError(UNBOUND_METHOD_MESSAGE)
        self.kind = definition.kind
        self.name = self.key = definition.name
        self.scopes, self.allow, self.timeout = definition.scopes, definition.allow, definition.timeout
        self.rates = parse_rates(options.get("rate_limit"))
        self._list_items: dict[ProtocolVersion, dict[str, Any]] = {}
        self._function = function
        self._serializer = serializer
        self._is_async = is_async_callable(function)
        is_tool = definition.kind == "tool"
        ignored = [*ignored_arguments, *to_list(options.get("ignore_arguments", ()))] if is_tool else []
        self._arguments = Arguments(function, ignored, is_tool=is_tool)
        self.item_sizes = self._arguments.item_sizes
        self._return_type = get_return_type(self._arguments.return_annotation)
        self._list_fields: dict[str, Any] = {name: options[name] for name in _LISTED_OPTIONS if name in options}
        self._list_fields |= {"name": definition.name, "description": definition.description}
        parameters, completers = self._arguments.properties, options.get("complete", {})
        if unknown_names := completers.keys() - parameters.keys():
            raise ValueError(f"complete= has the key {min(unknown_names)!r}, but the function has no such parameter")
        self._completion_sources = {name: schema["enum"] for name, schema in parameters.items() if "enum" in schema}
        for name, source in completers.items():
            self._completion_sources[name] = source if callable(source) else to_list(source)
        self._configure(definition)

    def _configure(self, definition: Definition[..., Any]) -> None:
        """Validate the options that are specific to the kind, and set `_list_model`."""
        raise NotImplementedError

    def get_list_item(self, version: ProtocolVersion) -> dict[str, Any]:
        if version not in self._list_items:
            item = self._list_model.model_dump(mode="json", by_alias=True, exclude_none=True)
            self._list_items[version] = serialize_list_item(self.kind, version, item)
        return self._list_items[version]

    def get_completion_handler(self) -> Handler:
        return CompletionHandler(self, self._completion_sources, self._serializer)

    def validate(self, raw_arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        return self._arguments.parse(raw_arguments)

    def invoke(self, call: RpcCall, arguments: Mapping[str, Any], ctx: Context) -> Awaitable[Any]:
        for name in self._arguments.context_names:
            arguments = {**arguments, name: ctx}
        if self._is_async:
            coroutine: Awaitable[Any] = self._function(**arguments)
            return coroutine
        return call_function(partial(self._function, **arguments), ctx)


class ToolHandler(LocalHandler):
    def _configure(self, definition: Definition[..., Any]) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_./-]{1,128}", self.name):
            raise ValueError(f"name must be 1 to 128 letters, digits, '_', '-', '.' or '/', got {self.name!r}")
        input_schema = self._arguments.schema
        if problem := find_invalid_x_mcp_header(input_schema):
            raise ValueError(problem)
        self.mirrored_schema = input_schema if x_mcp_header_map(input_schema) else None
        output_schema, self._is_wrapped = self._return_type.output_schema
        self._list_model = types.Tool(**self._list_fields, input_schema=input_schema, output_schema=output_schema)

    def serialize(self, call: RpcCall, value: Any) -> bytes:
        return serialize_tool_result(value, self._return_type, self._is_wrapped, self._serializer, call.version)


class PromptHandler(LocalHandler):
    def _configure(self, definition: Definition[..., Any]) -> None:
        required = self._arguments.required
        arguments = [
            types.PromptArgument(name=name, description=schema.get("description"), required=name in required)
            for name, schema in self._arguments.properties.items()
        ]
        self._list_model = types.Prompt(**self._list_fields, arguments=arguments)

    def serialize(self, call: RpcCall, value: Any) -> bytes:
        description = self._list_model.description
        return serialize_prompt_result(value, self._return_type, description, self._serializer, call.version)


class ResourceHandler(LocalHandler):
    def _configure(self, definition: Definition[..., Any]) -> None:
        parameters, required = self._arguments.properties, self._arguments.required
        self.key = definition.uri or "/".join([f"resource://{self.name}", *(f"{{{name}}}" for name in parameters)])
        if not re.match(r"[A-Za-z][A-Za-z0-9+.-]*:", self.key):
            raise ValueError(f"its URI {self.key!r} needs a scheme, as in notes://recent")
        template = UriTemplate.parse(self.key)
        if unknown_names := set(template.variable_names) - parameters.keys():
            raise ValueError(f"its URI has the variable {min(unknown_names)!r}, but the function has no such parameter")
        if unbound_names := set(required) - (set(template.variable_names) - template.query_variable_names):
            raise ValueError(f"its parameter {min(unbound_names)!r} needs a default, or a variable in the URI's path")
        self._security = ResourceSecurity(exempt_params=set(to_list(definition.options.get("unchecked", ()))))
        self._mime_type = definition.options.get("mime_type")
        self._cache_ttl = definition.options.get("cache_ttl", 0)
        if not self._cache_ttl >= 0:
            raise ValueError(f"cache_ttl must be >= 0, got {self._cache_ttl}")
        fields = {**self._list_fields, "mime_type": self._mime_type}
        if template.variable_names:
            self.kind = "template"
            self._set_template(template)
            self._list_model = types.ResourceTemplate(**fields, uri_template=self.key)
        else:
            self._list_model = types.Resource(**fields, uri=self.key)

    def validate(self, raw_arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        if raw_arguments and (name := self._security.validate(raw_arguments)):
            raise InvalidArgumentsError(
                [f"{name}: must not be an absolute path, escape its directory with '..' or contain a null byte"]
            )
        return super().validate(raw_arguments)

    def serialize(self, call: RpcCall, value: Any) -> bytes:
        return serialize_resource_result(
            value, self._return_type, self._mime_type, self._cache_ttl, self._serializer, call
        )


_HANDLER_TYPES: dict[str, Callable[..., LocalHandler]] = {
    "tool": ToolHandler,
    "resource": ResourceHandler,
    "prompt": PromptHandler,
}


def create_local_handler(
    decorated: Callable[..., Any], kind: str | None, serializer: ResultSerializer, ignored_arguments: Collection[str]
) -> LocalHandler:
    """`kind` is the decorator that `decorated` must have, or `None` for any."""
    definition = resolve_definition(decorated)
    kind = kind or (definition.kind if definition else "tool")
    if definition is not None and definition.kind != kind:
        raise TypeError(f"{definition!r} is not decorated with @{kind}; list it in {definition.kind}s=[...]")
    if definition is None:
        raise TypeError(
            f"{decorated!r} is registered as a {kind}, but is not decorated with @{kind}. "
            f"If another decorator is above @{kind}, move it below, or apply functools.wraps to its wrapper"
        )
    try:
        return _HANDLER_TYPES[kind](definition, serializer, ignored_arguments)
    except (TypeError, ValueError, NameError, PydanticUserError) as error:
        error_type = ValueError if isinstance(error, ValueError) else TypeError
        raise error_type(f"The {kind} {definition.name!r} cannot be served: {error}") from error


def _is_generator(function: Any) -> bool:
    while issubclass(type(inner := getattr(function, "__func__", function)), Definition):  # through method descriptors
        function = inner.function
    return inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner)
