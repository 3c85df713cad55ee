"""Mechanisms that several packages share. Knows nothing of MCP or of the other packages."""
