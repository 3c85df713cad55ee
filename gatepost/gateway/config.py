"""Loading a gateway's configuration from a TOML or JSON file, and from `GATEPOST_*` variables, which override it."""

import json
import os
import re
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any
from urllib.parse import quote

from pydantic import ValidationError

from gatepost.app.auth_settings import AuthSettings, create_verifier
from gatepost.app.server import Server
from gatepost.app.settings import Settings, read_environment, reject_unknown_keys
from gatepost.auth.verifier import NoAuth, Verifier
from gatepost.gateway.credentials import ClientCredentials, Credentials, TokenExchange
from gatepost.gateway.upstream import Upstream
from gatepost.storage.sqlite_store import parse_sqlite_url
from gatepost.utils.spelling import find_close_match
from gatepost.utils.validation_errors import get_validation_errors, join_problems

Table = dict[str, Any]
Expand = Callable[[Any, str], Any]
"""Replaces the variable references in a value, given its key path."""

CONFIG_KEYS = ("name", "upstreams", *Settings.__annotations__, *AuthSettings.__annotations__)
_CREDENTIAL_TYPES = {"client_credentials": ClientCredentials, "token_exchange": TokenExchange}
_UPSTREAM_KEYS = {option.name for option in fields(Upstream)} - {"name", "credentials"}
_UPSTREAM_KEYS |= {"type", "disabled", *_CREDENTIAL_TYPES}
_VARIABLES_SOURCE = "The GATEPOST_* variables"
# The keys of desktop clients' configuration files.
_KEY_ALIASES = {
    "mcpservers": "upstreams",
    "servers": "upstreams",
    "serverurl": "url",
    "httpurl": "url",
    "transport": "type",
}
_IGNORED_CLIENT_KEYS = (
    "$schema",
    "globalshortcut",
    "preferences",
    "inputs",
    "autoapprove",
    "alwaysallow",
    "description",
)
_VARIABLE_REFERENCE = re.compile(r"\$(\$?)\{(?:env:)?\s*([^{}:\s]*)\s*(:-[^{}]*|:[^{}]*)?\}")


class ConfigError(ValueError):
    """An invalid configuration. The message starts with the file and the key."""


@dataclass(frozen=True)
class GatewayConfig:
    name: str
    upstreams: tuple[Upstream, ...]
    auth: Verifier | NoAuth | None
    settings: Mapping[str, Any] = field(repr=False)
    """The file's keyword arguments for `Server`, which validates them. They may contain secrets."""
    referenced_variables: frozenset[str]
    """The names in `${NAME}` references."""
    path: Path | None


def load_gateway_config(path: Path | None) -> GatewayConfig:
    """Read the file at `path`, if any, and the `GATEPOST_*` variables. Raises `ConfigError`."""
    referenced_variables: set[str] = set()
    expand = partial(_expand_references, referenced_variables)
    with _wrap_config_errors(path or _VARIABLES_SOURCE):
        settings = _normalize_keys(_read_file(path), CONFIG_KEYS) if path else {}
        variables = read_environment(CONFIG_KEYS)
        tables, upstreams_path = settings.pop("upstreams", {}), path
        # `Server` reads the overriding variables itself, so that its errors name the variable.
        settings = expand({key: value for key, value in settings.items() if key not in variables}, "")
        if path:
            directory = path.absolute().parent
            settings |= _resolve_storage_paths(settings, directory)
            if isinstance(tables, str):
                upstreams_path = directory / expand(tables, "upstreams").strip()
                with _wrap_config_errors(upstreams_path):
                    tables = _normalize_keys(_read_file(upstreams_path), ["upstreams"]).get("upstreams", {})
        with _wrap_config_errors(upstreams_path or "GATEPOST_UPSTREAMS"):
            upstreams = tuple(
                _create_upstream(name, table, upstreams_path, expand)
                for name, table in _merge_upstream_tables(tables, variables.get("upstreams", {})).items()
                if not _pop_disabled(name, table, expand)
            )
            if not upstreams:
                raise ValueError("upstreams must have at least one enabled entry")
        auth = create_verifier({key: settings.pop(key) for key in AuthSettings.__annotations__ if key in settings})
        name = str(variables.get("name") or settings.pop("name", "gateway"))
        return GatewayConfig(name, upstreams, auth, MappingProxyType(settings), frozenset(referenced_variables), path)


def create_gateway_server(config: GatewayConfig) -> Server:
    """Raises `ConfigError` for an invalid setting."""
    with _wrap_config_errors(config.path or _VARIABLES_SOURCE):
        return Server(config.name, upstreams=config.upstreams, auth=config.auth, **config.settings)


def _resolve_storage_paths(settings: Table, directory: Path) -> Table:
    """Return the storage settings that contain a path, with that path resolved against `directory`."""
    resolved: Table = {}
    if isinstance(data_directory := settings.get("data_directory"), str):
        resolved["data_directory"] = directory / os.path.expanduser(data_directory.strip())
    if isinstance(store := settings.get("store"), str) and store.strip().lower().startswith("sqlite:"):
        resolved["store"] = f"sqlite:{quote((directory / parse_sqlite_url(store.strip())).as_posix())}"
    return resolved


def _merge_upstream_tables(file_tables: Any, variables: Table) -> dict[str, Table]:
    tables = {
        name: _normalize_keys(table, _UPSTREAM_KEYS, f"upstreams.{name}.")
        for name, table in _require_table(file_tables, "upstreams").items()
    }
    with _wrap_config_errors("GATEPOST_UPSTREAMS"):
        for name, table in variables.get("mcpServers", variables).items():
            name = next((key for key in tables if key.upper() == name), name.lower() if name.isupper() else name)
            tables[name] = _merge_tables(tables.get(name, {}), _normalize_keys(table, _UPSTREAM_KEYS, f"{name}."))
    return tables


def _pop_disabled(name: str, table: Table, expand: Expand) -> bool:
    key_path = f"upstreams.{name}.disabled"
    disabled = str(expand(table.pop("disabled", False), key_path)).strip().lower()
    if disabled not in ("true", "false"):
        raise ValueError(f"{key_path} must be true or false, got {disabled[:100]!r}")
    return disabled == "true"


def _create_upstream(name: str, table: Table, path: Path | None, expand: Expand) -> Upstream:
    key_path = f"upstreams.{name}"
    table = expand(table, key_path)
    transport = str(table.pop("type", "http"))
    if re.sub(r"\W|_", "", transport.lower()) not in ("stdio", "http", "streamablehttp"):
        raise ValueError(
            f"{key_path}.type must be stdio or http, got {transport[:100]!r}; the HTTP+SSE transport is not supported"
        )
    for key in _CREDENTIAL_TYPES.keys() & table.keys():
        if "credentials" in table:
            raise ValueError(f"{key_path} has both {' and '.join(_CREDENTIAL_TYPES)}")
        options = _normalize_keys(table.pop(key), [option.name for option in fields(Credentials)], f"{key_path}.{key}.")
        table["credentials"] = _create_instance(_CREDENTIAL_TYPES[key], f"{key_path}.{key}", options)
    if table.get("command") and path:
        table["cwd"] = path.absolute().parent / os.path.expanduser(str(table.get("cwd") or ""))
    return _create_instance(Upstream, key_path, {"name": name, **table})


def _expand_references(referenced_variables: set[str], value: Any, key_path: str) -> Any:
    """Replace `${NAME}` and `${NAME:-default}`. This runs after parsing, so that a value can never become syntax."""
    if isinstance(value, dict):
        return {
            key: _expand_references(referenced_variables, item, f"{key_path}.{key}".lstrip("."))
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_expand_references(referenced_variables, item, key_path) for item in value]

    def resolve_reference(reference: re.Match[str]) -> str:
        is_escaped, name, suffix = reference.groups()
        if is_escaped:
            return reference[0][1:]
        referenced_variables.add(name)
        if not os.environ.get(name) and not (suffix or "").startswith(":-"):
            match = find_close_match(name, os.environ.keys() - {name})
            suggestion = f"; did you mean {match}?" if match else ""
            raise ValueError(f"{key_path} needs the variable {name}, which is not set{suggestion}")
        return os.environ.get(name) or suffix[2:]

    return _VARIABLE_REFERENCE.sub(resolve_reference, value) if isinstance(value, str) else value


def _read_file(path: Path) -> Any:
    if path.suffix.lower() == ".json":
        return json.loads(path.read_bytes(), object_pairs_hook=_build_table)
    return tomllib.loads(path.read_text("utf-8-sig"))


def _build_table(pairs: list[tuple[str, Any]]) -> Table:
    table: Table = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"{key!r} appears twice")
        table[key] = value
    return table


def _require_table(value: Any, key_path: str) -> Table:
    if not isinstance(value, dict):
        raise ValueError(f"{key_path or 'The file'} must be a table of keys and values")
    return value


def _normalize_keys(table: Any, keys: Collection[str], key_path: str = "") -> Table:
    """Return `table` with the canonical spelling of each key, ignoring case and separators. Rejects unknown keys."""
    spellings = _KEY_ALIASES | {key.replace("_", ""): key for key in keys}
    entries = [
        (key, re.sub(r"[\s_-]", "", key).lower(), value) for key, value in _require_table(table, key_path[:-1]).items()
    ]
    pairs = [
        (spellings.get(normalized, key), value)
        for key, normalized, value in entries
        if normalized not in _IGNORED_CLIENT_KEYS
    ]
    reject_unknown_keys([key for key, _ in pairs], keys, key_path)
    return _build_table(pairs)


def _merge_tables(table: Table, overrides: Table) -> Table:
    merged = dict(table)
    for key, value in overrides.items():
        key = next((candidate for candidate in table if candidate.lower() == key.lower()), key)
        merged[key] = (
            _merge_tables(table[key], value) if isinstance(table.get(key), dict) and isinstance(value, dict) else value
        )
    return merged


def _create_instance[T](constructor: Callable[..., T], key_path: str, options: Table) -> T:
    try:
        return constructor(**options)
    except ValidationError as error:
        problems = [
            f"{key_path}.{option}: {message}" if option else f"{key_path}: {message.removeprefix('Value error, ')}"
            for option, message in get_validation_errors(error)
        ]
        raise ValueError(join_problems(problems)) from None


@contextmanager
def _wrap_config_errors(source: object) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except UnicodeError:
        raise ConfigError(f"{source}: The file is not encoded as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ConfigError(f"{source}: {error}. The file must be JSON without comments or trailing commas") from None
    except RecursionError:
        raise ConfigError(f"{source}: The configuration is nested too deeply") from None
    except (ValueError, OSError) as error:
        raise ConfigError(f"{source}: {error.strerror if isinstance(error, OSError) else error}") from None
