"""The public class that declares an upstream."""

from collections.abc import Sequence

from pydantic.dataclasses import dataclass

from gatepost.app.upstreams import GatewayDependencies, UpstreamRunner
from gatepost.gateway.credentials import STRICT_CONFIG
from gatepost.gateway.options import UpstreamOptions


@dataclass(frozen=True, repr=False, config=STRICT_CONFIG)
class Upstream(UpstreamOptions):
    """An MCP server whose tools, resources and prompts a `Server` proxies.

    Pass exactly one of `url` and `command`. Patterns, such as `read_*`, are case-insensitive, and match an item's
    original or listed name, with or without the prefix.

    Args:
        name: Identifies the upstream in errors and logs. It must be unique within a server.
        url: The URL of a Streamable HTTP endpoint.
        headers: Headers to send with each request. Requires `url`.
        credentials: A `ClientCredentials` or `TokenExchange` that obtains the bearer token. Requires `url`.
        forward_headers: The names of the caller's headers to forward, other than `Authorization`,
            `Proxy-Authorization` and `Cookie`. Each distinct value gets its own lists and session. Requires `url`.
        command: The program that runs a stdio server. Each caller gets a process.
        args: The arguments of `command`.
        env: The environment of the process. It inherits only `PATH` from the gateway.
        cwd: The working directory of the process.
        shared: Whether to run one process for all callers. It cannot make input requests, and its log messages reach
            no client.
        revision: The protocol version to use. By default, 2026 is tried first over HTTP, and 2025 first over stdio.
        prefix: Prepended to tool and prompt names, followed by `_`. It defaults to `name`, and may be empty.
        include: Patterns for the tool names, prompt names and resource URIs to serve.
        exclude: Patterns for the items to hide, even if they match `include`.
        scopes: The scopes required for every item of this upstream.
        tool_scopes: Additional scopes for the tools that match each pattern.
        tool_rate_limits: A rate limit, such as `"10/minute"`, for the tools that match each pattern.
        timeout: The timeout for one call, in seconds. It defaults to the server's.
        max_concurrent: The maximum number of concurrent calls, including suspended calls.
        max_sessions: The maximum number of callers' sessions. It defaults to 500 with `url`, and 20 with `command`.
        idle_timeout: The number of seconds after which an unused session or process is closed.
        max_reply_size: The maximum size of one message from the upstream, in bytes.

    Raises:
        ValueError: An option is unknown or invalid, or cannot be combined with another.
    """

    @staticmethod
    def create_manager(upstreams: Sequence[UpstreamOptions], dependencies: GatewayDependencies) -> UpstreamRunner:
        """Internal: `Server` calls this once, with all of its upstreams.

        Args:
            upstreams: The server's upstreams.
            dependencies: The parts of the server that the gateway uses.

        Returns:
            The object that starts and stops `upstreams`.

        Raises:
            ValueError: Two upstreams have the same name.
        """
        from gatepost.gateway.manager import UpstreamManager  # deferred, so that importing this package stays fast

        return UpstreamManager(upstreams, dependencies)
