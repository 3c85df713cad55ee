"""Deriving an input schema from a function's signature, and parsing a request's arguments against it."""

import inspect
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from itertools import islice
from typing import Annotated, Any, TypedDict

from pydantic import Field, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import from_json

from gatepost.handlers.annotations import get_union_members
from gatepost.handlers.callables import get_layers, get_unbound_signature, is_defined_in_class
from gatepost.handlers.markers import SCALAR_TYPES, reject_injection_markers
from gatepost.handlers.schemas.core_schemas import get_core_schema
from gatepost.handlers.schemas.json_schema import generate_json_schema, get_json_types
from gatepost.handlers.schemas.object_size import estimate_item_sizes
from gatepost.handlers.schemas.validation import ArgumentValidationError, ArgumentValidator
from gatepost.providers.errors import ToolError
from gatepost.utils.spelling import find_close_match
from gatepost.utils.validation_errors import MAX_PROBLEMS, join_problems

ALWAYS_IGNORED_ARGUMENTS = frozenset({"wait_for_previous"})
"""Gemini CLI adds this key to tool calls. It is dropped unless the tool declares it."""
MAX_LISTED_ARGUMENTS = 20
UNBOUND_METHOD_MESSAGE = (
    "it is an unbound method; pass it from an instance, as in `Notes().search`, "
    "or remove its first parameter and add @staticmethod"
)


class InvalidArgumentsError(ToolError):
    def __init__(self, problems: list[str], omitted_count: int = 0) -> None:
        super().__init__("Invalid arguments: " + join_problems(problems, omitted_count))


class Arguments:
    """The parameters of a handler, other than its `ctx`."""

    def __init__(
        self, function: Callable[..., Any], ignored_names: Collection[str] = (), *, is_tool: bool = False
    ) -> None:
        signature = get_unbound_signature(function)
        _reject_unbound_method(function, signature)
        self.return_annotation = signature.return_annotation
        self.context_names: list[str] = []
        self._ignored_names = ALWAYS_IGNORED_ARGUMENTS.union(ignored_names) if is_tool else frozenset(ignored_names)
        fields: dict[str, Any] = {}
        for name, parameter in signature.parameters.items():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                is_variadic = parameter.kind is not parameter.POSITIONAL_ONLY
                hint = "; if it belongs to a decorator, apply functools.wraps to the wrapper" if is_variadic else ""
                raise TypeError(f"the parameter {name!r} cannot be passed by name{hint}")
            annotation = parameter.annotation
            is_context = any(hasattr(member, "gatepost_context") for member in get_union_members(annotation))
            reject_injection_markers(parameter, is_context=is_context)
            if is_context or (name == "ctx" and annotation is Any):
                self.context_names.append(name)
            else:
                default = parameter.default
                if default is not parameter.empty:
                    annotation = Annotated[annotation, default if isinstance(default, FieldInfo) else Field(default)]
                fields[name] = annotation
        # Not a model, whose fields could not be called `schema` or `_private`.
        arguments_type = TypedDict("Arguments", fields)  # type: ignore[misc]
        core_schema = get_core_schema(TypeAdapter(arguments_type))
        has_only_scalars = all(
            member in SCALAR_TYPES for field_type in fields.values() for member in get_union_members(field_type)
        )
        validator = ArgumentValidator(core_schema, has_only_scalars=has_only_scalars)
        self._validate, self._retry = validator.validate, validator.retry
        self.item_sizes = estimate_item_sizes(
            [node for node in validator.nodes if node.get("cls") is not arguments_type]
        )

        self.schema = generate_json_schema(core_schema, "validation")
        del self.schema["title"]
        if not ignored_names:
            self.schema["additionalProperties"] = False
        self.properties: dict[str, Any] = self.schema["properties"]
        self.required: list[str] = self.schema.get("required", [])
        json_types = {name: get_json_types(schema, self.schema) for name, schema in self.properties.items()}
        self._non_string_names = {name for name, allowed in json_types.items() if allowed and "string" not in allowed}
        self._null_default_names = {name for name, allowed in json_types.items() if allowed and "null" not in allowed}
        self._null_default_names.difference_update(self.required)
        self._unconverted_names = self.properties.keys() - self._non_string_names - self._null_default_names
        self._accepted_names = self._ignored_names.union(self.properties)

    def parse(self, raw_arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return the validated keyword arguments. Raises `InvalidArgumentsError`, which names each invalid path."""
        problems: list[str] = []
        omitted_count = 0
        converted = raw_arguments
        if not self._unconverted_names.issuperset(raw_arguments):
            converted = self._convert_arguments(raw_arguments)
            problems, omitted_count = self._report_unknown_arguments(raw_arguments)
        try:
            try:
                arguments: dict[str, Any] | None = self._validate(converted)
            except ValidationError:
                arguments = None  # retried outside this block, so that the error's copy of the input is freed
            if arguments is None:
                arguments = self._retry(converted)
        except ArgumentValidationError as error:
            raise InvalidArgumentsError(problems + error.problems, omitted_count) from None
        if problems:
            raise InvalidArgumentsError(problems, omitted_count)
        return arguments

    def _report_unknown_arguments(self, raw_arguments: Mapping[str, Any]) -> tuple[list[str], int]:
        """Return a message for each of the first `MAX_PROBLEMS` unknown arguments, and the count of the rest."""
        if self._accepted_names.issuperset(raw_arguments):
            return [], 0
        names = list(islice((name for name in raw_arguments if name not in self._accepted_names), MAX_PROBLEMS))
        accepted_count = sum(name in raw_arguments for name in self._accepted_names)
        return self._format_unknown_arguments(names), len(raw_arguments) - accepted_count - len(names)

    def _convert_arguments(self, raw_arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Decode JSON strings for non-string parameters, and drop nulls that select a default and unknown names."""
        converted = {}
        for name in self.properties:
            if name not in raw_arguments:
                continue
            value = raw_arguments[name]
            if isinstance(value, str) and name in self._non_string_names:
                with suppress(ValueError):
                    value = from_json(value, allow_inf_nan=False)
            if value is not None or name not in self._null_default_names:
                converted[name] = value
        return converted

    def _format_unknown_arguments(self, names: list[str]) -> list[str]:
        """Suggest a close match for each name. The first name without one gets the list of known arguments."""
        known_names = ", ".join(map(repr, islice(self.properties, MAX_LISTED_ARGUMENTS))) or "none"
        if (unlisted_count := len(self.properties) - MAX_LISTED_ARGUMENTS) > 0:
            known_names += f" and {unlisted_count} more"
        problems, hint = [], f" (known arguments: {known_names})"
        for name in (name[:100] for name in names):
            if match := find_close_match(name, self.properties):
                problems.append(f"{name}: Unknown argument (did you mean {match!r}?)")
            else:
                problems.append(f"{name}: Unknown argument{hint}")
                hint = ""
        return problems


def _reject_unbound_method(function: Callable[..., Any], signature: inspect.Signature) -> None:
    first_parameter = next(iter(signature.parameters.values()), None)
    if first_parameter is None or first_parameter.name not in ("self", "cls"):
        return
    is_untyped = first_parameter.annotation is Any
    is_in_class = is_defined_in_class(get_layers(function)[-1])
    if (is_untyped or is_in_class) if first_parameter.name == "self" else (is_untyped and is_in_class):
        raise TypeError(UNBOUND_METHOD_MESSAGE)
