"""Reading `GATEPOST_*` variables, and rejecting those that an `auth` argument would leave without effect."""

import os
import re
from collections.abc import Iterable

from gatepost.auth.verifier import NO_AUTH, NoAuth, Verifier, VerifierDeclaration, get_declaration

AUTH_SETTING_NAMES = (
    "auth",
    "issuer",
    "audience",
    "client_ids",
    "jwks_url",
    "clerk_publishable_key",
    "clerk_secret_key",
    "introspection_client_id",
    "introspection_client_secret",
)
VARIABLE_PREFIX = "GATEPOST_"


def format_variable_name(setting: str) -> str:
    return VARIABLE_PREFIX + setting.upper()


def read_variables(settings: Iterable[str]) -> dict[str, str]:
    """The unparsed value of each of `settings` whose variable is set and not blank."""
    values = {setting: os.environ.get(format_variable_name(setting), "").strip() for setting in settings}
    return {setting: value for setting, value in values.items() if value}


def check_auth_variables(auth: list[Verifier] | NoAuth | None) -> None:
    """Raise `ValueError` unless every verifier in `auth` already enforces every authentication variable."""
    variables = read_variables(AUTH_SETTING_NAMES)
    if auth is None or auth is NO_AUTH:
        ignored = [setting for setting, value in variables.items() if (setting, value.lower()) != ("auth", "none")]
        message = f"The GATEPOST_* variables require authentication, but the code passes auth={auth and 'NO_AUTH'}"
    else:
        ignored = [
            setting
            for setting, value in variables.items()
            if not all(_is_enforced(get_declaration(verifier), setting, value) for verifier in auth)
        ]
        message = "The auth argument does not apply the GATEPOST_* authentication variables"
    if ignored:  # the values are not quoted, since some are secrets
        raise ValueError(
            f"{message}, so {' and '.join(map(format_variable_name, ignored))} would have no effect. "
            "Unset these and configure the verifier in code, or let a Server without auth= build it from the variables"
        )


def _is_enforced(declaration: VerifierDeclaration, setting: str, value: str) -> bool:
    if declaration.source_variables.get(setting) == value:
        return True
    if setting == "auth":
        return value.lower() == declaration.kind
    if setting == "issuer":
        return value == declaration.issuer
    configured = {"audience": declaration.audience, "client_ids": declaration.client_ids}.get(setting)
    return configured is not None and set(re.findall(r'[^\s,\[\]"]+', value)) == set(configured)
