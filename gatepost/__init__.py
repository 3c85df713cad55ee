"""MCP tools on the network, safely: verified identity, lazy providers, real cancellation."""

from gatepost.app.server import Server
from gatepost.auth.identity import Identity
from gatepost.handlers.definitions import prompt, resource, tool
from gatepost.providers.context import Context, use_auth
from gatepost.providers.definition import Provider, lifespan, provider
from gatepost.providers.errors import MissingProviderError, ProviderCycleError, RequestCancelled, ToolError
from gatepost.providers.request import RequestInfo
from gatepost.providers.signal import CancelSignal

__all__ = [
    "CancelSignal",
    "Context",
    "Identity",
    "MissingProviderError",
    "Provider",
    "ProviderCycleError",
    "RequestCancelled",
    "RequestInfo",
    "Server",
    "ToolError",
    "lifespan",
    "prompt",
    "provider",
    "resource",
    "tool",
    "use_auth",
]
