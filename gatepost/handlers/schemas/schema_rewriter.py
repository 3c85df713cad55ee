"""Rewriting the core schema of a handler's arguments: coercion, early exits and a limit on backtracking.

Each rewrite returns a copy, so users' classes are unchanged.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from pydantic_core import PydanticCustomError, PydanticKnownError, ValidationError
from pydantic_core import core_schema as core

from gatepost.handlers.schemas.core_schemas import (
    ARRAY_TYPES,
    FIELD_CONTAINER_TYPES,
    MAPPING_TYPES,
    RECORD_TYPES,
    CoreNode,
    find_reachable_refs,
    get_choices,
    get_fields,
    iter_nodes,
    map_children,
    wrap_node,
)
from gatepost.utils.validation_errors import MAX_FORMATTED_ERRORS, format_validation_errors

_TYPES_CONVERTING_INPUT = ("any", "function-before", "function-wrap", "function-plain")
_TYPES_CHECKING_INPUT = frozenset(
    {
        *(*ARRAY_TYPES, *MAPPING_TYPES, *FIELD_CONTAINER_TYPES),
        *("none", "bool", "int", "float", "str", "bytes", "literal"),
        *("date", "time", "datetime", "timedelta", "uuid", "decimal", "url", "json"),
    }
)
_ALWAYS_INVALID = core.tuple_schema([], min_length=1)
_HOOK_LABEL = "<gatepost visit counter>"
_COERCION_LABEL = re.compile(r"function-before\[_convert_integer\(\), ([a-z-]+)\]")


@dataclass(frozen=True)
class _MissingValue:
    """The invalid default of a required field. `path` is the key that the client should have sent."""

    __module__ = "builtins"  # `from_attributes` would accept an instance of any other class
    path: tuple[str | int, ...]


class SchemaRewriter:
    """Analyzes one core schema, and builds the variants that `ArgumentValidator` compiles."""

    def __init__(self, schema: CoreNode) -> None:
        self._schema = schema
        self._definitions = {node["ref"]: node for node in schema.get("definitions", ())}
        self.recursive_refs = {
            ref for ref, node in self._definitions.items() if ref in find_reachable_refs([node], self._definitions)
        }
        self.nodes = list(iter_nodes(schema))
        self._unions = [node for node in self.nodes if node.get("type") == "union"]
        self.has_backtracking = any(map(self._is_backtracking, self._unions))

    @cached_property
    def coercing_schema(self) -> CoreNode:
        """Strings accept integers, except where that could change which member of a union is selected."""
        ambiguous_unions = [union for union in self._unions if not self._is_disjoint(union)]
        uncoerced_refs = find_reachable_refs(ambiguous_unions, self._definitions)

        def enable_coercion(node: CoreNode, config: Mapping[str, Any]) -> CoreNode:
            kind, config = node.get("type"), node.get("config", config)
            if node.get("ref") in uncoerced_refs or (kind == "union" and not self._is_disjoint(node)):
                return node
            if kind != "str":
                return map_children(node, partial(enable_coercion, config=config))
            if (options := {**config, **node}).get("strict") or "coerce_numbers_to_str" in options:
                return node
            return wrap_node(node, partial(core.no_info_before_validator_function, _convert_integer))

        return enable_coercion(self._schema, {})

    @cached_property
    def untyped_names(self) -> list[str]:
        """The `Any` parameters, unless a validator or a default factory can read other arguments."""
        if any(
            node.get("default_factory_takes_data") or node.get("function", {}).get("type") == "with-info"
            for node in self.nodes
            if node.get("type") != "call"
        ):
            return []
        fields = get_fields(self._resolve_reference(self._schema.get("schema", self._schema)))
        return [
            name
            for name, field in fields.items()
            if "validation_alias" not in field
            and all(node["type"] in ("any", "default") for node in iter_nodes(field["schema"]))
        ]

    def limit_errors(self, node: CoreNode, *, is_recursive: bool = False) -> CoreNode:
        """Return a copy of `node` that stops at the first error of each collection, and merges a union's errors."""
        kind = node.get("type")
        is_recursive = is_recursive or node.get("ref") in self.recursive_refs
        limited = map_children(node, partial(self.limit_errors, is_recursive=is_recursive))
        if kind in ARRAY_TYPES or kind in MAPPING_TYPES:
            limited["fail_fast"] = True
        elif kind == "union" and "custom_error_type" not in node:
            # With a custom error, a union discards each member's errors before it tries the next member.
            limited["custom_error_type"] = "invalid"
            limited["custom_error_message"] = "Input does not match any member of the union"
        elif kind in FIELD_CONTAINER_TYPES:
            for (name, field), original in zip(get_fields(limited).items(), get_fields(node).values(), strict=True):
                self._set_missing_default(name, field, original["schema"])
            if "extras_schema" in limited:  # which has no `fail_fast`
                limited["extras_schema"] = _collapse_errors(limited["extras_schema"])
        elif (
            is_recursive and node.get("schema_ref") in self.recursive_refs
        ):  # recursive fields alone can form a wide tree
            return _collapse_errors(limited)
        return limited

    def limit_backtracking(self, node: CoreNode, on_visit: Callable[[], None]) -> CoreNode:
        """Return a copy of `node` that calls `on_visit` whenever validation enters a backtracking union."""
        is_backtracking = node.get("type") == "union" and self._is_backtracking(node)
        node = map_children(node, partial(self.limit_backtracking, on_visit=on_visit))
        if is_backtracking:
            # A member that never matches. Its default factory is the one hook that does not convert the input.
            hook = core.with_default_schema(_ALWAYS_INVALID, default_factory=on_visit, on_error="default")
            node["choices"] = [(core.chain_schema([hook, _ALWAYS_INVALID]), _HOOK_LABEL), *node["choices"]]
        return node

    def _resolve_reference(self, node: CoreNode) -> CoreNode:
        definition: CoreNode = self._definitions.get(node.get("schema_ref", ""), node)
        return definition

    def _get_json_type(self, node: CoreNode) -> str | None:
        """Return the only JSON type that `node` accepts, or `None` if it accepts several or is not recognized."""
        node = self._resolve_reference(node)
        if node["type"] == "function-after" or node.get("root_model"):
            return self._get_json_type(node["schema"])
        if node["type"] == "json-or-python":  # as for a `Sequence`
            return self._get_json_type(node["json_schema"])
        if node["type"] in ARRAY_TYPES:
            return "array"
        if node["type"] in MAPPING_TYPES | RECORD_TYPES or isinstance(node.get("discriminator"), (str, list)):
            return "object"
        return {"str": "string", "none": "null"}.get(node["type"])

    def _have_distinct_types(self, choices: list[CoreNode]) -> bool:
        return len(set(map(self._get_json_type, choices)) - {None}) == len(choices)

    def _is_disjoint(self, union: CoreNode) -> bool:
        """Whether each member accepts a different JSON type, and none accepts a number."""
        return self._have_distinct_types(get_choices(union))

    def _is_backtracking(self, union: CoreNode) -> bool:
        """Whether two members recurse into the same input, which takes time exponential in its depth."""
        recursive_choices = [
            choice
            for choice in get_choices(union)
            if self.recursive_refs and find_reachable_refs([choice], self._definitions) & self.recursive_refs
        ]
        return len(recursive_choices) > 1 and not self._have_distinct_types(recursive_choices)

    def _set_missing_default(self, name: str, field: CoreNode, original: CoreNode) -> None:
        """Pydantic's error for a missing field copies the whole object; that for an invalid default does not."""
        if not (field.get("required", True) and field.get("init", True)):
            return
        if self._resolve_reference(original)["type"] in _TYPES_CONVERTING_INPUT:
            field["schema"] = core.no_info_before_validator_function(_reject_missing_value, field["schema"])
        elif not self._rejects_unknown_objects(original):
            return
        alias = field.get("validation_alias") or name  # a name, a path, or a list of paths
        path = [alias] if isinstance(alias, str) else alias[0] if isinstance(alias[0], list) else alias
        default = _MissingValue(tuple(path))
        field["schema"] = core.with_default_schema(field["schema"], default=default, validate_default=True)
        if "required" in field:
            field["required"] = False

    def _rejects_unknown_objects(self, node: CoreNode) -> bool:
        """Whether `node` rejects a `_MissingValue` without passing it to user code."""
        node = self._resolve_reference(node)
        if node["type"] == "union":
            return all(map(self._rejects_unknown_objects, get_choices(node)))
        if node["type"] == "chain":
            return bool(node["steps"][-1] == _ALWAYS_INVALID)
        if node["type"] in ("nullable", "function-after", "model", "dataclass"):
            return self._rejects_unknown_objects(node["schema"])
        return node["type"] in _TYPES_CHECKING_INPUT or (node["type"] == "enum" and "missing" not in node)


def format_errors(error: ValidationError) -> list[str]:
    """Like `format_validation_errors`, without the labels and placeholders that the rewrites add."""
    if error.error_count() > MAX_FORMATTED_ERRORS:
        return format_validation_errors(error)
    problems = []
    for details in error.errors(include_url=False, include_context=False):
        path, message = details["loc"], details["msg"]
        if isinstance(details["input"], _MissingValue):
            path, message = (*path[:-1], *details["input"].path), "Field required"
        if _HOOK_LABEL not in path:
            steps = (_COERCION_LABEL.sub(r"\1", str(step)[:1000])[:100] for step in path)
            problems.append(f"{'.'.join(steps) or 'value'}: {message}")
    return problems


def _convert_integer(value: Any) -> Any:
    if type(value) is float:  # the original text is lost: 19.90 would become "19.9"
        raise PydanticCustomError(
            "string_type", "Input should be a valid string; send the number as a string in quotes"
        )
    return str(value) if type(value) is int else value


def _reject_missing_value(value: Any) -> Any:
    if isinstance(value, _MissingValue):
        raise PydanticKnownError("missing")
    return value


def _collapse_errors(node: CoreNode) -> CoreNode:
    """Replace the errors of `node` with one. A `custom-error` schema would also swallow other exceptions."""
    message = "Input contains an invalid value"
    options: dict[str, Any] = {"auto_collapse": False, "custom_error_type": "invalid", "custom_error_message": message}
    return wrap_node(node, lambda inner: core.union_schema([inner], mode="left_to_right", **options))
