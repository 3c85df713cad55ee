"""Identity, providers and cancellation for a server that is built on the official SDK's `MCPServer`."""

import json
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import anyio
import mcp_types as types
from mcp.server import ServerRequestContext
from mcp.server.auth.middleware.auth_context import auth_context_var
from mcp.server.context import CallNext, HandlerResult
from mcp.server.mcpserver import MCPServer
from mcp.server.request_state import RequestStateBoundary
from mcp.server.streamable_http_manager import StreamableHTTPASGIApp
from mcp.server.transport_security import TransportSecuritySettings
from mcp.shared.exceptions import MCPError
from mcp_types.methods import INPUT_REQUIRED_METHODS, is_input_required
from starlette.types import ASGIApp, Receive, Scope, Send

from gatepost.app.application import HttpApp, WrappedApp, build_access_policy, check_exposure
from gatepost.app.assembly import create_server_storage, create_storage_lifespan
from gatepost.app.auth_settings import resolve_auth
from gatepost.app.settings import Settings, load_settings
from gatepost.auth.identity import Identity, get_caller_key, get_client_key
from gatepost.auth.variables import AUTH_SETTING_NAMES, format_variable_name, read_variables
from gatepost.auth.verifier import NoAuth, Verifiers
from gatepost.dispatch.single_use import claim_call, get_claim_ids
from gatepost.middleware.address import Address
from gatepost.middleware.auth import IDENTITY_KEY
from gatepost.middleware.disconnect import DisconnectWatcher
from gatepost.middleware.events import NonPublishingChannel
from gatepost.middleware.signals import create_shutdown_hook
from gatepost.protocol.request_state import RequestState, check_request_state
from gatepost.providers.context import Context, RequestContext
from gatepost.providers.definition import Provider
from gatepost.providers.errors import ToolError
from gatepost.providers.outcome import log_teardown_errors
from gatepost.providers.request import ClientDescription, RequestInfo
from gatepost.providers.runtime import Runtime
from gatepost.providers.scope import RequestScope
from gatepost.providers.signal import CancelSignal
from gatepost.storage.claims import ClaimStore
from gatepost.utils.encoding import compute_digest

__all__ = ["current_context", "protect"]


@dataclass
class _RoundStatus:
    """What `_Bridge` reports to `_SingleUseMiddleware`, through the user's middleware between them."""

    may_have_committed: bool = False


_SIGNAL_KEY = "gatepost.signal"
# The SDK passes no context to a static resource. It is set around each message.
_current_context: ContextVar[Context] = ContextVar("gatepost.context")
_current_round: ContextVar[_RoundStatus | None] = ContextVar("gatepost.round", default=None)
_CHANNEL = NonPublishingChannel("behind protect(), call a notify_* method of the SDK's Context")

_SUPPORTED_SETTINGS = (
    "url",
    "path",
    "allowed_hosts",
    "allowed_origins",
    "trusted_proxies",
    "scopes",
    "request_scopes",
    "implied_scopes",
    "max_token_size",
    "max_body_size",
    "teardown_timeout",
    "drain_timeout",
    "redis_url",
    "store",
    "data_directory",
)
# These restrict nothing, so their variables may be set for a `Server` in the same process.
_IGNORED_VARIABLES = (
    "version",
    "title",
    "instructions",
    "subscriptions",
    "page_size",
    "ignore_arguments",
    "cache_ttl",
    "keepalive",
    "metrics",
)
_SETTINGS_BY_SDK_OPTION = {"streamable_http_path": "path", "max_request_body_size": "max_body_size"}


def current_context() -> Context:
    """Get the `Context` of the message that an `MCPServer` handler is serving.

    Returns:
        The context, for `provider.use(ctx)`, `use_auth(ctx)` and `ctx.signal`.

    Raises:
        RuntimeError: The caller is not running in a handler of a server that was passed to `protect`.
    """
    try:
        return _current_context.get()
    except LookupError:
        raise RuntimeError("current_context() works only in a handler of a server given to protect()") from None


def protect(
    server: MCPServer[Any],
    *,
    providers: Iterable[Provider[Any]] = (),
    auth: Verifiers | NoAuth | None = None,
    url: str | None = None,
    scopes: Iterable[str] | None = None,
    path: str | None = None,
    allowed_hosts: Iterable[str] | None = None,
    allowed_origins: Iterable[str] | None = None,
    **options: Any,
) -> ASGIApp:
    """Add authentication, providers and cancellation to a server that is built on the SDK.

    A setting that is omitted is read from its `GATEPOST_*` variable, as for `Server`.

    Args:
        server: The SDK's server, without `auth=` or `token_verifier=`.
        providers: The `@provider` and `@lifespan` values that its handlers may use through `current_context()`.
        auth: A verifier, a list of them, or `NO_AUTH`. Without one, only loopback requests are accepted.
        url: The public address of the endpoint, which is also the audience of its tokens.
        scopes: The scopes that every request must have.
        path: The path of the endpoint. The default is `/mcp`.
        allowed_hosts: Accepted `Host` values, besides loopback and the host of `url`.
        allowed_origins: The origins of the web pages that may call the endpoint.
        **options: Further settings of `Server` that apply, such as `max_body_size` or `redis_url`. Any other option
            is passed to the SDK's `streamable_http_app`.

    Returns:
        The ASGI app to serve.

    Raises:
        ValueError: `server` has its own authentication, or a security setting or limit cannot be applied to it.
    """
    if server.settings.auth is not None:
        raise ValueError("Remove auth= and token_verifier= from the MCPServer, and pass auth= to protect()")
    options.update(url=url, scopes=scopes, path=path, allowed_hosts=allowed_hosts, allowed_origins=allowed_origins)
    settings, auth = _extract_settings(options), resolve_auth(auth)
    address = Address(settings["url"], settings["path"], settings["allowed_hosts"])
    policy = build_access_policy(auth, address, settings, local_only=auth is None)
    if policy.authorizer is None and (settings["scopes"] or settings["request_scopes"] or settings["implied_scopes"]):
        raise ValueError("Without auth= no caller has an identity, so the server cannot use scopes=")
    storage = create_server_storage(server.name, settings)
    runtime: Runtime = Runtime(
        [create_shutdown_hook(lambda: runtime), create_storage_lifespan(storage), *providers],
        settings["teardown_timeout"],
        settings["drain_timeout"],
        before_start=lambda: check_exposure(auth, address),
    )
    boundary_ends = [
        index for index, entry in enumerate(server.middleware, 1) if isinstance(entry, RequestStateBoundary)
    ]
    server.middleware.insert(max(boundary_ends, default=0), _SingleUseMiddleware(storage.claims))
    server.middleware.append(_Bridge(runtime))

    # Host and Origin are checked by Gatepost's middleware. The SDK's route is removed, so that no path bypasses them.
    disabled_security = TransportSecuritySettings(enable_dns_rebinding_protection=False)
    sdk_app = server.streamable_http_app(
        transport_security=disabled_security, max_request_body_size=settings["max_body_size"], **options
    )
    [route] = [route for route in sdk_app.routes if isinstance(getattr(route, "endpoint", None), StreamableHTTPASGIApp)]
    sdk_app.routes.remove(route)
    endpoint = _add_disconnect_signal(route.endpoint)  # type: ignore[attr-defined]
    http = HttpApp(endpoint, runtime, policy)
    return WrappedApp(lambda: http, sdk_app, has_host_app=False)


def _extract_settings(options: dict[str, Any]) -> Settings:
    """Remove Gatepost's settings from `options`, and complete them from the variables."""
    unsupported = [name for name in Settings.__annotations__ if name not in _SUPPORTED_SETTINGS]
    names = [f"{name}=" for name in unsupported if name in options]
    names += map(format_variable_name, read_variables(name for name in unsupported if name not in _IGNORED_VARIABLES))
    if names:
        raise ValueError(
            f"protect() cannot apply {' or '.join(names)}, since the SDK serves the protocol. "
            "Remove the setting, or serve the tools with gatepost.Server"
        )
    if names := [f"{name}=" for name in AUTH_SETTING_NAMES if name in options]:
        raise ValueError(f"protect() does not take {' or '.join(names)}; configure the verifier given as auth=")
    if "transport_security" in options:
        raise ValueError("protect() does not take transport_security=; pass allowed_hosts= and allowed_origins=")
    arguments = {name: options.pop(name, None) for name in _SUPPORTED_SETTINGS}
    for option, name in _SETTINGS_BY_SDK_OPTION.items():
        if option in options:
            if arguments[name] is not None:
                raise ValueError(f"protect() got both {name}= and {option}=; pass only {name}=")
            arguments[name] = options.pop(option)
    return load_settings(Settings, arguments)


def _add_disconnect_signal(app: ASGIApp) -> ASGIApp:
    async def endpoint(scope: Scope, receive: Receive, send: Send) -> None:
        signal = CancelSignal()
        watcher = DisconnectWatcher(receive, signal)

        async def send_and_track_completion(message: Any) -> None:
            if message["type"] == "http.response.body" and not message.get("more_body"):
                watcher.mark_response_sent()
            await send(message)

        watcher.start()
        try:
            await app({**scope, _SIGNAL_KEY: signal}, watcher.receive, send_and_track_completion)
        finally:
            watcher.close()

    return endpoint


class _SingleUseMiddleware:
    """Makes a `requestState` valid for one successful call, by wrapping it with the call's id and its caller.

    It is directly inside the SDK's `RequestStateBoundary`, which encrypts the wrapper, so the user's middleware and
    handlers see only their own state.
    """

    def __init__(self, claims: ClaimStore) -> None:
        self._claims = claims

    async def __call__(self, ctx: ServerRequestContext[Any, Any], call_next: CallNext) -> HandlerResult:
        if ctx.method not in INPUT_REQUIRED_METHODS:
            return await call_next(ctx)
        if ctx.params is None or ctx.params.get("requestState") is None:
            return await self._wrap_state(ctx, await call_next(ctx), None)
        state = _unwrap_state(ctx, ctx.params["requestState"])
        params = {name: value for name, value in ctx.params.items() if name != "requestState"} | state.payload
        await claim_call(self._claims, state, get_caller_key(_get_identity(ctx)), "keys in request_state_security")
        current_round, has_succeeded = _RoundStatus(), False
        try:
            with _current_round.set(current_round):
                result = await call_next(replace(ctx, params=params))
            has_succeeded = not _is_unsuccessful(result)
            # Before the release, so that any later claim outlives the new state.
            return await self._wrap_state(ctx, result, state)
        finally:
            if not (has_succeeded or current_round.may_have_committed):
                with anyio.CancelScope(shield=True):
                    await self._claims.release_claim(state.call_id)

    async def _wrap_state(
        self, ctx: ServerRequestContext[Any, Any], result: HandlerResult, previous: RequestState | None
    ) -> HandlerResult:
        """An `input_required` result gets a `requestState` even if its handler set none."""
        if not is_input_required(result):
            return result
        inner_state = result.get("requestState") if isinstance(result, Mapping) else result.request_state
        params = {} if inner_state is None else {"requestState": inner_state}
        call_id, epoch_id = await get_claim_ids(self._claims, previous, get_caller_key(_get_identity(ctx)))
        text = json.dumps([_compute_caller_digest(ctx), call_id, time.time(), epoch_id, params])
        if isinstance(result, Mapping):
            return {**result, "requestState": text}
        return result.model_copy(update={"request_state": text})


def _unwrap_state(ctx: ServerRequestContext[Any, Any], text: str) -> RequestState:
    """Its `payload` holds the parameters to restore."""
    fields = None
    with suppress(ValueError, TypeError):
        fields = json.loads(text)
    match fields:
        case [str(caller_digest), str(call_id), float(issued_at), str(epoch_id), dict(params)]:
            state = RequestState(call_id, round_id="", issued_at=issued_at, epoch_id=epoch_id, payload=params)
            # The SDK binds no principal, since its boundary runs before `_Bridge` sets the access token. And its
            # `ttl` is configurable, while a state must not outlive its claim.
            check_request_state(state, caller_digest, _compute_caller_digest(ctx))
            return state
    raise MCPError(types.INVALID_PARAMS, "The requestState has an unknown format; repeat the call without it")


def _get_identity(ctx: ServerRequestContext[Any, Any]) -> Identity | None:
    identity: Identity | None = getattr(ctx.request, "scope", {}).get(IDENTITY_KEY)
    return identity


def _compute_caller_digest(ctx: ServerRequestContext[Any, Any]) -> str:
    return compute_digest(get_client_key(_get_identity(ctx)))


def _is_unsuccessful(result: Any) -> bool:
    is_error = result.get("isError") if isinstance(result, dict) else getattr(result, "is_error", False)
    return bool(is_error) or is_input_required(result)


class _Bridge:
    """An SDK middleware that gives each message a scope of its own: a session's task outlives its requests."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def __call__(self, ctx: ServerRequestContext[Any, Any], call_next: CallNext) -> HandlerResult:
        http = getattr(ctx.request, "scope", {})
        async with self._runtime.open_scope(
            http.get(IDENTITY_KEY),
            http,
            parent_signal=http.get(_SIGNAL_KEY),
            channel=_CHANNEL,
            create_request_info=lambda: _create_request_info(ctx),
        ) as scope:
            with _current_context.set(RequestContext(scope)), auth_context_var.set(http.get("user")):
                return await self._run_in_scope(scope, ctx, call_next)

    async def _run_in_scope(
        self, scope: RequestScope, ctx: ServerRequestContext[Any, Any], call_next: CallNext
    ) -> HandlerResult:
        has_succeeded, will_start = False, not scope.signal.cancelled
        try:
            try:
                result: Any = await scope.run_in_cancel_scope(call_next, ctx)
            except BaseException as error:
                log_teardown_errors((await scope.close(error)).new_errors)
                if not (scope.signal.cancelled and isinstance(error, Exception)):
                    raise
                raise MCPError(types.INTERNAL_ERROR, "The request was cancelled") from None
            has_failed = _is_unsuccessful(result)
            outcome = await scope.close(ToolError("The call did not succeed") if has_failed else None)
            log_teardown_errors(outcome.new_errors)
            has_succeeded = outcome.is_success
            if has_failed or has_succeeded:
                return result  # type: ignore[no-any-return]
            if ctx.method != "tools/call":
                raise MCPError(types.INTERNAL_ERROR, "Internal error")
            envelope = {name: result[name] for name in ("resultType", "_meta") if name in result}
            return {"content": [{"type": "text", "text": "Tool execution failed"}], "isError": True, **envelope}
        finally:
            if current_round := _current_round.get():
                is_partial = will_start and scope.is_cancelled and not scope.has_teardown
                current_round.may_have_committed = has_succeeded or scope.may_have_committed or is_partial


def _create_request_info(ctx: ServerRequestContext[Any, Any]) -> RequestInfo:
    client = None
    if params := ctx.session.client_params:
        fields = params.model_dump(mode="json", by_alias=True, exclude_none=True)
        client = ClientDescription(fields["clientInfo"], fields["capabilities"])
    return RequestInfo(ctx.request_id or 0, ctx.protocol_version, client, (ctx.params or {}).get("_meta") or {})
