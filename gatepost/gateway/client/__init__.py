"""An MCP client for one upstream, over HTTP or stdio. It does not depend on the catalog."""
