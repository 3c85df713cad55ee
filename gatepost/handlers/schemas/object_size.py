"""Estimating the memory that validation allocates for one JSON value, for the budget of bytes in flight."""

import gc
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable
from functools import cache
from typing import Any, NamedTuple

from gatepost.handlers.schemas.core_schemas import (
    ARRAY_TYPES,
    FIELD_CONTAINER_TYPES,
    MAPPING_TYPES,
    CoreNode,
    get_fields,
    iter_nodes,
)

_INSTANCE_SIZE = 128
"""An instance with its GC header and slots, and the pointer to it."""
_FACTORY_RESULT_SIZE = 512
"""Assumed for a user's `default_factory`, which may have side effects and so is not called."""
_ERROR_SIZE = 768
"""One validation error, with its path."""
_CONTAINER_TYPES = (list, dict, set, frozenset, tuple, deque, OrderedDict, defaultdict)
_ARRAY_SIZES = {"set": sys.getsizeof(set()), "frozenset": sys.getsizeof(frozenset()), "deque": sys.getsizeof(deque())}
_INPUT_VALIDATORS = ("function-before", "function-wrap")


class ItemSizes(NamedTuple):
    """The maximum bytes that validation allocates for one JSON object, for one array, and for any value."""

    object: int
    array: int
    value: int


def estimate_item_sizes(nodes: list[CoreNode]) -> ItemSizes | None:
    """`None` if no type among `nodes` is much larger than its JSON value."""
    definitions = {node["ref"]: node for node in nodes if "ref" in node}
    items = [
        item
        for node in nodes
        if node.get("type") in ARRAY_TYPES | MAPPING_TYPES
        for item in _expand_item(node.get("items_schema") or node.get("values_schema") or [], definitions)
    ]
    sizes = ItemSizes(
        max((_estimate_record_size(node, ()) for node in nodes), default=0),
        max((_ARRAY_SIZES.get(item["type"], 0) for item, _ in items), default=0),
        max((_estimate_record_size(item, ()) for item, takes_scalars in items if takes_scalars), default=0),
    )
    if items and any(node.get("custom_init") for node in nodes):
        # `__init__` runs the model's own validator, which collects an error for every value and every missing field.
        field_count = max(
            (len(get_fields(node)) for node in nodes if node.get("type") in FIELD_CONTAINER_TYPES), default=0
        )
        sizes = ItemSizes(sizes.object + field_count * _ERROR_SIZE, sizes.array, sizes.value + _ERROR_SIZE)
    return sizes if any(sizes) else None


def _expand_item(schema: Any, definitions: dict[str, CoreNode]) -> list[tuple[CoreNode, bool]]:
    """Return the possible types of a collection's item, each with whether a number or string converts to it."""
    item_types, pending, visited = [], [(schema, False)], set()
    while pending:
        node, is_converted = pending.pop()
        if isinstance(node, (list, tuple)):
            pending += [(member, is_converted) for member in node]
        elif isinstance(node, dict) and id(node) not in visited:
            visited.add(id(node))
            inner = node.get("schema", {})
            if node["type"] in ("model", "dataclass"):
                item_types.append(
                    (node, is_converted or node.get("root_model", False) or inner["type"] in _INPUT_VALIDATORS)
                )
            else:
                item_types.append((node, False))
                members: Any = node.get("choices") or definitions.get(node.get("schema_ref", "")) or inner or []
                is_tagged = node["type"] == "tagged-union"
                is_converted = is_converted or node["type"] in _INPUT_VALIDATORS
                pending.append((list(members.values()) if is_tagged else members, is_converted))
    return item_types


def _estimate_record_size(node: CoreNode, enclosing_classes: tuple[object, ...]) -> int:
    kind = node.get("type")
    if kind not in ("model", "dataclass", "typed-dict"):
        return 0
    inner = node
    while inner["type"] not in FIELD_CONTAINER_TYPES and "schema" in inner:
        inner = inner["schema"]  # through model validators
    fields = get_fields(inner) if "fields" in inner else {"root": inner}
    size = _INSTANCE_SIZE + _get_dict_size(len(fields))
    size += sum(_estimate_default_size(field.get("schema", {}), enclosing_classes) for field in fields.values())
    if kind == "model":
        size += _get_set_size(len(fields))  # `model_fields_set`
        if node.get("config", {}).get("extra_fields_behavior") == "allow":
            size += _get_dict_size(1)
        if private_attributes := node["cls"].__private_attributes__:
            size += _get_dict_size(len(private_attributes))
            for attribute in private_attributes.values():
                declaration = {"default": attribute.default, "default_factory": attribute.default_factory}
                size += _estimate_default_size(declaration, enclosing_classes)
    return size


def _estimate_default_size(node: CoreNode, enclosing_classes: tuple[object, ...]) -> int:
    factory = node.get("default_factory")
    if factory is None:  # pydantic copies an unhashable default for each instance
        default = node.get("default")
        return 0 if isinstance(default, Hashable) else _get_deep_size(default, set())
    if (container_type := getattr(factory, "__origin__", factory)) in _CONTAINER_TYPES:
        return sys.getsizeof(container_type())
    schema = getattr(factory, "__pydantic_core_schema__", None)
    if isinstance(schema, dict) and factory not in enclosing_classes:
        for record in iter_nodes(schema):
            if record.get("cls") is factory:
                return _estimate_record_size(record, (*enclosing_classes, factory))
    return _FACTORY_RESULT_SIZE


def _get_deep_size(value: Any, visited: set[int]) -> int:
    """Return the total size of the objects that `copy.deepcopy(value)` allocates."""
    if id(value) in visited or callable(value) or isinstance(value, (str, bytes, int, float, type(None), type(sys))):
        return 0
    visited.add(id(value))
    return sys.getsizeof(value) + sum(_get_deep_size(child, visited) for child in gc.get_referents(value))


@cache
def _get_dict_size(key_count: int) -> int:
    return sys.getsizeof({str(index): None for index in range(key_count)})


@cache
def _get_set_size(item_count: int) -> int:
    return sys.getsizeof({str(index) for index in range(item_count)})
