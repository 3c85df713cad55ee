"""Proxying the tools, resources and prompts of other MCP servers."""

from gatepost.gateway.credentials import ClientCredentials, TokenExchange
from gatepost.gateway.upstream import Upstream

__all__ = ["ClientCredentials", "TokenExchange", "Upstream"]
