"""`gatepost demo`."""

import json
from pathlib import Path

import typer

from gatepost.auth.variables import AUTH_SETTING_NAMES, format_variable_name, read_variables
from gatepost.auth.verifiers.jwt import JWTVerifier
from gatepost.cli.dev_auth import enable_dev_auth
from gatepost.cli.errors import exit_with_error
from gatepost.cli.logs import install_log_handler
from gatepost.cli.run import bind_listener, run_http
from gatepost.demo.notes import create_server

_EXAMPLE_CALL = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "tools/call",
    "params": {"name": "add_note", "arguments": {"text": "Hello from curl"}},
}


def run_demo(port: int, database_path: Path) -> None:
    if variables := " and ".join(map(format_variable_name, read_variables(AUTH_SETTING_NAMES))):
        exit_with_error(f"The demo authenticates users with its embedded issuer; unset {variables}")
    listener, origin = bind_listener("127.0.0.1", port)
    # This issuer is never contacted, because `enable_dev_auth` replaces the verifier.
    server = create_server(database_path, JWTVerifier("https://login.example.com"))
    with install_log_handler("text", "info"), enable_dev_auth(server, origin) as endpoint:
        headers = f"-H 'Authorization: Bearer {endpoint.token}' -H 'Content-Type: application/json'"
        banner = (
            f"{endpoint.format_banner()}\n\n"
            f"Save a note:\ncurl -sS {endpoint.url} {headers} -d '{json.dumps(_EXAMPLE_CALL)}'\n\n"
            f"Notes are stored in {database_path}. Stop with Ctrl-C."
        )
        run_http(server, listener, lambda: typer.echo(banner))
