"""Output schemas that admit every valid value of their type, in the validators that clients use.

The TypeScript clients validate with Ajv: they assert `format`, warn of an unknown one, and compile `pattern` as a
JavaScript regular expression. A keyword that would reject a valid value there is omitted.
"""

import re
from typing import Any

from pydantic.json_schema import JsonSchemaValue

from gatepost.handlers.schemas.conformance import FORMAT_SCHEMAS
from gatepost.handlers.schemas.core_schemas import CoreNode
from gatepost.handlers.schemas.json_schema import (
    Schema,
    SchemaGenerator,
    generate_json_schema,
    get_json_types,
    map_subschemas,
)
from gatepost.handlers.schemas.serialization import normalize_untyped

_MAX_SAFE_INTEGER = 2**53 - 1
_UNASSERTED_FORMATS = ("password", "binary")

# The syntax that has one meaning in JavaScript, Rust and Python. `.`, `\d`, `\w`, `\s` and `\b` differ on Unicode.
_ESCAPE = r"\\[\^$\\.*+?()\[\]{}|/nrt]"
_CHARACTER_CLASS = rf"\[\^?+(?:(?!--|&&|~~|\|\|)[^\\\[\]]|\\-|{_ESCAPE})++\]"
_ATOM = rf"[^\^$\\.*+?()\[\]{{}}|]|{_ESCAPE}|{_CHARACTER_CLASS}|\)"
_QUANTIFIER = r"(?:[*+?]|\{[0-9]{1,3}(?:,[0-9]{0,3})?\})\??"
_PORTABLE_PATTERN = rf"(?:(?:{_ATOM})(?:{_QUANTIFIER})?|\((?:\?:)?|[\^$|])*+"


class _OutputSchemaGenerator(SchemaGenerator):
    def datetime_schema(self, schema: Any) -> JsonSchemaValue:
        return _omit_format_if_naive(super().datetime_schema(schema), schema)

    def time_schema(self, schema: Any) -> JsonSchemaValue:
        return _omit_format_if_naive(super().time_schema(schema), schema)

    def float_schema(self, schema: Any) -> JsonSchemaValue:
        number = super().float_schema(schema)
        if self._config.ser_json_inf_nan == "strings":
            return {"anyOf": [number, {"type": "string", "enum": ["NaN", "Infinity", "-Infinity"]}]}
        return number

    def str_schema(self, schema: Any) -> JsonSchemaValue:
        string = super().str_schema(schema)
        has_flags = getattr(schema.get("pattern"), "flags", re.UNICODE) != re.UNICODE
        changes_case = (
            schema.get("to_lower") or schema.get("to_upper") or self._config.str_to_lower or self._config.str_to_upper
        )
        if has_flags or changes_case:  # the case changes after the pattern is matched
            string.pop("pattern", None)
        return string

    def encode_default(self, dft: Any) -> Any:
        return super().encode_default(normalize_untyped(dft) if isinstance(dft, bytes) else dft)


def generate_output_schema(core_schema: CoreNode) -> Schema:
    return _make_portable(generate_json_schema(core_schema, "serialization", _OutputSchemaGenerator))


def _omit_format_if_naive(schema: JsonSchemaValue, core_schema: CoreNode) -> JsonSchemaValue:
    """RFC 3339 requires an offset, which only a type such as `AwareDatetime` guarantees."""
    if core_schema.get("tz_constraint") in (None, "naive"):
        schema.pop("format", None)
    return schema


def _is_portable_pattern(pattern: str) -> bool:
    return re.fullmatch(_PORTABLE_PATTERN, pattern) is not None


def _make_portable(node: Schema) -> Schema:
    node = map_subschemas(node, _make_portable)
    format_name = node.pop("format", None)
    if format_name == "password":  # the lengths are those of the secret, not of its mask
        for keyword in ("minLength", "maxLength", "pattern"):
            node.pop(keyword, None)
    if isinstance(format_name, str):
        format_name = re.sub(r"^uuid[0-9]$", "uuid", format_name)
        if format_name in FORMAT_SCHEMAS or format_name in _UNASSERTED_FORMATS:
            node["format"] = format_name
    if not _is_portable_pattern(node.get("pattern", "")):
        del node["pattern"]
    if not all(map(_is_portable_pattern, node.get("patternProperties", ()))):
        del node["patternProperties"]
        node.pop("additionalProperties", None)
    if "propertyNames" in node and get_json_types(node["propertyNames"], {}) not in (None, {"string"}):
        del node["propertyNames"]  # the members of an `IntEnum` are written as strings
    if node.get("type") != "integer" or not isinstance(node.get("multipleOf"), int):
        node.pop("multipleOf", None)  # 0.3 / 0.1 is not an integer in floating point
    for exclusive, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if abs(node.get(exclusive, 0)) > _MAX_SAFE_INTEGER:  # JavaScript rounds nearby values to the bound
            node[inclusive] = node.pop(exclusive)
    node.pop("uniqueItems", None)  # distinct members of a set can have equal JSON
    if "oneOf" in node and "anyOf" not in node:  # a callable discriminator can choose between overlapping members
        node["anyOf"] = node.pop("oneOf")
    if node.get("default", ...) is None and "null" not in (get_json_types(node, {}) or {"null"}):
        # Pydantic does not validate the default in `count: int = None`.
        del node["default"]
        return {"anyOf": [node, {"type": "null"}], "default": None}
    return node
