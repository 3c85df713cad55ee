"""Suggesting the intended name for an unknown one."""

import difflib
import re
from collections.abc import Iterable
from itertools import takewhile

MIN_SIMILARITY = 0.8
MAX_NAME_LENGTH = 100


def find_close_match(name: str, known_names: Iterable[str]) -> str | None:
    """Return the known name that `name` probably misspells, or `None`. Case and separators are ignored."""
    spellings = {_normalize_name(known_name): known_name for known_name in known_names}
    name = _normalize_name(name[:MAX_NAME_LENGTH])
    # A prefix that all of several names share, such as GATEPOST_, would make any two of them look similar.
    columns = zip(name, *spellings, strict=False) if len(spellings) > 2 else ()
    start = len(list(takewhile(lambda characters: len(set(characters)) == 1, columns)))
    suffixes = {spelling[start:]: known_name for spelling, known_name in spellings.items()}
    matches = difflib.get_close_matches(name[start:], suffixes, n=1, cutoff=MIN_SIMILARITY)
    return suffixes[matches[0]] if matches else None


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()
