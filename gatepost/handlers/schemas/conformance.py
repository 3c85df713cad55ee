"""Checking a serialized result against its output schema.

The schema is compiled to a pydantic-core validator, which is far faster than `jsonschema`. That library validates
only the subschemas with keywords that have no such equivalent.
"""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

from pydantic_core import SchemaValidator, ValidationError
from pydantic_core import core_schema as core

from gatepost.handlers.schemas.core_schemas import ARRAY_TYPES, CoreNode, iter_nodes
from gatepost.handlers.schemas.json_schema import Schema, get_json_types, map_subschemas
from gatepost.utils.validation_errors import summarize_validation_error

_DATE = "[0-9]{4}-[0-9]{2}-[0-9]{2}"
_TIME = r"[0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]+)?([Zz]|[+-][0-9]{2}:[0-9]{2})"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
FORMAT_SCHEMAS: dict[str, list[Any]] = {
    "date": [core.str_schema(pattern=f"^{_DATE}$"), core.date_schema()],
    "time": [core.str_schema(pattern=f"^{_TIME}$"), core.time_schema()],
    "date-time": [core.str_schema(pattern=f"^{_DATE}[Tt ]{_TIME}$"), core.datetime_schema()],
    "uuid": [core.str_schema(pattern="^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$")],
    "ipv4": [core.str_schema(pattern=rf"^{_OCTET}(\.{_OCTET}){{3}}$")],
}
"""The formats that are checked, each as a chain of core schemas."""

_BOUNDS = {"minimum": "ge", "maximum": "le", "exclusiveMinimum": "gt", "exclusiveMaximum": "lt"}
_SCALARS: dict[str, tuple[str, dict[str, str]]] = {
    "null": ("none", {}),
    "boolean": ("bool", {}),
    "integer": ("int", {**_BOUNDS, "multipleOf": "multiple_of"}),
    "number": ("float", _BOUNDS),
    "string": ("str", {"minLength": "min_length", "maxLength": "max_length", "pattern": "pattern"}),
}
"""For each JSON type, its core type and the core names of its keywords."""
_ARRAY_KEYWORDS = {"type", "items", "prefixItems", "minItems", "maxItems"}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_MAPPING_KEYWORDS = {"type", "additionalProperties", "propertyNames", "minProperties", "maxProperties"}
_ASSERTION_KEYWORDS = {
    *(*_ARRAY_KEYWORDS, *_OBJECT_KEYWORDS, *_MAPPING_KEYWORDS, *_SCALARS["integer"][1], *_SCALARS["string"][1]),
    *("$ref", "$dynamicRef", "enum", "const", "format", "anyOf", "oneOf", "allOf", "not", "if", "contains"),
    *("uniqueItems", "patternProperties", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties"),
}
# Validation has just checked each value of these types, and their JSON follows from the value.
_VALIDATED_TYPES = {
    *ARRAY_TYPES,
    *("any", "none", "bool", "int", "float", "str", "bytes", "literal", "enum", "date", "uuid", "dict"),
    *("nullable", "union", "typed-dict", "typed-dict-field", "definitions", "definition-ref"),
}
_FLAT_MODEL_TYPES = {core_type: name for name, (core_type, _) in _SCALARS.items()} | {
    "model-fields": "",
    "model-field": "",
}
_FLAT_MODEL_KEYS = frozenset({"type", "schema", "fields", "model_name", "computed_fields", "metadata"})
_OVERRIDING_METADATA = {"pydantic_js_extra", "pydantic_js_annotation_functions"}
_MEMO: ContextVar[dict[tuple[object, int], tuple[Any, str | None]]] = ContextVar("conformance_memo")
"""During one check, the value and the error for each memoized subschema and id of a value."""


class OutputSchemaError(Exception):
    """A result does not conform to its tool's output schema. Like any other bug, it is masked for the client."""


def create_conformance_check(schema: Schema, core_schema: CoreNode) -> Callable[[Any, bytes], None] | None:
    """Return a function that checks a value's JSON against `schema`, or `None` if validation implies conformance."""
    nodes = list(iter_nodes(core_schema))
    is_validated = all(map(_is_validated, nodes))
    if is_validated and not any(node["type"] == "float" for node in nodes):
        return None
    validate_json: Callable[[bytes], Any] = _SchemaCompiler(schema).build_validator().validate_json
    if "$defs" in schema:
        validate_json = partial(_validate_with_memo, validate_json)
    scalar_fields = _get_scalar_fields(nodes, schema)

    def check_conformance(value: Any, document: bytes) -> None:
        # In these cases only a null can be wrong: NaN, infinity or a misplaced `None`.
        if (is_validated or (scalar_fields and scalar_fields <= vars(value).keys())) and document.find(b"null") < 0:
            return
        try:
            validate_json(document)
        except ValidationError as error:
            raise OutputSchemaError(
                f"The result does not conform to the tool's outputSchema: {summarize_validation_error(error)}. Check "
                "for NaN or infinity (written as null, which needs `float | None`), a model that was mutated or built "
                "with model_construct, a default that violates its field's constraints (pydantic does not validate "
                'the default in `Field("", min_length=1)`), and a serializer whose return annotation is wrong'
            ) from None

    return check_conformance


def _validate_with_memo(validate_json: Callable[[bytes], Any], document: bytes) -> None:
    with _MEMO.set({}):
        validate_json(document)


def _find_error_once(schema_key: object, value: Any, find_error: Callable[[], str | None]) -> str | None:
    """Members of a recursive union that each descend into `value` would otherwise take exponential time."""
    memo, key = _MEMO.get({}), (schema_key, id(value))
    if key not in memo:
        memo[key] = (value, find_error())  # holds `value`, so that its id is not reused
    return memo[key][1]


def _validate_union_once(schema_key: object, value: Any, validate: Callable[[Any], Any]) -> None:
    def find_error() -> str | None:
        try:
            validate(value)
        except ValidationError:
            return "Input does not match any member of the union"
        return None

    if (message := _find_error_once(schema_key, value, find_error)) is not None:
        raise ValueError(message)


def _has_reference(node: Schema) -> bool:
    children: list[Schema] = []
    map_subschemas(node, lambda child: children.append(child) or child)  # type: ignore[func-returns-value]
    return "$ref" in node or any(map(_has_reference, children))


def _get_scalar_fields(nodes: list[CoreNode], schema: Schema) -> set[str]:
    """Return the field names of a flat model of unconstrained scalars, which its serializer checks, or else none."""
    model, *members = nodes
    is_flat = (
        model["type"] == "model"
        and not (model.get("root_model") or "serialization" in model)
        and model.get("config", {}).keys() <= {"title"}
        and _ASSERTION_KEYWORDS.intersection(schema) <= {"type", "properties", "required"}
        and all(node["type"] in _FLAT_MODEL_TYPES and _FLAT_MODEL_KEYS.issuperset(node) for node in members)
        and not members[0].get("computed_fields")
        and {name: {"type": _FLAT_MODEL_TYPES[field["schema"]["type"]]} for name, field in members[0]["fields"].items()}
        == {name: _get_assertions(node) for name, node in schema.get("properties", {}).items()}
        and set(schema.get("required", ())) <= members[0]["fields"].keys()
    )
    return set(members[0]["fields"]) if is_flat else set()


def _get_assertions(node: Schema) -> Schema:
    return {keyword: node[keyword] for keyword in _ASSERTION_KEYWORDS.intersection(node)}


def _is_validated(node: CoreNode) -> bool:
    metadata = node.get("metadata", {})
    return (
        node.get("type") in _VALIDATED_TYPES
        and not {"serialization", "to_lower", "to_upper"} & node.keys()
        and node.get("config", {}).keys() <= {"title"}
        and not any(metadata.get(key) for key in _OVERRIDING_METADATA)
        and (node["type"] == "enum" or not metadata.get("pydantic_js_functions"))
        and _ASSERTION_KEYWORDS.isdisjoint(metadata.get("pydantic_js_updates", ()))
        and not hasattr(node.get("cls"), "__pydantic_config__")
    )


class _SchemaCompiler:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._definitions: dict[str, Schema] = root.get("$defs", {})

    def build_validator(self) -> SchemaValidator:
        definitions: list[Any] = [
            {**core.chain_schema([self._compile(node)]), "ref": f"#/$defs/{name}"}
            for name, node in self._definitions.items()
        ]
        # The parsed strings are discarded, so caching them only costs time.
        return SchemaValidator(
            core.definitions_schema(self._compile(self._root), definitions), {"cache_strings": False}
        )

    def _compile(self, node: Schema | bool) -> Any:
        if isinstance(node, bool):
            return core.any_schema() if node else self._delegate({"not": {}})
        keywords, json_type = _ASSERTION_KEYWORDS.intersection(node), node.get("type")
        if not keywords:
            return core.any_schema()
        if keywords == {"$ref"} and node["$ref"].removeprefix("#/$defs/") in self._definitions:
            return core.definition_reference_schema(node["$ref"])
        if keywords == {"anyOf"}:
            return self._compile_union(node["anyOf"])
        if json_type == "array" and keywords <= _ARRAY_KEYWORDS:
            return self._compile_array(node)
        if json_type == "object" and keywords <= _MAPPING_KEYWORDS:
            keys = self._compile({"type": "string", **node.get("propertyNames", {})})
            values = self._compile(node.get("additionalProperties", True))
            lengths = {"min_length": node.get("minProperties"), "max_length": node.get("maxProperties")}
            return core.dict_schema(keys, values, fail_fast=True, **lengths)
        if json_type == "object" and keywords <= _OBJECT_KEYWORDS:
            return self._compile_object(node)
        if isinstance(json_type, str) and json_type in _SCALARS:
            return self._compile_scalar(node, keywords)
        return self._delegate(node)

    def _compile_union(self, members: list[Schema]) -> Any:
        non_null_members = [member for member in members if member != {"type": "null"}]
        choices = [self._compile(member) for member in non_null_members]
        union: Any = core.union_schema(choices, mode="left_to_right") if choices else core.none_schema()
        if (discriminator := self._find_discriminator(non_null_members)) is not None:
            name, tags = discriminator
            union = core.tagged_union_schema(dict(zip(tags, choices, strict=True)), name)
        elif self._is_backtracking(non_null_members):
            union = core.no_info_wrap_validator_function(partial(_validate_union_once, object()), union)
        return union if len(choices) == len(members) else core.nullable_schema(union)

    def _find_discriminator(self, members: list[Any]) -> tuple[str, list[str]] | None:
        """Find a property that every member requires with a distinct string `const`. Return its name and values."""
        if len(members) < 2 or not all(isinstance(member, dict) for member in members):
            return None
        nodes = [self._definitions.get(member.get("$ref", "").removeprefix("#/$defs/"), member) for member in members]
        for name in nodes[0].get("required", ()):
            if all(node.get("type") == "object" and name in node.get("required", ()) for node in nodes):
                fields = [node.get("properties", {}).get(name) for node in nodes]
                tags = [field["const"] for field in fields if isinstance(field, dict) and "const" in field]
                if all(isinstance(tag, str) for tag in tags) and len(set(tags)) == len(nodes):
                    return name, tags
        return None

    def _is_backtracking(self, members: list[Any]) -> bool:
        """Whether two recursive members can take the same JSON type. Every other `$ref` has been inlined."""
        recursive_members = [member for member in members if isinstance(member, dict) and _has_reference(member)]
        member_types = [get_json_types(member, self._root) or {"array", "object"} for member in recursive_members]
        return any(sum(name in names for names in member_types) > 1 for name in ("array", "object"))

    def _compile_array(self, node: Schema) -> Any:
        prefix, min_length, max_length = node.get("prefixItems", []), node.get("minItems"), node.get("maxItems")
        if not prefix:
            items = self._compile(node.get("items", True))
            return core.list_schema(items, min_length=min_length, max_length=max_length, fail_fast=True)
        if min_length == max_length == len(prefix):
            return core.tuple_schema([self._compile(item) for item in prefix])
        return self._delegate(node)

    def _compile_object(self, node: Schema) -> Any:
        properties, required = node.get("properties", {}), set(node.get("required", ()))
        if not required <= properties.keys():
            return self._delegate(node)
        fields = {
            name: core.typed_dict_field(self._compile(child), required=name in required)
            for name, child in properties.items()
        }
        extras = node.get("additionalProperties", True)
        if isinstance(extras, bool):
            return core.typed_dict_schema(fields, extra_behavior="ignore" if extras else "forbid")
        return core.typed_dict_schema(fields, extra_behavior="allow", extras_schema=self._compile(extras))

    def _compile_scalar(self, node: Schema, keywords: set[str]) -> Any:
        core_type, names = _SCALARS[node["type"]]
        constraints = {name: node[keyword] for keyword, name in names.items() if keyword in node}
        has_fractional_bound = core_type == "int" and not all(isinstance(bound, int) for bound in constraints.values())
        if has_fractional_bound or not keywords <= {"type", "enum", "const", "format", *names}:
            return self._delegate(node)
        steps: list[Any] = [{"type": core_type, "strict": True, **constraints}]
        if "enum" in node:
            steps.append(core.literal_schema(node["enum"]))
        if "const" in node:
            steps.append(core.literal_schema([node["const"]]))
        if core_type == "str":
            steps += FORMAT_SCHEMAS.get(node.get("format", ""), ())
        return core.chain_schema(steps) if len(steps) > 1 else steps[0]

    def _delegate(self, node: Schema) -> Any:
        import jsonschema  # type: ignore[import-untyped]  # slow to import, and rarely needed

        format_checker = jsonschema.FormatChecker(formats=())
        for name, steps in FORMAT_SCHEMAS.items():
            matches = SchemaValidator(core.chain_schema(steps)).isinstance_python
            format_checker.checks(name)(lambda value, matches=matches: not isinstance(value, str) or matches(value))
        schema = {**node, "$defs": self._definitions}
        validator_type = jsonschema.Draft202012Validator
        check_reference = validator_type.VALIDATORS["$ref"]

        def check_reference_once(validator: Any, reference: str, value: Any, parent: Schema) -> Iterator[Any]:
            errors = (error.message for error in check_reference(validator, reference, value, parent))
            if _find_error_once(reference, value, lambda: next(errors, None)) is not None:
                yield jsonschema.ValidationError(f"Input does not conform to {reference}")

        validator_type = jsonschema.validators.extend(validator_type, {"$ref": check_reference_once})
        validator = validator_type(schema, format_checker=format_checker)

        def validate(value: Any) -> None:
            if (error := next(validator.iter_errors(value), None)) is not None:
                raise ValueError(f"{error.json_path} violates the keyword {error.validator!r}")

        return core.no_info_plain_validator_function(validate)
