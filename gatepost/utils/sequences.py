"""Arguments that take one string or several."""

from collections.abc import Iterable


def to_list(values: str | Iterable[str]) -> list[str]:
    """Return `values` as a list. A string is one value, not a sequence of characters."""
    return [values] if isinstance(values, str) else list(values)
