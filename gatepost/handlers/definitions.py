"""`@tool`, `@resource` and `@prompt`. They only record options; signatures are inspected when a server is built."""

import copy
import inspect
from collections.abc import Callable
from functools import cached_property, partial, partialmethod, update_wrapper
from types import MethodType
from typing import Any, Concatenate, Protocol, Self, Unpack, overload

from gatepost.auth.identity import Identity, parse_scopes
from gatepost.handlers.callables import get_layers, is_async_callable, takes_receiver
from gatepost.handlers.options import PromptOptions, ResourceOptions, ToolOptions

_OPTION_TYPES: dict[str, Any] = {"tool": ToolOptions, "resource": ResourceOptions, "prompt": PromptOptions}
_ACCESS_OPTIONS = ("scopes", "allow", "rate_limit")


class Definition[**P, R]:
    """A decorated tool, resource or prompt. A direct call runs the function without validation or authorization."""

    _receiver: object
    """The receiver of a bound copy. This reference prevents the reuse of its id, which is part of `_equality_key`."""

    def __init__(self, kind: str, function: Callable[P, R], options: Any, uri: str | None = None) -> None:
        if not callable(function) and not isinstance(function, (classmethod, partialmethod)):
            raise TypeError(f"@{kind} decorates a function; to give it a name, write @{kind}(name=...)")
        known_options = _OPTION_TYPES[kind].__optional_keys__
        if unknown_options := options.keys() - known_options:
            raise TypeError(
                f"@{kind} has no option {min(unknown_options)!r}; it takes {', '.join(sorted(known_options))}"
            )
        if "scopes" in options:
            options = {**options, "scopes": parse_scopes(options["scopes"])}
        if (inner := _find_inner_definition(function)) is not None:
            options = _inherit_access_options(kind, options, inner)
        update_wrapper(self, function, updated=())
        # `functools.wraps` copies this attribute and a proxy forwards it, so it leads from a wrapper to its definition.
        self.gatepost_definition: Definition[..., Any] = self
        self._equality_key: tuple[int, int | None] = (id(self), None)
        named_layer = next((layer for layer in get_layers(function) if _has_own_name(layer)), function)
        self.kind = kind
        self.function = function
        self.uri = uri
        self.options: dict[str, Any] = options
        self.name: str = options.get("name", getattr(named_layer, "__name__", ""))
        self.description: str | None = options.get("description", inspect.getdoc(named_layer))
        self.scopes: tuple[str, ...] = options.get("scopes", ())
        self.timeout: float | None = options.get("timeout")
        self.allow: Callable[[Identity], object] | None = options.get("allow")
        if "allow" in options and (not callable(self.allow) or inspect.iscoroutinefunction(self.allow)):
            raise TypeError(
                f"allow= of {kind} {self.name!r} must be a sync function of the identity, got {self.allow!r}"
            )
        if not self.name.strip() or self.name in ("<lambda>", "__call__"):
            raise ValueError(f"This {kind} needs a name=, since {self.name!r} is not a valid name")
        if self.timeout is not None and not self.timeout > 0:
            raise ValueError(f"timeout of {kind} {self.name!r} must be > 0, got {self.timeout}")

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    @overload  # a class method
    def __get__[T, **Q](  # type: ignore[misc]
        self: Callable[Concatenate[type[T], Q], R], instance: T | None, owner: type[T], /
    ) -> Definition[Q, R]: ...
    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...
    @overload  # an instance method
    def __get__[T, **Q](self: Callable[Concatenate[T, Q], R], instance: T, owner: type[T], /) -> Definition[Q, R]: ...
    @overload  # a static method
    def __get__(self, instance: object, owner: type | None = None, /) -> Self: ...
    def __get__(self, instance: object, owner: type | None = None, /) -> Any:
        """Bind a method as Python would without the decorator. Any other function is left unbound."""
        function: Any = self.function
        if isinstance(function, (staticmethod, MethodType)) or not hasattr(type(function), "__get__"):
            return self
        if not isinstance(function, (classmethod, partialmethod)) and not self._takes_receiver:
            return self
        if (bound_function := function.__get__(instance, owner)) is function:
            return self
        bound = self._replace_function(bound_function)
        bound._receiver = receiver = getattr(bound_function, "__self__", instance)
        bound._equality_key = (self._equality_key[0], id(receiver))
        return bound

    @cached_property
    def _takes_receiver(self) -> bool:
        return takes_receiver(self.function)

    def _replace_function(self, function: Callable[..., Any]) -> Definition[..., Any]:
        """Return a copy that calls `function`. It references `self`, so the id in `_equality_key` is not reused."""
        replaced: Any = copy.copy(self)
        replaced.function = replaced.__wrapped__ = function
        replaced.gatepost_definition, replaced._original = replaced, self
        return replaced  # type: ignore[no-any-return]

    def __eq__(self, other: object) -> bool:
        """Like bound methods, two bindings of one definition to one object are equal."""
        return type(other) is type(self) and self._equality_key == other._equality_key

    def __hash__(self) -> int:
        return hash(self._equality_key)

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name}>"


class AsyncDefinition[**P, R](Definition[P, R]):
    """Satisfies `inspect.iscoroutinefunction`, by which a decorator above it chooses its wrapper."""


# On the class, since `functools.wraps` would copy an instance's marker to a sync wrapper.
inspect.markcoroutinefunction(AsyncDefinition)


def resolve_definition(decorated: Any) -> Definition[..., Any] | None:
    """Return a definition that calls `decorated`, so that decorators above `@tool` also run; `None` if it has none."""
    definition = _find_inner_definition(decorated)
    if definition is None or definition is decorated:
        return definition
    return definition._replace_function(decorated) if callable(decorated) else None


def _find_inner_definition(function: Any) -> Definition[..., Any] | None:
    candidates = (getattr(layer, "gatepost_definition", None) for layer in get_layers(function))
    return next((definition for definition in candidates if hasattr(type(definition), "_replace_function")), None)


def _has_own_name(layer: Any) -> bool:
    return hasattr(layer, "__name__") and not isinstance(layer, partial) and not hasattr(layer, "__partialmethod__")


def _inherit_access_options(kind: str, options: dict[str, Any], inner: Definition[..., Any]) -> dict[str, Any]:
    """Copy the access options of `inner`, since a direct call to it enforces none of them."""
    inherited = {name: inner.options[name] for name in _ACCESS_OPTIONS if inner.options.get(name)}
    for name, value in inherited.items():
        if options.get(name, value) != value:
            raise TypeError(
                f"@{kind} wraps {inner!r} and would replace its {name}=; omit {name}= to keep it, "
                "or wrap the undecorated function"
            )
    return options | inherited


class Decorator(Protocol):
    def __call__[**P, R](self, function: Callable[P, R], /) -> Definition[P, R]: ...


def _apply_decorator(kind: str, function: Callable[..., Any] | None, options: Any, uri: str | None = None) -> Any:
    def create_definition(function: Callable[..., Any]) -> Definition[..., Any]:
        return (AsyncDefinition if is_async_callable(function) else Definition)(kind, function, options, uri)

    return create_definition if function is None else create_definition(function)


@overload
def tool[**P, R](function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> Definition[P, R]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Decorator: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Declare a tool. List the result in `Server(tools=...)`.

    The input and output schemas are derived from the type annotations. A parameter annotated `Context` receives the
    request's context, and is hidden from clients. A sync function runs in a worker thread.

    Args:
        function: The handler. Omit it to pass options, as in `@tool(timeout=10)`.
        **options: Any of the keyword arguments below.

    Keyword Args:
        name (str): The tool's name: 1 to 128 letters, digits, `_`, `-`, `.` or `/`. Defaults to the function's name.
        description (str): The description that the model reads. Defaults to the function's docstring.
        title (str): A human-readable display name.
        icons (list[Icon]): The icons in the tool's `tools/list` entry.
        meta (dict[str, Any]): The `_meta` of that entry.
        annotations (ToolAnnotations): Hints about the tool's behaviour, such as `read_only_hint`.
        scopes (Iterable[str]): The OAuth scopes that a caller needs. A caller who lacks one receives HTTP 403.
        allow (Callable[[Identity], object]): A sync predicate. If it returns a falsy value or raises, the tool is
            omitted from that caller's list, and a call fails as for an unknown tool.
        timeout (float): A timeout in seconds that replaces the server's.
        rate_limit (str): A rate limit for each caller, such as `10/minute`.
        ignore_arguments (Iterable[str]): Undeclared arguments to drop instead of rejecting.

    Returns:
        A definition that can still be called like `function`, or a decorator if `function` is omitted.

    Raises:
        TypeError: An option is unknown, `function` is not callable, or `allow` is not a sync function.
        ValueError: The name is missing or blank, or `timeout` is not positive.
    """
    return _apply_decorator("tool", function, options)


@overload
def prompt[**P, R](function: Callable[P, R], /, **options: Unpack[PromptOptions]) -> Definition[P, R]: ...
@overload
def prompt(**options: Unpack[PromptOptions]) -> Decorator: ...
def prompt(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Declare a prompt. List the result in `Server(prompts=...)`.

    The function's parameters, except one annotated `Context`, are the prompt's arguments. It returns text, a content
    block, a list of those or of messages, or a `GetPromptResult`. A sync function runs in a worker thread.

    Args:
        function: The handler. Omit it to pass options, as in `@prompt(title="Review")`.
        **options: Any of the keyword arguments below.

    Keyword Args:
        name (str): The prompt's name. Defaults to the function's name.
        description (str): The prompt's description. Defaults to the function's docstring.
        title (str): A human-readable display name.
        icons (list[Icon]): The icons in the prompt's `prompts/list` entry.
        meta (dict[str, Any]): The `_meta` of that entry.
        scopes (Iterable[str]): The OAuth scopes that a caller needs. A caller who lacks one receives HTTP 403.
        allow (Callable[[Identity], object]): A sync predicate. If it returns a falsy value or raises, the prompt is
            omitted from that caller's list, and a request fails as for an unknown prompt.
        timeout (float): A timeout in seconds that replaces the server's.
        rate_limit (str): A rate limit for each caller, such as `10/minute`.
        complete (Mapping[str, Iterable[str] | Completer]): Completions by argument name: the values to filter by
            prefix, or a sync or async function `(partial_value, other_arguments, ctx)` that returns the values.

    Returns:
        A definition that can still be called like `function`, or a decorator if `function` is omitted.

    Raises:
        TypeError: An option is unknown, `function` is not callable, or `allow` is not a sync function.
        ValueError: The name is missing or blank, or `timeout` is not positive.
    """
    return _apply_decorator("prompt", function, options)


@overload
def resource[**P, R](uri: Callable[P, R], /) -> Definition[P, R]: ...
@overload
def resource(uri: str | None = None, **options: Unpack[ResourceOptions]) -> Decorator: ...
def resource(uri: Callable[..., Any] | str | None = None, **options: Any) -> Any:
    """Declare a resource or a resource template. List the result in `Server(resources=...)`.

    The function returns `str` for text, `bytes` for a blob, the SDK's resource contents, or any other value for
    JSON. It may have a parameter annotated `Context`. A sync function runs in a worker thread.

    Args:
        uri: A URI, or an RFC 6570 template such as `notes://{id}` whose variables are the function's parameters.
            Defaults to `resource://{name}`, with one more path segment for each parameter. In a bare `@resource`,
            this is the function.
        **options: Any of the keyword arguments below.

    Keyword Args:
        name (str): The resource's name. Defaults to the function's name.
        description (str): The resource's description. Defaults to the function's docstring.
        title (str): A human-readable display name.
        icons (list[Icon]): The icons in the resource's list entry.
        meta (dict[str, Any]): The `_meta` of that entry.
        annotations (Annotations): Hints for the client, such as `audience` and `priority`.
        scopes (Iterable[str]): The OAuth scopes that a caller needs. A caller who lacks one receives HTTP 403.
        allow (Callable[[Identity], object]): A sync predicate. If it returns a falsy value or raises, the resource is
            omitted from that caller's list, and a read fails as for an unknown resource.
        timeout (float): A timeout in seconds that replaces the server's.
        rate_limit (str): A rate limit for each caller, such as `10/minute`.
        complete (Mapping[str, Iterable[str] | Completer]): Completions by template variable: the values to filter by
            prefix, or a sync or async function `(partial_value, other_arguments, ctx)` that returns the values.
        cache_ttl (float): The seconds for which a 2026 client may cache the contents. Defaults to 0.
        mime_type (str): Replaces the MIME type that the return value implies.
        unchecked (Iterable[str]): The template variables that are exempt from the path traversal check, and so may
            contain `..` or an absolute path.

    Returns:
        A decorator, or for a bare `@resource` a definition that can still be called like the function.

    Raises:
        TypeError: An option is unknown, the decorated object is not callable, or `allow` is not a sync function.
        ValueError: The name is missing or blank, or `timeout` is not positive.
    """
    if uri is None or isinstance(uri, str):
        return _apply_decorator("resource", None, options, uri)
    return _apply_decorator("resource", uri, options)
