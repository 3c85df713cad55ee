"""Every difference between protocol versions. Other modules test a feature here, never a version's name."""

from dataclasses import dataclass, replace

from mcp_types import INVALID_PARAMS
from mcp_types.methods import SERVER_REQUESTS
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION, MODERN_PROTOCOL_VERSIONS

RESERVED_META_PREFIX = "io.modelcontextprotocol/"
RESOURCE_NOT_FOUND = -32002
BATCH_VERSION_NAME = "2025-03-26"


@dataclass(frozen=True, eq=False, slots=True)
class ProtocolVersion:
    name: str
    has_sessions: bool
    """Whether `initialize` starts a session. Otherwise each request describes its client and log level in `_meta`."""
    has_input_required: bool
    """Whether the server requests input with an `input_required` result, not with a request of its own."""
    has_result_metadata: bool
    """Whether each result has `resultType`, and `serverInfo` in its `_meta`."""
    has_cache_hints: bool
    """Whether lists and reads have `ttlMs` and `cacheScope`."""
    has_mirrored_headers: bool
    """Whether `Mcp-Method`, `Mcp-Name` and `Mcp-Param-*` headers repeat parts of the body."""
    has_error_statuses: bool
    """Whether a JSON-RPC error may have an HTTP error status. Otherwise a client takes one for a broken transport."""
    has_non_object_output: bool
    """Whether `structuredContent` and `outputSchema` may be other than an object."""
    resource_not_found_code: int
    has_batches: bool = False

    def supports_client_request(self, method: str) -> bool:
        """Whether a server can send `method`, such as `elicitation/create`, to a client of this version."""
        return self.has_input_required or (method, self.name) in SERVER_REQUESTS


_SESSION_VERSION = ProtocolVersion(
    LATEST_HANDSHAKE_VERSION,
    has_sessions=True,
    has_input_required=False,
    has_result_metadata=False,
    has_cache_hints=False,
    has_mirrored_headers=False,
    has_error_statuses=False,
    has_non_object_output=False,
    resource_not_found_code=RESOURCE_NOT_FOUND,
)
_STATELESS_VERSION = ProtocolVersion(
    MODERN_PROTOCOL_VERSIONS[-1],
    has_sessions=False,
    has_input_required=True,
    has_result_metadata=True,
    has_cache_hints=True,
    has_mirrored_headers=True,
    has_error_statuses=True,
    has_non_object_output=True,
    resource_not_found_code=INVALID_PARAMS,
)

SESSION_VERSIONS = {
    name: replace(_SESSION_VERSION, name=name, has_batches=name == BATCH_VERSION_NAME)
    for name in HANDSHAKE_PROTOCOL_VERSIONS
}
STATELESS_VERSIONS = {name: replace(_STATELESS_VERSION, name=name) for name in MODERN_PROTOCOL_VERSIONS}
PROTOCOL_VERSIONS = SESSION_VERSIONS | STATELESS_VERSIONS
LATEST_SESSION_VERSION = SESSION_VERSIONS[_SESSION_VERSION.name]
LATEST_STATELESS_VERSION = STATELESS_VERSIONS[_STATELESS_VERSION.name]


def negotiate_session_version(requested_name: str) -> ProtocolVersion:
    """Return the version to respond with if `initialize` requests `requested_name`."""
    return SESSION_VERSIONS.get(requested_name, LATEST_SESSION_VERSION)
