"""Lazy dependencies that live for one request or one server run. Independent of HTTP and of MCP transports."""
