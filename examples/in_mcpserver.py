"""Providers and cancellation for a server built on the official SDK. Add `url=` and `auth=` for authentication.

uvicorn in_mcpserver:app
"""

from mcp.server.mcpserver import MCPServer
from starlette.responses import JSONResponse

from gatepost import lifespan
from gatepost.sdk import current_context, protect

ITEMS: list[str] = []
basket = lifespan(lambda: ITEMS, name="basket")
shop = MCPServer("shop")


@shop.tool()
async def add_item(item: str) -> str:
    """Put an item in the basket."""
    (await basket.use(current_context())).append(item)
    return f"Added {item}"


@shop.custom_route("/items", methods=["GET"])
async def items(request):
    return JSONResponse(ITEMS)


app = protect(shop, providers=[basket])
