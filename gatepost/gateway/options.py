"""The validated options of an upstream."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY
from fnmatch import fnmatchcase
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any

import httpx2
from mcp_types.version import KNOWN_PROTOCOL_VERSIONS
from pydantic import Field, InstanceOf, PlainValidator
from pydantic.dataclasses import dataclass

from gatepost.app.settings import PositiveCount, Seconds, StringList, StrippedText
from gatepost.auth.identity import parse_scopes
from gatepost.gateway.credentials import STRICT_CONFIG, Credentials
from gatepost.gateway.uri_filter import UriFilter
from gatepost.gateway.uri_forms import AmbiguousUriError, normalize_uri
from gatepost.storage.rate_counter import parse_rates

MAX_NAME_LENGTH = 64
_RESERVED_HEADERS = re.compile(r"host|accept(-encoding)?|connection|content-.*|transfer-encoding|mcp-.*")
_CREDENTIAL_HEADERS = ("authorization", "proxy-authorization", "cookie")


def _convert_to_text(value: Any) -> str:
    """Accept the unquoted numbers and booleans of a configuration file where only a string can be sent."""
    if not isinstance(value, (str, int, float, Path)):
        raise ValueError(f"must be a string, got {type(value).__name__}")
    return str(value).lower() if isinstance(value, bool) else str(value)


ScalarText = Annotated[str, PlainValidator(_convert_to_text)]


@dataclass(frozen=True, repr=False, config=STRICT_CONFIG)
class UpstreamOptions:
    """The fields of `Upstream`, which documents them. The other gateway modules depend only on this class."""

    name: StrippedText
    _: KW_ONLY
    url: StrippedText | None = None
    headers: Mapping[StrippedText, ScalarText] = Field(default_factory=dict)
    credentials: InstanceOf[Credentials] | None = None
    forward_headers: StringList = ()
    command: ScalarText | None = None
    args: Sequence[ScalarText] = ()
    env: Mapping[StrippedText, ScalarText] = Field(default_factory=dict)
    cwd: Path | str | None = None
    shared: bool = False
    revision: StrippedText | None = None
    prefix: StrippedText | None = None
    include: StringList = ("*",)
    exclude: StringList = ()
    scopes: StringList = ()
    tool_scopes: Mapping[StrippedText, StringList] = Field(default_factory=dict)
    tool_rate_limits: Mapping[StrippedText, StrippedText] = Field(default_factory=dict)
    timeout: Seconds | None = None
    max_concurrent: PositiveCount = 200
    max_sessions: PositiveCount | None = None
    idle_timeout: Seconds = 600
    max_reply_size: PositiveCount = 16 * 1024 * 1024

    def __post_init__(self) -> None:
        if not self.name:
            raise ValueError("name must not be empty")
        if bool(self.url) == bool(self.command):
            raise ValueError("Exactly one of url and command is required")
        inapplicable_options = (
            ("args", "env", "cwd", "shared") if self.url else ("headers", "credentials", "forward_headers")
        )
        if conflicts := [name for name in inapplicable_options if getattr(self, name)]:
            raise ValueError(f"{conflicts[0]} cannot be combined with {'url' if self.url else 'command'}")
        if self.url and not _is_http_url(self.url):
            raise ValueError("url must be an absolute http:// or https:// URL")  # the value may contain a secret
        if self.revision not in (None, *KNOWN_PROTOCOL_VERSIONS):
            raise ValueError(f"revision must be one of {', '.join(KNOWN_PROTOCOL_VERSIONS)}, got {self.revision!r}")
        if self.prefix and not re.fullmatch(r"[\w-]{1,48}", self.prefix, re.ASCII):
            raise ValueError(f"prefix must be at most 48 letters, digits, '_' and '-', got {self.prefix!r}")
        self._check_headers()
        parse_scopes(self.all_scopes)
        for rate in self.tool_rate_limits.values():
            parse_rates(rate)
        for pattern in (*self.include, *self.exclude):
            try:
                normalize_uri(pattern)
            except AmbiguousUriError as error:
                raise ValueError(f"The include or exclude pattern {pattern[:200]!r} is invalid: {error}") from None

    def _check_headers(self) -> None:
        static_names = [name.lower() for name in self.headers]
        for name in (*static_names, *(name.lower() for name in self.forward_headers)):
            if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) or _RESERVED_HEADERS.fullmatch(name):
                raise ValueError(f"The header {name!r} cannot be set in headers or forward_headers")
        if forbidden_names := [
            name for name in self.forward_headers if name.lower() in (*_CREDENTIAL_HEADERS, *static_names)
        ]:
            raise ValueError(f"forward_headers contains {forbidden_names[0]!r}, which cannot be forwarded")
        if invalid_names := [
            name for name, value in self.headers.items() if not re.fullmatch(r"[ -~]*", value.strip())
        ]:
            raise ValueError(f"headers[{invalid_names[0]!r}] must be one line of printable ASCII")
        if self.credentials and "authorization" in static_names:
            raise ValueError("credentials cannot be combined with an Authorization entry in headers")

    @cached_property
    def uri_filter(self) -> UriFilter:
        """Internal: `include` and `exclude`, compiled for resource URIs."""
        return UriFilter(tuple(self.include), tuple(self.exclude))

    @property
    def all_scopes(self) -> Iterable[str]:
        """Internal: the scopes in `scopes` and `tool_scopes`."""
        return [*self.scopes, *(scope for scopes in self.tool_scopes.values() for scope in scopes)]

    @property
    def needs_token(self) -> bool:
        """Internal: whether `credentials` requires the caller's token."""
        return self.credentials is not None and self.credentials._needs_caller_token

    @property
    def has_per_user_credentials(self) -> bool:
        """Internal: whether the upstream receives per-caller credentials, so that its lists may differ by caller."""
        return self.needs_token or bool(self.forward_headers)

    @property
    def full_prefix(self) -> str:
        """Internal: the prefix of listed names, including its separator."""
        prefix = _sanitize_name(self.name)[:48] if self.prefix is None else self.prefix
        return prefix if not prefix or prefix.endswith(("_", "-")) else prefix + "_"

    def get_listed_name(self, name: str) -> str:
        """Internal: compute the name under which the gateway lists a tool or prompt.

        Args:
            name: The item's name at the upstream.

        Returns:
            A name that depends only on `name` and the prefix, and so is equal in every process.
        """
        listed_name = self.full_prefix + _sanitize_name(name)
        if len(listed_name) > MAX_NAME_LENGTH:
            return f"{listed_name[: MAX_NAME_LENGTH - 9]}_{sha256(name.encode()).hexdigest()[:8]}"
        return listed_name

    def get_name_variants(self, name: str) -> set[str]:
        """Internal: compute the names against which patterns are matched.

        Args:
            name: The item's name at the upstream.

        Returns:
            The original, sanitized and listed name, each with and without the prefix.
        """
        prefix = self.full_prefix
        unprefixed_names = {name, _sanitize_name(name), self.get_listed_name(name).removeprefix(prefix)}
        return unprefixed_names | {prefix + unprefixed for unprefixed in unprefixed_names}

    def __repr__(self) -> str:
        return f"<Upstream {self.name}>"


def matches_any_pattern(patterns: Iterable[str], *names: str) -> bool:
    return any(fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns for name in names)


def _sanitize_name(name: str) -> str:
    return re.sub(r"[^\w-]", "_", name, flags=re.ASCII)


def _is_http_url(url: str) -> bool:
    try:
        parsed = httpx2.URL(url)
    except httpx2.InvalidURL:
        return False
    return parsed.scheme in ("http", "https") and bool(parsed.host) and (parsed.port or 0) < 65536
