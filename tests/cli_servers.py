"""Servers that the CLI tests load."""

import asyncio

from gatepost import Context, Server, lifespan, provider, tool
from gatepost.auth import JWTVerifier, clerk

print("printed on import")


def print_flushed(text):
    print(text, flush=True)


@lifespan
def pool():
    yield
    print_flushed("pool closed")


@provider
def transaction(ctx):
    print_flushed("begin")
    try:
        yield
    except Exception as error:
        print_flushed(f"rollback: {error}")
        raise


@tool
async def wait(ctx: Context) -> None:
    await transaction.use(ctx)
    await asyncio.Event().wait()


@tool
def client(ctx: Context) -> str:
    print("printed by a tool")
    return f"{ctx.request.client.info['name']} {ctx.request.protocol_version} {ctx.identity}"


server = Server("served", tools=[wait, client], providers=[pool, transaction])
protected = Server("protected", auth=JWTVerifier("https://login.example.com"))
failing_lifespan_server = Server("broken", providers=[lifespan(lambda: 1 / 0)])


@tool(scopes=["profile"])
def clerk_user(ctx: Context) -> str:
    return clerk.use_auth(ctx).user_id


with_clerk = Server(
    "with_clerk",
    tools=[clerk_user],
    url="https://notes.example.com/api/mcp",
    auth=clerk.Clerk("pk_test_Y2xlcmsuZXhhbXBsZS5jb20k"),
)
