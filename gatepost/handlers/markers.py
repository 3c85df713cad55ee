"""Rejecting other frameworks' injection markers, since the client would otherwise supply those parameters."""

import dataclasses
import inspect
from annotationlib import Format, ForwardRef
from collections.abc import Iterator
from typing import Any, NewType, TypeVar, get_args, get_origin, get_type_hints

from pydantic import BaseModel
from pydantic.fields import FieldInfo

_USE_PROVIDER = "declare the dependency with @provider, take `ctx: gatepost.Context` and call `await name.use(ctx)`"
_USE_CONTEXT = "take `ctx: gatepost.Context` as a parameter of the handler"
_USE_AUTH = "take `ctx: gatepost.Context` and call `use_auth(ctx)`"
_USE_REQUEST = "take `ctx: gatepost.Context`, and read the caller from `use_auth(ctx)` and metadata from `ctx.request`"
_USE_RESULT = "return the result, or raise ToolError"
_USE_LIFESPAN = "submit the work to a task group or queue that a @lifespan value owns"
_USE_PROGRESS = "take `ctx: gatepost.Context` and call `await ctx.progress(...)`"

# By top-level package and name, so that no library is imported. A subclass matches through its bases.
_REPLACEMENTS = {
    ("fastapi", "Depends"): _USE_PROVIDER,
    ("fastapi", "Security"): f"set scopes= on the decorator, or {_USE_PROVIDER}",
    ("fastapi", "SecurityScopes"): _USE_AUTH,
    ("fastapi", "SecurityBase"): _USE_AUTH,
    ("fastapi", "HTTPAuthorizationCredentials"): _USE_AUTH,
    ("fastapi", "HTTPBasicCredentials"): _USE_AUTH,
    ("fastapi", "Header"): _USE_REQUEST,
    ("fastapi", "Cookie"): _USE_REQUEST,
    ("starlette", "HTTPConnection"): _USE_REQUEST,
    ("starlette", "Response"): _USE_RESULT,
    ("starlette", "BackgroundTask"): _USE_LIFESPAN,
    ("starlette", "UploadFile"): "take the content as a `pydantic.Base64Bytes` parameter",
    ("uncalled_for", "Dependency"): _USE_PROVIDER,  # FastMCP's dependency injection library
    ("uncalled_for", "Depends"): _USE_PROVIDER,
    ("uncalled_for", "_Provided"): _USE_PROVIDER,
    ("docket", "Dependency"): _USE_PROVIDER,  # the same, in earlier releases
    ("fastmcp", "Context"): _USE_CONTEXT,
    ("fastmcp", "CurrentContext"): _USE_CONTEXT,
    ("fastmcp", "_CurrentContext"): _USE_CONTEXT,
    ("fastmcp", "_OptionalCurrentContext"): _USE_CONTEXT,
    ("fastmcp", "_CurrentAccessToken"): _USE_AUTH,
    ("fastmcp", "_TokenClaim"): _USE_AUTH,
    ("fastmcp", "_CurrentHeaders"): _USE_REQUEST,
    ("fastmcp", "_CurrentRequest"): _USE_REQUEST,
    ("fastmcp", "Progress"): _USE_PROGRESS,
    ("mcp", "Context"): _USE_CONTEXT,
    ("mcp", "ServerRequestContext"): _USE_CONTEXT,
    ("mcp", "AccessToken"): _USE_AUTH,
    ("mcp", "Resolve"): _USE_PROVIDER,
    ("mcp", "Elicit"): "take `ctx: gatepost.Context` and call `await ctx.elicit(...)`",
    ("mcp", "Sample"): "take `ctx: gatepost.Context` and call `await ctx.sample(...)`",
    ("mcp", "ListRoots"): "take `ctx: gatepost.Context` and call `await ctx.roots()`",
    ("gatepost", "Provider"): "take `ctx: gatepost.Context` and call `await name.use(ctx)` on the provider",
    ("gatepost", "Identity"): _USE_AUTH,
    ("gatepost", "ClerkIdentity"): "take `ctx: gatepost.Context` and call `clerk.use_auth(ctx)`",
    ("gatepost", "RequestInfo"): "take `ctx: gatepost.Context` and read `ctx.request`",
    ("gatepost", "CancelSignal"): "take `ctx: gatepost.Context` and read `ctx.signal`",
    ("gatepost", "Context"): _USE_CONTEXT,
}
SCALAR_TYPES = (str, int, float, bool, type(None))


def reject_injection_markers(parameter: inspect.Parameter, *, is_context: bool) -> None:
    """Raise `TypeError` if the annotation or default of `parameter` contains an injection marker at any depth."""
    pending = [parameter.annotation, parameter.default]
    visited: dict[int, Any] = {}  # holds each object, so that its id is not reused
    while pending:
        item = pending.pop()
        if id(item) in visited or item is parameter.empty or (type(item) is type and item in SCALAR_TYPES):
            continue
        visited[id(item)] = item
        for key in _iter_lookup_keys(item):
            if key in _REPLACEMENTS and not (is_context and key == ("gatepost", "Context")):
                package = "fastmcp" if key[0] in ("uncalled_for", "docket") else key[0]
                raise TypeError(
                    f"parameter {parameter.name!r} uses {package}'s {_get_marker_name(item)}, which Gatepost does not "
                    f"inject into a parameter; instead, {_REPLACEMENTS[key]}"
                )
        pending.extend(_get_children(item))


def _iter_lookup_keys(item: Any) -> Iterator[tuple[str, str]]:
    owners = [item] if inspect.isfunction(item) else (item if isinstance(item, type) else type(item)).__mro__
    for owner in owners:
        yield str(owner.__module__).partition(".")[0], owner.__name__


def _get_marker_name(item: Any) -> str:
    owner = item if isinstance(item, type) or inspect.isfunction(item) else type(item)
    return str(owner.__name__).lstrip("_")


def _get_children(item: Any) -> list[Any]:
    if (origin := get_origin(item)) is not None:
        return [origin, *get_args(item)]
    if type(item).__name__ == "TypeAliasType":  # of `typing` or `typing_extensions`
        return [item.__value__]
    if isinstance(item, NewType):
        return [item.__supertype__]
    if isinstance(item, TypeVar):
        return [item.__bound__, item.__default__, *item.__constraints__]
    if isinstance(item, FieldInfo):
        return [item.annotation, item.default, *item.metadata]
    if inspect.ismethod(item):  # such as `database.use`
        return [item.__self__]
    return _get_field_declarations(item) if isinstance(item, type) else []


def _get_field_declarations(cls: type) -> list[Any]:
    """Return the annotations and defaults of the fields of a model, dataclass, `TypedDict` or `NamedTuple`."""
    if issubclass(cls, BaseModel):
        if not cls.__pydantic_complete__:
            cls.model_rebuild(raise_errors=False)  # as its first use would; resolves forward references
        # Merging `Annotated[str, Header()]` into a field drops the marker's class, so read the annotations too.
        names = cls.model_fields.keys()
        base_hints = [inspect.get_annotations(base, format=Format.FORWARDREF) for base in cls.__mro__[:-2]]
        annotations = [hints[name] for hints in base_hints for name in names & hints.keys()]
        if any(isinstance(annotation, (str, ForwardRef)) for annotation in annotations):
            annotations = [hint for name, hint in _get_class_hints(cls).items() if name in names]
        return [*cls.model_fields.values(), *annotations]
    if dataclasses.is_dataclass(cls):
        fields = dataclasses.fields(cls)
        hints = _get_class_hints(cls)
        return [item for field in fields for item in (hints.get(field.name, field.type), field.default)]
    if hasattr(cls, "__required_keys__") or hasattr(cls, "_field_defaults"):
        return [*_get_class_hints(cls).values(), *getattr(cls, "_field_defaults", {}).values()]
    return []


def _get_class_hints(cls: type) -> dict[str, Any]:
    return get_type_hints(cls, include_extras=True, format=Format.FORWARDREF)
