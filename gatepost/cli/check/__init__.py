"""`gatepost check`: diagnosing discovery and authentication against any MCP server."""
