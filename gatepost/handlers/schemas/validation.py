"""Validating arguments in bounded memory.

Pydantic collects every error, and in JSON mode gives each one its own copy of the offending input. The validators
here are built from `SchemaRewriter`'s schemas, which stop early and retain few copies. An input's size never changes
the validated value.
"""

import re
import time
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from pydantic_core import SchemaValidator, ValidationError, from_json, to_json

from gatepost.handlers.schemas.core_schemas import CoreNode
from gatepost.handlers.schemas.schema_rewriter import SchemaRewriter, format_errors
from gatepost.utils.validation_errors import MAX_FORMATTED_ERRORS

MAX_SMALL_INPUT_VALUES = 1000
"""Up to this many values, a rejected input is validated again to report all of its errors."""
MAX_COPIED_BYTES = 1024 * 1024
"""The limit on such an input's size times the number of nested errors that can copy it."""
MAX_UNCHECKED_BYTES = 128 * 1024
"""No input of this size can exceed the next four limits."""
MAX_VALIDATION_BYTES = 220 * 1024 * 1024
MAX_VALIDATION_BYTES_PER_BYTE = 55
"""An input is rejected if the estimated memory for validating it, with one error that copies it, exceeds both."""
MAX_TOTAL_DEPTH = 16_000_000
MAX_MEAN_DEPTH = 12
"""The same for the sum of the values' depths, since in a recursive type each level can copy the levels below."""
UNION_CPU_SECONDS = 0.25
UNION_CPU_SECONDS_PER_BYTE = 0.5e-6
UNION_CPU_SECONDS_PER_VALUE = 5e-6
MAX_UNION_EXTENSION_SECONDS = 2.0

_COPIED_VALUE_SIZE = 100
_COPIED_CONTAINER_SIZE = 300
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')


class ArgumentValidationError(Exception):
    """`problems` has one `path: message` entry for each error."""

    def __init__(self, problems: list[str]) -> None:
        self.problems = problems


class ArgumentValidator:
    """Validates the arguments of one handler. After a `ValidationError` from `validate`, call `retry`."""

    def __init__(self, schema: CoreNode, *, has_only_scalars: bool) -> None:
        self._rewriter, self._has_only_scalars = SchemaRewriter(schema), has_only_scalars
        self.nodes, self._has_backtracking = self._rewriter.nodes, self._rewriter.has_backtracking
        self._union_visit_count = self._value_count = 0
        self._max_union_visits: int | None = None
        self._cpu_deadline = 0.0
        self.validate = self._build_validator(schema, is_exhaustive=False)

    def retry(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Validate with integers converted for strings, or raise `ArgumentValidationError`."""
        try:
            return self._validate_with_coercion(arguments)
        except ValidationError as error:
            problems = format_errors(error)
        if not self._has_only_scalars:
            problems = self._find_all_problems(arguments) or problems
        raise ArgumentValidationError(problems)

    def _find_all_problems(self, arguments: Mapping[str, Any]) -> list[str]:
        """Return every validation error, or none if the input is too large to validate exhaustively."""
        document = to_json(arguments)
        if (value_count := _count_values(document)) > MAX_SMALL_INPUT_VALUES:
            return []
        max_copy_count = MAX_COPIED_BYTES // (len(document) + value_count * _COPIED_VALUE_SIZE)
        if max_copy_count < (len(_count_values_by_depth(arguments)) if self._rewriter.recursive_refs else 1):
            return []
        self._max_union_visits = max_copy_count
        try:
            self._validate_exhaustively(arguments)
        except ValidationError as error:
            if error.error_count() <= MAX_FORMATTED_ERRORS:
                return format_errors(error)
        except ArgumentValidationError:
            pass
        finally:
            self._max_union_visits = None
        return []

    # Most handlers never receive an invalid input, so these are computed on first use.

    @cached_property
    def _validate_with_coercion(self) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
        return self._build_validator(self._rewriter.coercing_schema, is_exhaustive=False)

    @cached_property
    def _validate_exhaustively(self) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
        return self._build_validator(self._rewriter.coercing_schema, is_exhaustive=True)

    def _build_validator(self, schema: Any, *, is_exhaustive: bool) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
        # With `_use_prebuilt`, a model's own validator would replace its modified schema.
        if self._has_only_scalars:
            return SchemaValidator(schema, _use_prebuilt=False).validate_python
        schema = self._rewriter.limit_backtracking(schema, self._count_visit) if self._has_backtracking else schema
        schema = schema if is_exhaustive else self._rewriter.limit_errors(schema)
        validate_json = SchemaValidator(schema, _use_prebuilt=False).validate_json

        def validate(arguments: Mapping[str, Any]) -> Any:
            # JSON mode, because a strict model accepts a date or a tuple from JSON, but not from a str or a list.
            document = to_json(arguments)
            untyped_arguments = None
            if len(document) > MAX_UNCHECKED_BYTES:
                # Skip `Any` arguments: validation only copies them, through a parse tree larger than the copy.
                if untyped_arguments := {
                    name: arguments[name] for name in self._rewriter.untyped_names if name in arguments
                }:
                    arguments = {**arguments, **dict.fromkeys(untyped_arguments)}
                    document = to_json(arguments)
                self._check_memory_limits(arguments, document)
            if self._has_backtracking:
                self._union_visit_count, self._value_count = 0, _count_values(document)
                self._cpu_deadline = time.thread_time() + UNION_CPU_SECONDS + UNION_CPU_SECONDS_PER_BYTE * len(document)
            return (
                validate_json(document) | from_json(to_json(untyped_arguments))
                if untyped_arguments
                else validate_json(document)
            )

        return validate

    def _check_memory_limits(self, arguments: Mapping[str, Any], document: bytes) -> None:
        max_size = max(MAX_VALIDATION_BYTES, MAX_VALIDATION_BYTES_PER_BYTE * len(document))
        if _estimate_memory(document) > max_size and _estimate_memory(_JSON_STRING.sub(b"", document)) > max_size:
            raise ArgumentValidationError(["the input has too many arrays and objects to validate; send fewer items"])
        if self._rewriter.recursive_refs:
            counts = _count_values_by_depth(arguments)
            total_depth = sum(depth * count for depth, count in enumerate(counts))
            if total_depth > max(MAX_TOTAL_DEPTH, MAX_MEAN_DEPTH * sum(counts)):
                raise ArgumentValidationError(["the input has too many deeply nested values; send fewer items"])

    def _count_visit(self) -> None:
        self._union_visit_count = visit_count = self._union_visit_count + 1
        # One visit for each value is linear work, so it extends the deadline.
        extension = min(UNION_CPU_SECONDS_PER_VALUE * min(visit_count, self._value_count), MAX_UNION_EXTENSION_SECONDS)
        has_timed_out = visit_count % 8 == 0 and time.thread_time() > self._cpu_deadline + extension
        if has_timed_out or visit_count == self._max_union_visits:
            raise ArgumentValidationError(["the input is nested too deeply to validate against a recursive union"])


def _count_values(document: bytes) -> int:
    """Return an upper bound on the number of JSON values; delimiters inside strings are also counted."""
    return sum(map(document.count, (b",", b"[", b"{")))


def _estimate_memory(document: bytes) -> int:
    container_count = document.count(b"[") + document.count(b"{")
    return document.count(b",") * _COPIED_VALUE_SIZE + container_count * _COPIED_CONTAINER_SIZE


def _count_values_by_depth(arguments: Mapping[str, Any]) -> list[int]:
    counts, values = [], list(arguments.values())
    while values:
        counts.append(len(values))
        containers = [value for value in values if type(value) is list or type(value) is dict]
        values = [child for value in containers for child in (value.values() if type(value) is dict else value)]
    return counts
