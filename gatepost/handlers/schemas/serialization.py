"""Serializing a result to JSON, with base64 for bytes and U+FFFD for lone surrogates."""

import base64
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, lru_cache, partial
from operator import attrgetter
from pathlib import PurePath
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic_core import (
    PydanticSerializationError,
    PydanticSerializationUnexpectedValue,
    SchemaSerializer,
    SchemaValidator,
    core_schema,
    from_json,
)

from gatepost.handlers.schemas.core_schemas import (
    RECORD_TYPES,
    CoreNode,
    find_reachable_refs,
    get_core_schema,
    iter_nodes,
    map_children,
    wrap_node,
)
from gatepost.utils.encoding import ANY_SERIALIZER, encode_json, replace_surrogates

_BINARY_TYPES = (bytes, bytearray, memoryview)
_JSON_DATA_TYPES = frozenset({"any", "list", "dict", "str", "int", "float", "bool", "none", "nullable", "union"})
_INFERENCE_SETTINGS = ("ser_json_timedelta", "ser_json_temporal", "ser_json_inf_nan", "ser_json_bytes")
_replace_surrogates = partial(replace_surrogates, requires_unique_keys=True)
_CONSUMED_ITERATOR_MESSAGE = "The result has an iterator that may be consumed already; return a list instead"
_BASE64_STRING = core_schema.str_schema(metadata={"pydantic_js_updates": {"contentEncoding": "base64"}})


class _Delegated:
    """Makes pydantic's type inference serialize `value` with `serializer`, under the options of the current dump."""

    __slots__ = ("__pydantic_serializer__", "value")

    def __init__(self, serializer: SchemaSerializer, value: Any) -> None:
        self.__pydantic_serializer__, self.value = serializer, value


def dump_untyped(value: Any) -> bytes:
    """Serialize a value that has no declared type, each part by its runtime type."""
    value = normalize_untyped(value)
    try:
        return ANY_SERIALIZER.to_json(value, by_alias=True, warnings="error")
    except PydanticSerializationError:
        pass  # any error other than a lone surrogate is raised again below
    return _dump_with_replacement(ANY_SERIALIZER, _normalize_on_retry(value))


def dump_protocol_model(model: BaseModel, *, is_retry: bool) -> Any:
    """Convert an SDK model to JSON data, omitting `None` fields. `is_retry` replaces lone surrogates."""
    return _get_class_serializer(type(model)).dump_without_none(model, is_retry=is_retry)


def _dump_with_replacement(serializer: SchemaSerializer, value: Any) -> bytes:
    return encode_json(_replace_surrogates(serializer.to_python(value, mode="json", by_alias=True, warnings="error")))


class TypedSerializer:
    """Serializes values of one declared type, from a modified copy of its core schema."""

    def __init__(self, adapter: TypeAdapter[Any]) -> None:
        self._original_schema = get_core_schema(adapter)
        self._is_modified = False
        self.schema = self._transform(self._original_schema, {}, is_retry=False)
        """The core schema that describes what `dump` writes."""
        self._serializer = _build_serializer(self.schema) if self._is_modified else adapter.serializer
        nodes = list(iter_nodes(self._original_schema))
        self._has_iterator = any(node.get("type") == "generator" for node in nodes)
        self.dump: Callable[[Any], bytes] = self._dump
        is_json_data = all(node.get("type") in _JSON_DATA_TYPES and "serialization" not in node for node in nodes)
        if is_json_data and any(node["type"] == "any" for node in nodes):
            self.dump = dump_untyped  # for `dict[str, Any]` and the like, one pass is faster than a call per value

    def _dump(self, value: Any) -> bytes:
        if not self._has_iterator:  # a failed first attempt would consume an iterator
            try:
                return self._serializer.to_json(value, by_alias=True, warnings="error")
            except PydanticSerializationError:
                pass  # any error other than a lone surrogate is raised again below
        return _dump_with_replacement(self._retry_serializer, value)

    def dump_without_none(self, value: Any, *, is_retry: bool) -> Any:
        serializer = self._retry_serializer if is_retry else self._serializer
        dumped = serializer.to_python(value, mode="json", by_alias=True, exclude_none=True, warnings="error")
        return _replace_surrogates(dumped) if is_retry else dumped

    def normalize(self, value: Any, *, is_retry: bool) -> Any:
        """Return the replacement for `value` when it is nested in an untyped value."""
        if self._has_iterator:
            if is_retry:
                raise TypeError(_CONSUMED_ITERATOR_MESSAGE)
            return from_json(self.dump(value))
        if is_retry:
            return _Delegated(self._retry_delegate, value)
        return _Delegated(self._delegate, value) if self._is_modified else value

    @cached_property
    def _retry_schema(self) -> CoreNode:
        return self._transform(self._original_schema, {}, is_retry=True)

    @cached_property
    def _retry_serializer(self) -> SchemaSerializer:
        return _build_serializer(self._retry_schema)

    @cached_property
    def _delegate(self) -> SchemaSerializer:
        return _build_delegate(self.schema)

    @cached_property
    def _retry_delegate(self) -> SchemaSerializer:
        return _build_delegate(self._retry_schema)

    def _transform(self, node: CoreNode, config: Mapping[str, Any], *, is_retry: bool) -> CoreNode:
        kind, config, ser_schema = node.get("type"), node.get("config", config), node.get("serialization", {})
        transform = partial(self._transform, config=config, is_retry=is_retry)
        if _is_unannotated_serializer(node):  # the function's return type is independent of the field's type
            ser_schema = {**ser_schema, "return_schema": core_schema.any_schema()}
        if ser_schema.get("type") == "function-plain" and ser_schema.get("when_used", "always") in ("always", "json"):
            # The function chooses its own encoding, as that of `Base64Bytes` does.
            return {**node, "serialization": ser_schema}
        allows_extras = (node.get("extra_behavior") or config.get("extra_fields_behavior")) == "allow"
        if allows_extras and kind in ("model-fields", "typed-dict"):
            node = {"extras_schema": core_schema.any_schema(), **node}
        node = map_children(node, transform)
        if ser_schema:
            node["serialization"] = (
                {**ser_schema, "schema": transform(ser_schema["schema"])} if "schema" in ser_schema else ser_schema
            )
        if node.get("config", {}).get("ser_json_inf_nan") == "constants":  # a bare `NaN` is not JSON
            node["config"], self._is_modified = {**config, "ser_json_inf_nan": "null"}, True
        if "keys_schema" in node:
            node["keys_schema"] = self._transform_keys(node["keys_schema"], is_retry=is_retry)
            return wrap_node(node, partial(_wrap_serializer, _require_unique_keys)) if is_retry else node
        if "ser_json_bytes" in config and kind == "bytes":  # the model has chosen an encoding
            return node
        if ser_schema.get("type") == "any" or (kind == "any" and not ser_schema):
            function = _create_any_serializer(config, is_retry=is_retry)
            node["serialization"], self._is_modified = _create_function_serializer(function), True
        elif kind == "bytes" and not ser_schema:
            node["serialization"], self._is_modified = _create_function_serializer(_encode_base64, _BASE64_STRING), True
        return node

    def _transform_keys(self, node: CoreNode, *, is_retry: bool) -> CoreNode:
        """The `str` serializer silently corrupts a lone surrogate in a key, while type inference raises an error."""
        definitions = {definition["ref"]: definition for definition in self._original_schema.get("definitions", ())}
        roots = [node, *(definitions[ref] for ref in find_reachable_refs([node], definitions))]
        kinds = {child.get("type") for root in roots for child in iter_nodes(root)}
        if "str" not in kinds or not kinds.isdisjoint(RECORD_TYPES):
            return node
        self._is_modified = True
        if node["type"] == "str" and "serialization" not in node and not is_retry:
            return {**node, "serialization": {"type": "any"}}

        def serialize_key(key: Any, handler: Callable[[Any], Any]) -> Any:
            key = replace_surrogates(handler(key)) if is_retry else handler(key)
            return tuple(key) if isinstance(key, list) else key

        return wrap_node(node, partial(_wrap_serializer, serialize_key))


def _build_serializer(schema: Any, config: Any = None) -> SchemaSerializer:
    # With `_use_prebuilt`, a model's own serializer would replace its modified schema.
    return SchemaSerializer(schema, config or _get_root_settings(schema), _use_prebuilt=False)


def _get_root_settings(schema: CoreNode) -> Any:
    """Type inference, as for the value that a serializer function returns, follows the outermost config."""
    definitions = {node["ref"]: node for node in schema.get("definitions", ())}
    while "config" not in schema and (inner := definitions.get(schema.get("schema_ref"), schema.get("schema"))):
        schema = inner
    return _get_inference_settings(schema.get("config", {}))


def _get_inference_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    settings = {name: config[name] for name in _INFERENCE_SETTINGS if name in config}
    if settings.get("ser_json_inf_nan") == "constants":
        del settings["ser_json_inf_nan"]
    return settings


def _build_delegate(schema: Any, config: Any = None) -> SchemaSerializer:
    """Build the serializer of a `_Delegated` whose value has the type `schema`."""
    unwrapping_schema = core_schema.any_schema(serialization=_create_function_serializer(attrgetter("value"), schema))
    return _build_serializer(unwrapping_schema, config or _get_root_settings(schema))


def _create_any_serializer(config: Mapping[str, Any], *, is_retry: bool) -> Callable[[Any], Any]:
    """Create the serializer function of an `Any` field in a model that has `config`."""
    normalize = _normalize_on_retry if is_retry else normalize_untyped
    if not (settings := _get_inference_settings(config)):
        return normalize
    delegate = _build_delegate(core_schema.any_schema(), settings)
    if "ser_json_bytes" in config:
        return lambda value: _Delegated(delegate, _replace_surrogates(value) if is_retry else value)
    return lambda value: _Delegated(delegate, normalize(value))


def _wrap_serializer(function: Callable[[Any, Any], Any], schema: Any) -> Any:
    ser_schema = core_schema.wrap_serializer_function_ser_schema(function, schema=schema)
    return core_schema.any_schema(serialization=ser_schema)


def _require_unique_keys(value: Any, handler: Callable[[Any], Any]) -> Any:
    if isinstance(value, Mapping):
        _replace_surrogates({str(key) if isinstance(key, PurePath) else key: None for key in value})
    return handler(value)


def _create_function_serializer(function: Callable[[Any], Any], return_schema: Any = None) -> Any:
    return core_schema.plain_serializer_function_ser_schema(function, return_schema=return_schema)


def _is_unannotated_serializer(node: CoreNode) -> bool:
    """Whether a user's function with no return annotation serializes `node`."""
    ser_schema = node.get("serialization", {})
    if "function" not in ser_schema or "return_schema" in ser_schema:
        return False
    return str(getattr(ser_schema["function"], "__module__", "")).partition(".")[0] != "pydantic"


def _encode_base64(value: Any) -> str:
    if not isinstance(value, _BINARY_TYPES):  # lets a union try its next member
        raise PydanticSerializationUnexpectedValue(f"Expected bytes, got {type(value).__name__}")
    return base64.b64encode(value).decode()


@lru_cache(maxsize=1024)
def _get_class_serializer(cls: type) -> TypedSerializer:
    return TypedSerializer(TypeAdapter(cls))


def _convert_key(key: Any) -> Any:
    if isinstance(key, PurePath):
        return str(key)
    return _encode_base64(key) if isinstance(key, _BINARY_TYPES) else key


def _convert_object(value: Any, *, is_retry: bool) -> Any:
    """Convert a value whose type is not a JSON type, if it can contain bytes. Pydantic serializes the rest."""
    cls: type = type(value)
    normalize = _retry_normalizer if is_retry else normalize_untyped
    if cls is _Delegated:  # from the first attempt
        return normalize(value.value)
    if hasattr(cls, "__pydantic_serializer__"):
        return _get_class_serializer(cls).normalize(value, is_retry=is_retry)
    if isinstance(value, _BINARY_TYPES):
        return _encode_base64(value)
    if isinstance(value, PurePath):
        return str(value)
    if cls is dict or cls is list:  # reached only if pydantic's recursion guard rejected the value
        raise RecursionError("The result contains itself, or is nested too deeply")
    if isinstance(value, (list, tuple, set, frozenset, deque)):
        return normalize(list(value))
    if isinstance(value, dict):
        return normalize(dict(value))
    if dataclasses.is_dataclass(cls):
        fields = normalize({field.name: getattr(value, field.name) for field in dataclasses.fields(cls)})
        return _Delegated(_FIELDS_DELEGATE, _replace_surrogates(fields) if is_retry else fields)
    if isinstance(value, Iterator):
        if is_retry:
            raise TypeError(_CONSUMED_ITERATOR_MESSAGE)
        return normalize(list(value))
    return value


def _build_normalizer(*, is_retry: bool) -> Callable[[Any], Any]:
    """Pydantic has no setting for standard base64, so bytes are replaced first. JSON types stay in native code."""
    item, unchanged = core_schema.definition_reference_schema("item"), core_schema.any_schema()
    plain_validator = core_schema.no_info_plain_validator_function
    key = core_schema.union_schema(
        [core_schema.is_instance_schema(str), plain_validator(_convert_key)], mode="left_to_right"
    )
    choices: dict[Any, Any] = dict.fromkeys((str, int, float, bool, type(None)), unchanged)
    choices |= {list: core_schema.list_schema(item), dict: core_schema.dict_schema(key, item)}
    fallback = plain_validator(partial(_convert_object, is_retry=is_retry))
    members = [core_schema.tagged_union_schema(choices, type), fallback]
    definition = core_schema.union_schema([*members], mode="left_to_right", ref="item")
    return SchemaValidator(core_schema.definitions_schema(item, [definition])).validate_python


_FIELDS_DELEGATE = _build_delegate(core_schema.typed_dict_schema({}, extra_behavior="allow"))
"""Unlike a dict's entries, a dataclass's fields obey `exclude_none`."""
normalize_untyped = _build_normalizer(is_retry=False)
"""Return a copy of an untyped value in which bytes are base64 strings and iterators are lists."""
_retry_normalizer = _build_normalizer(is_retry=True)


def _normalize_on_retry(value: Any) -> Any:
    return _replace_surrogates(_retry_normalizer(value))
