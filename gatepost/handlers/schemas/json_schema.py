"""Generating JSON Schemas in the form that is compatible with the most clients."""

from collections.abc import Callable
from typing import Any, Literal

from pydantic.json_schema import GenerateJsonSchema

Schema = dict[str, Any]

_DATA_KEYWORDS = {"default", "const", "enum", "examples", "example", "dependentRequired"}
_SUBSCHEMA_MAP_KEYWORDS = {"properties", "patternProperties", "dependentSchemas", "$defs"}
_JSON_TYPES = {str: "string", type(None): "null", bool: "boolean", int: "integer", float: "number", dict: "object"}


class SchemaGenerator(GenerateJsonSchema):
    """Omits field titles, which repeat the field's name and waste the model's tokens."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def generate_json_schema(
    core_schema: Any,
    mode: Literal["validation", "serialization"],
    generator_type: type[GenerateJsonSchema] = SchemaGenerator,
) -> Schema:
    """Return the JSON Schema of `core_schema`, with every non-recursive `$ref` inlined."""
    schema = generator_type().generate(core_schema, mode)
    definitions: dict[str, Schema] = schema.pop("$defs", {})
    recursive_names = _find_recursive_names(definitions)

    def inline_references(node: Schema, is_root: bool = False) -> Schema:
        name = _get_reference_name(node)
        if name in definitions and (is_root or name not in recursive_names):
            node = {**definitions[name], **{key: value for key, value in node.items() if key != "$ref"}}
            return inline_references(node)
        node = map_subschemas(node, inline_references)
        node.pop("discriminator", None)  # OpenAPI's keyword, whose mapping points into `$defs`
        if node.get("type") == "array" and ("items" not in node or "prefixItems" in node):
            node["items"] = _get_tuple_items(node)
        return node

    schema = inline_references(schema, is_root=True)
    if recursive_names:
        schema["$defs"] = {
            name: inline_references(definitions[name]) for name in definitions if name in recursive_names
        }
    return schema


def get_json_types(schema: Schema, root: Schema) -> set[str] | None:
    """Return the JSON types that `schema` allows, or `None` if it allows any."""
    if (name := _get_reference_name(schema)) in root.get("$defs", ()):
        return get_json_types(root["$defs"][name], {})
    if "type" in schema:
        return {schema["type"]} if isinstance(schema["type"], str) else set(schema["type"])
    if "enum" in schema:
        return {_JSON_TYPES.get(type(value), "array") for value in schema["enum"]}
    choices = [get_json_types(choice, root) for choice in schema.get("anyOf") or schema.get("oneOf") or ()]
    return None if not choices or None in choices else {name for choice in choices for name in choice or ()}


def _get_tuple_items(node: Schema) -> Any:
    """Model APIs reject an array without `items`, and draft-07 validators apply it to the prefix too."""
    prefix = node.get("prefixItems", [])
    is_closed = node.get("items") is False or node.get("maxItems") == len(prefix)
    if node.get("items") is False:
        node["maxItems"] = min(node.get("maxItems", len(prefix)), len(prefix))
    members = prefix if is_closed else [*prefix, node.get("items", {})]
    unique_members = [member for index, member in enumerate(members) if member not in members[:index]]
    if not unique_members or {} in unique_members or True in unique_members:
        return {}
    return unique_members[0] if len(unique_members) == 1 else {"anyOf": unique_members}


def _get_reference_name(node: Schema) -> str:
    return str(node.get("$ref", "")).removeprefix("#/$defs/")


def map_subschemas(node: Schema, transform: Callable[[Schema], Schema]) -> Schema:
    def visit(value: Any) -> Any:
        if isinstance(value, list):
            return [visit(item) for item in value]
        return transform(value) if isinstance(value, dict) else value

    transformed = {}
    for key, value in node.items():
        if key in _SUBSCHEMA_MAP_KEYWORDS:
            transformed[key] = {name: visit(child) for name, child in value.items()}
        else:
            transformed[key] = value if key in _DATA_KEYWORDS or key.startswith("x-") else visit(value)
    return transformed


def _find_recursive_names(definitions: dict[str, Schema]) -> set[str]:
    def find_reachable_names(start: Schema) -> set[str]:
        names: set[str] = set()

        def visit_references(node: Schema) -> Schema:
            if (name := _get_reference_name(node)) in definitions and name not in names:
                names.add(name)
                visit_references(definitions[name])
            return map_subschemas(node, visit_references)

        visit_references(start)
        return names

    return {name for name, schema in definitions.items() if name in find_reachable_names(schema)}
