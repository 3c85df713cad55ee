"""Traversing and copying pydantic's core schemas. The originals belong to users' classes and are never mutated."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pydantic import TypeAdapter

CoreNode = dict[str, Any]

ARRAY_TYPES = frozenset({"list", "tuple", "set", "frozenset", "deque"})
MAPPING_TYPES = frozenset({"dict", "frozendict", "ordered-dict", "counter"})
FIELD_CONTAINER_TYPES = ("model-fields", "dataclass-args", "typed-dict")
RECORD_TYPES = frozenset({"model", "dataclass", "typed-dict"})

_CHILD_KEYS = frozenset(
    {
        *("schema", "items_schema", "keys_schema", "values_schema", "extras_schema", "extras_keys_schema"),
        *("choices", "steps", "lax_schema", "strict_schema", "json_schema", "python_schema", "definitions"),
        *("fields", "computed_fields", "return_schema", "arguments_schema", "var_args_schema", "var_kwargs_schema"),
    }
)
_KEYS_OF_NAMED_CHILDREN = ("fields", "choices")


def get_core_schema(adapter: TypeAdapter[Any]) -> CoreNode:
    """Return a shallow copy of the core schema. Copying builds a schema that `defer_build` has postponed."""
    return dict(adapter.core_schema)


def map_children(node: CoreNode, transform: Callable[[CoreNode], CoreNode]) -> CoreNode:
    """Return a shallow copy of `node` with `transform` applied to each direct child."""

    def visit(value: Any) -> Any:
        if isinstance(value, (list, tuple)):  # a union's choice may be `(schema, label)`
            return type(value)(map(visit, value))
        return transform(value) if isinstance(value, dict) else value

    copied = dict(node)
    for key in _CHILD_KEYS.intersection(node):
        if key in _KEYS_OF_NAMED_CHILDREN and isinstance(node[key], dict):
            copied[key] = {name: visit(child) for name, child in node[key].items()}
        else:
            copied[key] = visit(node[key])
    return copied


def iter_nodes(root: CoreNode) -> Iterator[CoreNode]:
    """Yield `root` and its descendants, without following references."""
    pending: list[Any] = [root]
    while pending:
        value = pending.pop()
        if isinstance(value, (list, tuple)):
            pending.extend(value)
        elif isinstance(value, dict):
            yield value
            for key in _CHILD_KEYS.intersection(value):
                child = value[key]
                is_named = key in _KEYS_OF_NAMED_CHILDREN and isinstance(child, dict)
                pending.append(list(child.values()) if is_named else child)


def get_choices(union: CoreNode) -> list[CoreNode]:
    return [choice[0] if isinstance(choice, tuple) else choice for choice in union["choices"]]


def get_fields(node: CoreNode) -> dict[str, CoreNode]:
    """Return the fields of a `model-fields`, `dataclass-args` or `typed-dict` node, by name."""
    fields = node["fields"]
    return fields if isinstance(fields, dict) else {field["name"]: field for field in fields}


def find_reachable_refs(roots: Iterable[CoreNode], definitions: dict[str, CoreNode]) -> set[str]:
    """Return the references that are reachable from `roots`, directly or through `definitions`."""
    refs: set[str] = set()
    pending = list(roots)
    while pending:
        for node in iter_nodes(pending.pop()):
            if (ref := node.get("schema_ref")) in definitions and ref not in refs:
                refs.add(ref)
                pending.append(definitions[ref])
    return refs


def wrap_node(node: CoreNode, create_wrapper: Callable[[Any], Any]) -> CoreNode:
    """Wrap `node`, moving its `ref` to the wrapper so that references resolve to the wrapper."""
    wrapper: CoreNode = create_wrapper({key: value for key, value in node.items() if key != "ref"})
    return {**wrapper, "ref": node["ref"]} if "ref" in node else wrapper
