"""The types of the keyword arguments of `@tool`, `@resource` and `@prompt`, whose docstrings describe them."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, TypedDict

from mcp_types import Annotations, Icon, ToolAnnotations

from gatepost.auth.identity import Identity
from gatepost.providers.context import Context

Completer = Callable[[str, Mapping[str, str], Context], Iterable[str] | Awaitable[Iterable[str]]]
"""A completion function. Its parameters are the partial value, the other arguments and `ctx`."""


class Options(TypedDict, total=False):
    name: str
    description: str
    title: str
    icons: list[Icon]
    meta: dict[str, Any]
    scopes: Iterable[str]
    allow: Callable[[Identity], object]
    timeout: float
    rate_limit: str


class ToolOptions(Options, total=False):
    annotations: ToolAnnotations
    ignore_arguments: Iterable[str]


class PromptOptions(Options, total=False):
    complete: Mapping[str, Iterable[str] | Completer]


class ResourceOptions(PromptOptions, total=False):
    annotations: Annotations
    cache_ttl: float
    mime_type: str
    unchecked: Iterable[str]
