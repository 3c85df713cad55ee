"""Loading the server that the command line names, and validating the `GATEPOST_*` variables."""

import importlib
import os
import re
import sys
from collections.abc import Container, Iterable
from contextlib import redirect_stdout
from pathlib import Path

from gatepost.app.server import Server
from gatepost.app.settings import Settings, reject_unknown_keys
from gatepost.auth.variables import AUTH_SETTING_NAMES, VARIABLE_PREFIX, format_variable_name
from gatepost.cli.errors import exit_with_error
from gatepost.utils.spelling import find_close_match

DEFAULT_CONFIG_FILE = "gateway.toml"
_COMMAND_OPTIONS = ("serve", "host", "port", "workers", "metrics_port", "log_format", "log_level", "token")
# Kubernetes sets these for a Service whose name begins with "gatepost".
_SERVICE_LINK = re.compile(r"_(SERVICE_(HOST|PORT.*)|PORT_\d+_(TCP|UDP).*)$")


def remove_service_link_variables() -> None:
    for name, value in list(os.environ.items()):
        if name.startswith(VARIABLE_PREFIX) and (
            _SERVICE_LINK.search(name) or (name.endswith("_PORT") and "://" in value)
        ):
            del os.environ[name]


def load_server(target: str | None) -> Server:
    target = target or (DEFAULT_CONFIG_FILE if Path(DEFAULT_CONFIG_FILE).exists() else None)
    if target and not target.strip().lower().endswith((".toml", ".json")):
        server = _import_server(target)
        _reject_misspelled_variables()
        return server
    from gatepost.gateway.config import CONFIG_KEYS, ConfigError, create_gateway_server, load_gateway_config

    try:
        config = load_gateway_config(Path(target.strip()) if target else None)
        server = create_gateway_server(config)
    except ConfigError as error:
        hint = "" if target else ". To serve your own code or a file, name it: gatepost serve --help"
        exit_with_error(f"{error}{hint}")
    _check_variables(CONFIG_KEYS, config.referenced_variables)
    return server


def _check_variables(keys: Iterable[str], referenced_variables: Container[str] = ()) -> None:
    """Reject unknown variables, because a misspelled one would silently leave a limit or a check disabled."""
    names = [
        name for name in os.environ if name.upper().startswith(VARIABLE_PREFIX) and name not in referenced_variables
    ]
    try:
        known_names = [format_variable_name(key) for key in (*keys, *_COMMAND_OPTIONS)]
        reject_unknown_keys([name.partition("__")[0] for name in names], known_names)
    except ValueError as error:
        exit_with_error(f"The variable {error}")


def _reject_misspelled_variables() -> None:
    """Reject only a spelling variant of a setting, because application code may have its own `GATEPOST_*` variables."""
    setting_names = [format_variable_name(key) for key in (*Settings.__annotations__, *AUTH_SETTING_NAMES)]
    known_names = {*setting_names, *map(format_variable_name, _COMMAND_OPTIONS)}
    for variable, value in os.environ.items():
        name = variable.partition("__")[0]
        if name.upper().startswith(VARIABLE_PREFIX) and name not in known_names and value.strip():
            variants = _get_spelling_variants(name)
            similar_names = [setting for setting in setting_names if variants & _get_spelling_variants(setting)]
            if match := find_close_match(name, similar_names):
                exit_with_error(f"The variable {variable!r} resembles the setting {match!r}; correct or rename it")


def _get_spelling_variants(variable: str) -> set[str]:
    """Two names share a variant if they differ only in case, separators, a plural, or one edited or moved letter."""
    name = re.sub(r"[_-]", "", variable.upper().removeprefix(VARIABLE_PREFIX))
    return {name, re.sub(r"IES$", "Y", name), *(name[:index] + name[index + 1 :] for index in range(len(name)))}


def _import_server(target: str) -> Server:
    """`target` is `MODULE:NAME`. `MODULE` may be a file path, and `NAME` defaults to `server`."""
    module_name, colon, name = target.strip().rpartition(":")
    if not colon or not name.isidentifier():
        module_name, name = target.strip(), "server"
    directory = Path.cwd()
    if module_name.endswith(".py"):
        directory, module_name = directory / Path(module_name).parent, Path(module_name).stem
    if not module_name or module_name.startswith("."):
        exit_with_error(f"{target!r} names no module; expected MODULE:NAME, such as notes:server")
    sys.path.insert(0, str(directory))
    try:
        with redirect_stdout(sys.stderr):  # with --stdio, standard output is reserved for the protocol
            module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # an import inside the module failed, and the traceback shows which
        exit_with_error(f"There is no module {module_name!r} in {directory} or among the installed packages")
    server = getattr(module, name, None)
    if not isinstance(server, Server):
        candidates = [f"{module_name}:{key}" for key, value in vars(module).items() if isinstance(value, Server)]
        hint = f"; try {' or '.join(candidates)}" if candidates else ""
        if server is None:
            exit_with_error(f"{module_name}:{name} is not a gatepost Server: the module has no such name{hint}")
        hint = hint or "; to serve an MCPServer, pass the app from gatepost.sdk.protect() to an ASGI server"
        exit_with_error(f"{module_name}:{name} is not a gatepost Server, but of type {type(server).__name__}{hint}")
    return server
