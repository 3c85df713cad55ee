"""Deeply immutable JSON data that `json` and pydantic can still serialize."""

from collections.abc import Mapping
from typing import Any, NoReturn


class FrozenDict(dict[str, Any]):
    """An immutable dict."""

    __slots__ = ()

    def _reject_mutation(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("This mapping is frozen; change a copy made with dict(...)")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _reject_mutation

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        # The default fills the new object item by item, which would raise.
        return FrozenDict, (dict(self),)


def freeze(value: Any) -> Any:
    """Copy `value`, making mappings read-only, lists tuples and sets frozen, at every depth."""
    if isinstance(value, (str, int, float)):
        return value
    if isinstance(value, (list, tuple)):
        return tuple(map(freeze, value))
    if isinstance(value, Mapping):
        return FrozenDict({key: freeze(item) for key, item in value.items()})
    return frozenset(value) if isinstance(value, set) else value
