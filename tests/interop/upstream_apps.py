"""The same tools, resources and prompt, served by the official SDK and by FastMCP."""

from typing import Annotated

from pydantic import BaseModel


class Sum(BaseModel):
    total: int


class Name(BaseModel):
    name: str


def register_handlers(server):
    @server.tool()
    def add(a: int, b: int) -> Sum:
        """Add two numbers."""
        return Sum(total=a + b)

    @server.tool()
    def fail() -> str:
        raise ValueError("no")

    @server.resource("upstream://about")
    def read_about() -> str:
        return "about"

    @server.resource("upstream://pages/{number}")
    def read_page(number: int) -> str:
        return f"page {number}"

    @server.prompt()
    def build_prompt(topic: str) -> str:
        return f"About {topic}?"

    return server


def create_sdk_app():
    from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve

    server = register_handlers(MCPServer("sdk", log_level="CRITICAL"))

    def elicit_name() -> Elicit[Name]:
        return Elicit("Who?", Name)

    @server.tool()
    async def greet(user: Annotated[Name, Resolve(elicit_name)], ctx: Context) -> str:
        await ctx.report_progress(1, 2)
        return f"Hello, {user.name}"

    return server.streamable_http_app()


def create_fastmcp_app():
    from fastmcp import FastMCP

    return register_handlers(FastMCP("fastmcp")).http_app()


def __getattr__(name):
    return {"sdk_app": create_sdk_app, "fastmcp_app": create_fastmcp_app}[name]()
