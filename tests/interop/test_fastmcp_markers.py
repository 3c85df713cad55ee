"""FastMCP's injection markers fail at construction."""

from typing import Annotated, Any

import pytest

from gatepost import Context, Server, tool


def test_fastmcp_markers_are_rejected():
    import fastmcp
    from fastmcp import dependencies
    from fastmcp.server.auth import AccessToken

    no_default = None
    cases = [
        (fastmcp.Context, no_default, "gatepost.Context"),
        (fastmcp.Context | None, no_default, "gatepost.Context"),
        (Any, dependencies.CurrentContext(), "gatepost.Context"),
        (Context, dependencies.CurrentContext(), "gatepost.Context"),
        (str, dependencies.Depends(str), "@provider"),
        (Annotated[str, dependencies.Depends(str)], no_default, "@provider"),
        (str, dependencies.Shared(str), "@provider"),
        (Any, dependencies.CurrentFastMCP(), "@provider"),
        (str, dependencies.TokenClaim("sub"), "use_auth"),
        (Any, dependencies.CurrentAccessToken(), "use_auth"),
        (AccessToken, no_default, "use_auth"),
        (dict[str, str], dependencies.CurrentHeaders(), "ctx.request"),
        (Any, dependencies.CurrentRequest(), "ctx.request"),
        (Any, dependencies.Progress(), "ctx.progress"),
    ]
    for annotation, default, replacement in cases:

        def handler(value=default): ...

        handler.__annotations__["value"] = annotation
        with pytest.raises(TypeError, match=f"parameter 'value' uses .*{replacement}"):
            Server("s", tools=[tool(handler)])
