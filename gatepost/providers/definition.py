"""`Provider`, and the `@provider` and `@lifespan` decorators that create one."""

import asyncio
import inspect
from annotationlib import Format
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, overload

from gatepost.providers.context import Context, RequestContext, check_context

type Resolver[T] = Callable[[Context], T] | Callable[[], T]
type Deferred[T] = AsyncIterator[T] | Awaitable[T] | Iterator[T]


@dataclass(frozen=True, eq=False, repr=False)
class Provider[T]:
    """An immutable definition of a dependency. Create one with `@provider` or `@lifespan`."""

    name: str
    """The label in error messages, metrics and spans. It need not be unique."""
    _resolver: Callable[..., Any]
    """The function that creates the value."""
    is_lifespan: bool = False
    """Whether the value lives for a server run instead of a request."""
    _definition: object = field(default_factory=object)
    """The lookup key, which a provider shares with its overrides."""
    _takes_context: bool = field(init=False)
    """Whether `_resolver` is called with `ctx`."""

    def __post_init__(self) -> None:
        _check_name(self.name)
        object.__setattr__(self, "_takes_context", _has_context_parameter(self.name, self._resolver))

    def use(self, ctx: Context) -> Coroutine[Any, Any, T]:
        """Get the provider's value for a request. The first call runs the resolver; later calls share its outcome.

        Args:
            ctx: The context that the calling handler or resolver received.

        Returns:
            A coroutine that returns the value, or raises the resolver's exception. Always await it.

        Raises:
            TypeError: Gatepost did not create `ctx`.
            MissingProviderError: The provider is not registered, or is per-request and `ctx` is a lifespan value's.
            ProviderCycleError: The provider depends on itself, directly or through others.
            RequestCancelled: The request was cancelled or timed out.
            RuntimeError: The request has ended, or the provider would start during teardown.
        """
        if type(ctx) is not RequestContext:
            check_context(ctx)
        return ctx._scope.resolve(self, ctx._owner)

    def provide(self, resolver: Resolver[Deferred[T] | T]) -> Provider[T]:
        """Create an override of this provider, such as a test double. The original is unchanged.

        Args:
            resolver: The replacement resolver. It takes `ctx` or no arguments, and produces the same type.

        Returns:
            A provider to list in `providers=` instead of this one. `use` on either then returns its value.

        Raises:
            TypeError: `resolver` is not callable, or requires other arguments.
        """
        return Provider(self.name, resolver, self.is_lifespan, self._definition)

    def __repr__(self) -> str:
        return f"<{'lifespan' if self.is_lifespan else 'provider'} {self.name}>"


@dataclass(frozen=True)
class _ProviderDecorator:
    is_lifespan: bool
    name: str | None = None

    @overload
    def __call__[T](self, resolver: Resolver[Deferred[T]], *, name: str | None = None) -> Provider[T]: ...
    @overload
    def __call__[T](self, resolver: Resolver[T], *, name: str | None = None) -> Provider[T]: ...
    @overload
    def __call__(self, *, name: str | None = None) -> _ProviderDecorator: ...
    def __call__(self, resolver: Callable[..., Any] | None = None, *, name: str | None = None) -> Any:
        name = self.name if name is None else name
        if name is not None:
            _check_name(name)
        if resolver is None:
            return type(self)(self.is_lifespan, name)
        if isinstance(resolver, str) and name is None:
            decorator = "lifespan" if self.is_lifespan else "provider"
            raise TypeError(
                f"The resolver must be a function, got a str. For a name write @{decorator}(name=...); "
                "for a fixed value write `lambda ctx: value`"
            )
        if name is None:
            name = str(getattr(resolver, "__name__", type(resolver).__name__))
        return Provider(name, resolver, self.is_lifespan)


class _LifespanDecorator(_ProviderDecorator):
    """Differs only in its overloads: a task that a `@lifespan` resolver returns is the value, and is not awaited."""

    if TYPE_CHECKING:

        @overload  # type: ignore[override]
        def __call__[T](
            self, resolver: Resolver[asyncio.Task[T]], *, name: str | None = None
        ) -> Provider[asyncio.Task[T]]: ...
        @overload
        def __call__[T](self, resolver: Resolver[Deferred[T]], *, name: str | None = None) -> Provider[T]: ...
        @overload
        def __call__[T](self, resolver: Resolver[T], *, name: str | None = None) -> Provider[T]: ...
        @overload
        def __call__(self, *, name: str | None = None) -> _LifespanDecorator: ...
        def __call__(self, resolver: Callable[..., Any] | None = None, *, name: str | None = None) -> Any: ...


provider = _ProviderDecorator(is_lifespan=False)
"""Declare a dependency that is resolved on first use, at most once per request.

Write `@provider`, `@provider(name=...)` or `provider(resolver)`, and list the result in `providers=`.

In a generator, the code after `yield` is the teardown, which runs before the response is sent. If the call failed,
its exception is raised at the `yield`; if it was cancelled or timed out, `RequestCancelled` is.

Args:
    resolver (Callable): A function or generator, sync or async, that takes `ctx` or no arguments. A sync resolver
        runs on the event loop, so it must not block.
    name (str | None): The label in error messages, metrics and spans. Defaults to the resolver's name.

Returns:
    (Provider): The provider, or a decorator if `resolver` is omitted.

Raises:
    TypeError: `resolver` is not callable or requires other arguments, or `name` is not a `str`.
    ValueError: `name` is blank.
"""

lifespan = _LifespanDecorator(is_lifespan=True)
"""Declare a dependency that lives as long as the server, such as a connection pool.

Lifespan values start in the order in which `providers=` lists them, and stop in reverse order. In a generator, the
code after `yield` runs at shutdown, and no request's exception is raised there.

Args:
    resolver (Callable): A function or generator, sync or async, that takes `ctx` or no arguments. That `ctx` has no
        identity, and can use only other lifespan values. An `asyncio.Task` that it returns is the value, and is not
        awaited.
    name (str | None): The label in error messages. Defaults to the resolver's name.

Returns:
    (Provider): The provider, or a decorator if `resolver` is omitted.

Raises:
    TypeError: `resolver` is not callable or requires other arguments, or `name` is not a `str`.
    ValueError: `name` is blank.
"""

type Bindings = dict[object, Provider[Any]]


def build_bindings(providers: Iterable[Provider[Any]]) -> Bindings:
    """Validate `providers`, and index them by definition."""
    bindings: Bindings = {}
    for binding in providers:
        # Not isinstance: a provider may come from a second imported copy of the package.
        if not hasattr(binding, "_definition"):
            raise TypeError(f"{binding!r} is not a provider; decorate it with @provider or @lifespan")
        if not hasattr(type(binding), "provide"):  # functools.wraps copies a provider's fields, but not its methods
            decorator = "@lifespan" if getattr(binding, "is_lifespan", False) else "@provider"
            raise TypeError(
                f"Provider {getattr(binding, 'name', binding)!r} has a decorator above {decorator}, which would "
                f"never run; move that decorator below {decorator}"
            )
        if binding._definition in bindings:
            raise ValueError(f"Provider {binding.name!r} is registered twice; an override replaces the original")
        bindings[binding._definition] = binding
    return bindings


def _check_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(
            f"A provider's name must be a str, got {type(name).__name__}; "
            'write name="...", or omit name to use the resolver\'s'
        )
    if not name.strip():
        raise ValueError(f"A provider's name must not be blank, got {name!r}")


def _has_context_parameter(name: str, resolver: Callable[..., Any]) -> bool:
    if not callable(resolver):
        raise TypeError(
            f"The resolver of {name!r} must be a function, got {type(resolver).__name__}; "
            "for a fixed value write `lambda ctx: value`"
        )
    try:
        signature = inspect.signature(resolver, annotation_format=Format.FORWARDREF)
    except ValueError:  # built-ins such as dict and time.monotonic
        return False
    first_parameter = next(iter(signature.parameters.values()), None)
    takes_context = first_parameter is not None and (
        first_parameter.default is first_parameter.empty or first_parameter.name == "ctx"
    )
    try:
        signature.bind(*[None] * takes_context)
    except TypeError as error:
        raise TypeError(f"The resolver of {name!r} must take ctx or no arguments: {error}") from None
    return takes_context
