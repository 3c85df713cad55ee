"""MCP on the wire: messages, results, errors, and every difference between protocol versions."""
