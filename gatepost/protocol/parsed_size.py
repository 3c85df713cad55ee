"""Estimating the memory that JSON takes once parsed, which can be forty times its length."""

# CPython's allocations on a 64-bit build, rounded up.
_EMPTY_DICT_SIZE = 64
_DICT_TABLE_SIZE = 128
_DICT_ENTRY_SIZE = 40
_LIST_SIZE = 96
_STRING_SIZE = 56
_VALUE_SIZE = 40
"""A reference, and the number that it may refer to."""

_MIN_REFINED_SIZE = 32 * 1024
_ESCAPED_PUNCTUATION = ((b"\\u007", b"}"), (b"\\u005", b"]"), (b"\\u003", b":"), (b"\\u002", b","))
_STRUCTURAL = b'}]:,"\\'
_NOT_STRUCTURAL = bytes(set(range(256)) - set(_STRUCTURAL))
_BLOCK_SIZE = 64 * 1024


def estimate_request_size(body: bytes) -> tuple[int, tuple[int, int, int]]:
    """Upper estimates of the bytes that `body` takes as Python objects, and of its objects, arrays and values.

    Punctuation inside strings counts too, since an argument that holds JSON text may be decoded.
    """
    structure = _extract_structure(body)
    has_escapes = b"\\" in structure and b"\\u" in body
    if has_escapes:  # they can encode punctuation
        structure += b"".join(character * body.count(escape) for escape, character in _ESCAPED_PUNCTUATION)
    size, counts = _estimate_structure_size(structure)
    return _estimate_text_size(body, has_escapes) + size, counts


def estimate_parsed_size(data: bytes | str) -> int:
    """An upper estimate of the bytes that `data` takes as Python objects, if no string in it is decoded."""
    data = data.encode(errors="replace") if isinstance(data, str) else data
    if len(data) < _MIN_REFINED_SIZE:
        return estimate_request_size(data)[0]
    # A tool's result often repeats its structured content as text, so punctuation inside strings is left out.
    has_escapes = False
    if b"\\" in (unescaped := data):
        has_escapes, unescaped = b"\\u" in data, data.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = _extract_structure(unescaped)
    outside_strings = b"".join(structure.replace(b'""', b"").split(b'"')[::2])
    string_size = structure.count(b'"') // 2 * _STRING_SIZE
    return _estimate_text_size(data, has_escapes) + _estimate_structure_size(outside_strings)[0] + string_size


def _extract_structure(data: bytes) -> bytes:
    if len(data) <= _BLOCK_SIZE:
        return data.translate(None, _NOT_STRUCTURAL)
    # A search is much faster than `translate`, and large strings such as base64 have no punctuation.
    blocks = (data[start : start + _BLOCK_SIZE] for start in range(0, len(data), _BLOCK_SIZE))
    return b"".join(
        _extract_structure(block) for block in blocks if any(character in block for character in _STRUCTURAL)
    )


def _estimate_text_size(data: bytes, has_escapes: bool) -> int:
    # One character outside the Basic Multilingual Plane makes its whole string four bytes a character.
    return len(data) if data.isascii() and not has_escapes else 4 * len(data)


def _estimate_structure_size(structure: bytes) -> tuple[int, tuple[int, int, int]]:
    # Closing brackets: the parser rejects unclosed ones at its depth limit.
    object_count, array_count, entry_count, value_count, quote_count = map(structure.count, b'}]:,"')
    size = (
        object_count * _EMPTY_DICT_SIZE
        + min(object_count, entry_count) * _DICT_TABLE_SIZE
        + entry_count * _DICT_ENTRY_SIZE
        + array_count * _LIST_SIZE
        + quote_count // 2 * _STRING_SIZE
        + value_count * _VALUE_SIZE
    )
    return size, (object_count, array_count, value_count)
