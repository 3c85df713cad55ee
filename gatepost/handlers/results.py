"""Validating a handler's return value, and serializing it as an MCP result."""

import base64
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, Literal, get_args, get_origin

import mcp_types as types
from mcp.server.caching import CacheHint, apply_cache_hint
from mcp.server.mcpserver import Audio, Image
from mcp_types.methods import serialize_server_result
from pydantic import BaseModel, ConfigDict, TypeAdapter
from pydantic_core import PydanticSerializationError, SchemaValidator, core_schema, to_json

from gatepost.handlers.annotations import get_union_members, iter_classes
from gatepost.handlers.schemas.conformance import create_conformance_check
from gatepost.handlers.schemas.core_schemas import CoreNode, get_core_schema, iter_nodes, map_children, wrap_node
from gatepost.handlers.schemas.json_schema import Schema, generate_json_schema, get_json_types
from gatepost.handlers.schemas.output_schema import generate_output_schema
from gatepost.handlers.schemas.serialization import TypedSerializer, dump_protocol_model, dump_untyped
from gatepost.protocol.messages import RpcCall
from gatepost.protocol.results import ResultSerializer, ToolResultError
from gatepost.protocol.versions import ProtocolVersion
from gatepost.utils.encoding import encode_json, replace_surrogates

_CONTENT_TYPES = (*get_args(types.ContentBlock), Image, Audio)
_RESOURCE_CONTENTS_TYPES = (types.TextResourceContents, types.BlobResourceContents)
_PROTOCOL_TYPES = (*_CONTENT_TYPES, *_RESOURCE_CONTENTS_TYPES, types.Result, types.PromptMessage)
_STRING_CONSTRAINTS = {"pattern", "min_length", "max_length", "strip_whitespace", "to_lower", "to_upper"}


class ReturnType:
    """The validator, serializer and output schema of a handler's return annotation."""

    def __init__(self, annotation: Any) -> None:
        self.is_content = any(issubclass(cls, _PROTOCOL_TYPES) for cls in iter_classes(annotation))
        self.is_data = annotation not in (Any, object) and not self.is_content
        self.is_text = all(map(_is_text, get_union_members(annotation)))
        self.dump: Callable[[Any], bytes] = dump_untyped
        self.check_conformance: Callable[[Any, bytes], None] | None = None
        """Checks the output of `dump`. Set by `output_schema`, if validation alone does not imply conformance."""
        if self.is_data:
            self.adapter: TypeAdapter[Any] = TypeAdapter(annotation)
            self._serializer = TypedSerializer(self.adapter)
            self.dump = self._serializer.dump
        else:  # wrapped in a list, since pydantic rejects `config` for a model, and `Image` and `Audio` require it
            self.adapter = TypeAdapter(list[annotation], config=ConfigDict(arbitrary_types_allowed=True))
        schema: Any = get_core_schema(self.adapter)
        self._validator = self.adapter.validator
        if self.is_data and any(map(_is_constrained_string, iter_nodes(schema))):
            self._validator = SchemaValidator(_accept_surrogates(schema), _use_prebuilt=False)

    def validate(self, value: Any) -> Any:
        if self.is_data:
            return self._validator.validate_python(value, by_name=True)
        return self._validator.validate_python([value])[0]

    @cached_property
    def output_schema(self) -> tuple[Schema | None, bool]:
        """The schema of a tool's structured content, and whether the value is wrapped in `{"result": ...}`."""
        if not self.is_data or self.is_text:
            return None, False
        schema = generate_output_schema(self._serializer.schema)
        self.check_conformance = create_conformance_check(schema, get_core_schema(self.adapter))
        # A model with an unannotated serializer admits any value. One that is not an object is wrapped at run time.
        declared_schema = (
            schema
            if get_json_types(schema, schema)
            else generate_json_schema(get_core_schema(self.adapter), "serialization")
        )
        if get_json_types(declared_schema, declared_schema) == {"object"}:
            return {**schema, "type": "object"}, False
        definitions = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
        return {"type": "object", "properties": {"result": schema}, "required": ["result"], **definitions}, True


_get_class_return_type = lru_cache(maxsize=256)(ReturnType)


def get_return_type(annotation: Any) -> ReturnType:
    """Return a `ReturnType`, cached for a class. Unions are not cached, since equal ones can differ in order."""
    return _get_class_return_type(annotation) if isinstance(annotation, type) else ReturnType(annotation)


def serialize_tool_result(
    value: Any, return_type: ReturnType, is_wrapped: bool, serializer: ResultSerializer, version: ProtocolVersion
) -> bytes:
    value = return_type.validate(value)
    if not return_type.is_data:
        items = _get_items(value)
        if any(isinstance(item, _CONTENT_TYPES) for item in items) or (not items and return_type.is_content):
            value = types.CallToolResult(content=[_create_content_block(item) for item in items])
        if isinstance(value, types.CallToolResult):
            result = _serialize_model("tools/call", value, serializer, version)
            if value.is_error:
                raise ToolResultError(result)
            return result
    if isinstance(value, str) and not is_wrapped:
        return serializer.serialize_text(value, version, is_error=False)
    data = return_type.dump(value)
    if return_type.check_conformance is not None:
        return_type.check_conformance(value, data)
    if is_wrapped or not data.startswith(b"{"):
        data = b"".join((b'{"result":', data, b"}"))
    return serializer.serialize_structured(
        encode_json(value) if isinstance(value, str) else to_json(data), data, version
    )


def serialize_resource_result(
    value: Any, return_type: ReturnType, mime_type: str | None, ttl: float, serializer: ResultSerializer, call: RpcCall
) -> bytes:
    value, cache_hints = return_type.validate(value), serializer.get_cache_hints(ttl, call.version)
    items = _get_items(value)
    if not return_type.is_data and items and all(isinstance(item, _RESOURCE_CONTENTS_TYPES) for item in items):
        value = types.ReadResourceResult(contents=list(items))
    if isinstance(value, types.ReadResourceResult):
        value = apply_cache_hint(value, CacheHint(*cache_hints.values())) if cache_hints else value
        return _serialize_model("resources/read", value, serializer, call.version)
    if isinstance(value, str):
        contents = {"mimeType": mime_type or "text/plain", "text": value}
    elif isinstance(value, (bytes, bytearray)):
        contents = {"mimeType": mime_type or "application/octet-stream", "blob": base64.b64encode(value).decode()}
    else:
        contents = {"mimeType": mime_type or "application/json", "text": return_type.dump(value).decode()}
    result = {"contents": [{"uri": call.params["uri"], **contents}], **cache_hints}
    return serializer.serialize_result(result, call.version)


def serialize_prompt_result(
    value: Any, return_type: ReturnType, description: str | None, serializer: ResultSerializer, version: ProtocolVersion
) -> bytes:
    value = return_type.validate(value)
    if not isinstance(value, types.GetPromptResult):
        value = types.GetPromptResult(
            description=description, messages=[_create_prompt_message(item) for item in _get_items(value)]
        )
    return _serialize_model("prompts/get", value, serializer, version)


def _serialize_model(method: str, model: BaseModel, serializer: ResultSerializer, version: ProtocolVersion) -> bytes:
    try:
        result = serialize_server_result(method, version.name, dump_protocol_model(model, is_retry=False))
    except ValueError, PydanticSerializationError:  # any error other than a lone surrogate is raised again
        result = serialize_server_result(method, version.name, dump_protocol_model(model, is_retry=True))
    return serializer.serialize_result(result, version)


def _get_items(value: Any) -> Sequence[Any]:
    return value if isinstance(value, (list, tuple)) else [value]


def _create_content_block(item: Any) -> types.ContentBlock:
    if isinstance(item, Image):
        return item.to_image_content()
    if isinstance(item, Audio):
        return item.to_audio_content()
    if isinstance(item, types.ContentBlock):
        return item
    return types.TextContent(text=item if isinstance(item, str) else dump_untyped(item).decode())


def _create_prompt_message(item: Any) -> types.PromptMessage:
    if isinstance(item, types.PromptMessage):
        return item
    if isinstance(item, Mapping) and item.keys() == {"role", "content"}:
        content = item["content"] if isinstance(item["content"], Mapping) else _create_content_block(item["content"])
        return types.PromptMessage.model_validate({"role": item["role"], "content": content})
    return types.PromptMessage(role="user", content=_create_content_block(item))


def _is_constrained_string(node: CoreNode) -> bool:
    return node.get("type") == "str" and not _STRING_CONSTRAINTS.isdisjoint(node)


def _accept_surrogates(node: CoreNode) -> Any:
    """A constrained string rejects a lone surrogate, so validate it after replacement."""
    if _is_constrained_string(node):
        return wrap_node(node, partial(core_schema.no_info_before_validator_function, replace_surrogates))
    return map_children(node, _accept_surrogates)


def _is_text(annotation: Any) -> bool:
    if get_origin(annotation) is Literal:
        return all(isinstance(value, str) for value in get_args(annotation))
    return getattr(annotation, "__supertype__", annotation) is str
