"""Inspecting type annotations through unions, `Annotated` and `type` aliases."""

from collections.abc import Iterator
from typing import Annotated, Any, TypeAliasType, TypeVar, Union, get_args, get_origin


def get_union_members(annotation: Any) -> list[Any]:
    """Return the flattened members of a union, or `[annotation]` for any other type."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if isinstance(alias := origin or annotation, TypeAliasType):
        type_arguments = dict(zip(alias.__type_params__, arguments, strict=False))
        members = [
            type_arguments.get(member, Any) if isinstance(member, TypeVar) else member
            for member in get_union_members(alias.__value__)
        ]
    elif origin is Annotated:
        members = [arguments[0]]
    elif origin is Union:
        members = list(arguments)
    else:
        return [annotation]
    return [leaf for member in members for leaf in get_union_members(member)]


def iter_classes(annotation: Any, enclosing_aliases: tuple[TypeAliasType, ...] = ()) -> Iterator[type]:
    """Yield the classes in `annotation`, at any depth. `enclosing_aliases` stops the recursion of an alias."""
    if isinstance(annotation, type):
        yield annotation
    elif isinstance(alias := get_origin(annotation) or annotation, TypeAliasType) and alias not in enclosing_aliases:
        yield from iter_classes(alias.__value__, (*enclosing_aliases, alias))
    for argument in get_args(annotation):
        yield from iter_classes(argument, enclosing_aliases)
