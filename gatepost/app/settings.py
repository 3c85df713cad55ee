"""A server's settings. Each is an argument of `Server`, a `GATEPOST_*` variable, and a key of a gateway file."""

import os
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from ipaddress import collapse_addresses, ip_network
from pathlib import Path
from typing import Annotated, Any, TypedDict

from mcp.server.subscriptions import SubscriptionBus
from pydantic import BeforeValidator, Field, PlainValidator, TypeAdapter, ValidationError, create_model
from pydantic_core import from_json

from gatepost.app.migration_hints import ARGUMENT_HINTS
from gatepost.auth.authorizer import MAX_TOKEN_SIZE
from gatepost.auth.variables import VARIABLE_PREFIX, format_variable_name, read_variables
from gatepost.middleware.address import Address
from gatepost.middleware.client_address import TrustedProxies
from gatepost.middleware.origin import contains_origins
from gatepost.providers.teardown import TEARDOWN_TIMEOUT
from gatepost.providers.thread_limiter import MAX_THREADS
from gatepost.storage.store import Store
from gatepost.utils.spelling import find_close_match
from gatepost.utils.validation_errors import get_validation_errors, join_problems

_TABLE_SETTINGS = ("implied_scopes", "upstreams")
_ACCESS_LISTS = {"scopes", "allowed_hosts", "allowed_origins", "trusted_proxies"}
_get_adapter: Any = cache(TypeAdapter)


def _parse_string_list(value: Any, separator: str | None = None) -> tuple[str, ...]:
    """Accept a list of strings, or one string that holds a JSON array or comma-separated items."""
    if isinstance(value, str):
        is_json = value.lstrip().startswith(('["', "[]", '[ "'))
        value = from_json(value) if is_json else value.replace(",", separator or " ").split(separator)
    items = tuple(value) if isinstance(value, Iterable) and not isinstance(value, Mapping) else (None,)
    if not all(isinstance(item, str) for item in items):
        raise ValueError("must be a list of strings")
    return tuple(filter(None, map(str.strip, items)))


def _parse_subscriptions(value: Any) -> Any:
    return value if hasattr(value, "subscribe") else _get_adapter(bool).validate_python(value)


def _validate_store(value: Any) -> Any:
    if isinstance(value, str):
        return value.strip()
    if not isinstance(value, Store):
        raise ValueError("must be a sqlite: or Redis URL, or an object with the methods get and compare_and_set")
    return value


def _parse_path(value: Any) -> Path:
    path: Path = _get_adapter(Path).validate_python(value.strip() if isinstance(value, str) else value)
    return path.expanduser().absolute()


StringList = Annotated[Iterable[str], PlainValidator(_parse_string_list)]
StrippedText = Annotated[str, BeforeValidator(lambda value: value.strip() if isinstance(value, str) else value)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
PositiveCount = Annotated[int, Field(gt=0)]


class Settings(TypedDict, total=False):
    """`docs/settings.md` describes each."""

    version: Annotated[str, Field("")]
    title: Annotated[str | None, Field(None)]
    instructions: Annotated[str | None, Field(None)]
    url: Annotated[StrippedText | None, Field(None)]
    path: Annotated[StrippedText | None, Field(None)]
    allowed_hosts: Annotated[StringList, Field(())]
    allowed_origins: Annotated[StringList, Field(())]
    trusted_proxies: Annotated[StringList, Field(())]
    scopes: Annotated[StringList, Field(())]
    request_scopes: Annotated[StringList, Field(())]
    implied_scopes: Annotated[Mapping[str, StringList], Field({})]
    subscriptions: Annotated[bool | SubscriptionBus, PlainValidator(_parse_subscriptions), Field(False)]
    page_size: Annotated[PositiveCount | None, Field(None)]
    ignore_arguments: Annotated[StringList, Field(())]
    cache_ttl: Annotated[float, Field(0, ge=0, allow_inf_nan=False)]
    secret_key: Annotated[Iterable[str], PlainValidator(lambda value: _parse_string_list(value, ",")), Field(())]
    redis_url: Annotated[StrippedText | None, Field(None)]
    store: Annotated[str | Store | None, PlainValidator(_validate_store), Field(None)]
    data_directory: Annotated[Path | str | None, PlainValidator(_parse_path), Field(None)]
    metrics: Annotated[bool, Field(False)]
    rate_limit: Annotated[StrippedText | None, Field(None)]
    max_body_size: Annotated[PositiveCount, Field(4 * 1024 * 1024)]
    max_token_size: Annotated[PositiveCount, Field(MAX_TOKEN_SIZE)]
    max_in_flight: Annotated[PositiveCount, Field(10_000)]
    max_in_flight_bytes: Annotated[PositiveCount, Field(384 * 1024 * 1024)]
    max_threads: Annotated[PositiveCount, Field(MAX_THREADS)]
    body_timeout: Annotated[Seconds, Field(30)]
    write_timeout: Annotated[Seconds, Field(30)]
    timeout: Annotated[Seconds, Field(300)]
    teardown_timeout: Annotated[Seconds, Field(TEARDOWN_TIMEOUT)]
    drain_timeout: Annotated[Seconds, Field(25)]
    keepalive: Annotated[Seconds, Field(15)]


def load_settings[T](settings_type: type[T], arguments: Mapping[str, Any]) -> T:
    """Return the settings from `arguments`, else from the environment, else their defaults."""
    known_names = settings_type.__annotations__
    reject_unknown_keys(arguments, known_names)
    arguments = {name: value for name, value in arguments.items() if value is not None}
    variables = read_environment(name for name in known_names if name not in arguments)
    try:
        settings: T = _get_adapter(settings_type).validate_python(variables | arguments)
    except ValidationError as error:
        problems = [
            f"{format_variable_name(path) if path in variables else path}: {message}"
            for path, message in get_validation_errors(error)
        ]
        raise ValueError(join_problems(problems)) from None
    _check_overridden_variables(arguments.keys() & _ACCESS_LISTS, settings)
    return settings


def _check_overridden_variables(argument_names: Iterable[str], settings: Any) -> None:
    """An argument wins over its variable, but must not silently admit a request that the variable would reject."""
    for name, text in read_variables(argument_names).items():
        if not _is_at_least_as_strict(name, settings[name], _parse_string_list(text), settings["url"]):
            raise ValueError(
                f"{format_variable_name(name)} would have no effect: the argument {name}= overrides it, "
                "and is less strict. Remove one of them"
            )


def _is_at_least_as_strict(name: str, argument: tuple[str, ...], variable: tuple[str, ...], url: str | None) -> bool:
    match name:
        case "allowed_hosts":
            return Address(url, allowed_hosts=variable).allows_all_hosts(argument)
        case "allowed_origins":
            return contains_origins((*variable, *filter(None, [Address(url).origin])), argument)
        case "trusted_proxies":
            TrustedProxies((*variable, *argument))  # raises for an invalid entry
            return _collapse_networks((*variable, *argument)) == _collapse_networks(variable)
        case _:
            return set(variable) <= set(argument)


def _collapse_networks(entries: Iterable[str]) -> list[object]:
    networks: list[Any] = [ip_network(entry) for entry in entries]
    return [
        collapsed
        for version in (4, 6)
        for collapsed in collapse_addresses(network for network in networks if network.version == version)
    ]


def read_environment(names: Iterable[str]) -> dict[str, Any]:
    """Return the unvalidated settings among `names` that have a variable. `__` separates nested keys."""
    present_names = {
        name.partition("__")[0]
        for name, value in os.environ.items()
        if name.startswith(VARIABLE_PREFIX) and value.strip()
    }
    fields: dict[str, Any] = {
        name.upper(): (dict[str, Any] if name in _TABLE_SETTINGS else str, None)
        for name in names
        if format_variable_name(name) in present_names
    }
    if not fields:
        return {}
    from pydantic_settings import BaseSettings, EnvSettingsSource  # here, so that other servers need not load it

    model = create_model("Variables", __base__=BaseSettings, **fields)
    source = EnvSettingsSource(model, case_sensitive=True, env_prefix=VARIABLE_PREFIX, env_nested_delimiter="__")
    return {name.lower(): value for name, value in source().items()}


def reject_unknown_keys(keys: Iterable[str], known_keys: Collection[str], path_prefix: str = "") -> None:
    """Raise `ValueError` for a key that is not in `known_keys`. `path_prefix` names the table that holds them."""
    for key in keys:
        if key not in known_keys:
            message = f"{path_prefix + key[:100]!r} is not a setting"
            if not path_prefix and key in ARGUMENT_HINTS:
                message += f"; {ARGUMENT_HINTS[key]}"
            elif match := find_close_match(key, known_keys):
                message += f"; did you mean {match!r}?"
            raise ValueError(message)
