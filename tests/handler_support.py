"""Building, listing and calling single tools in process."""

from gatepost import Server, tool
from tests.support import build_call_message, build_message


def create_echo_tool(annotation, name="work"):
    """A tool that returns the `repr` of its validated argument."""

    async def echo(value) -> str:
        return repr(value)

    echo.__annotations__["value"] = annotation
    return tool(echo, name=name)


def create_constant_tool(annotation, value, name="work"):
    async def get_value():
        return value

    get_value.__annotations__["return"] = annotation
    return tool(get_value, name=name)


async def list_tool(definition, **settings):
    reply = await Server("s", tools=[definition], **settings).handle(build_message("tools/list"))
    [tool_entry] = reply["result"]["tools"]
    return tool_entry


async def call_tool(server, name="work", /, **arguments):
    return (await server.handle(build_call_message(name, arguments)))["result"]


async def call_definition(definition, /, **arguments):
    return await call_tool(Server("s", tools=[definition]), definition.name, **arguments)
