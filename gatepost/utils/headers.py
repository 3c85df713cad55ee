"""Normalizing request header values."""


def collapse_repeats[T: (str, bytes)](value: T) -> T:
    """Return `a` for `a, a`, which proxies and `fetch` make of a repeated header. Other values are unchanged."""
    parts = {part.strip() for part in value.split("," if isinstance(value, str) else b",")}
    return parts.pop() if len(parts) == 1 else value
