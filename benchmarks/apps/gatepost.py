import asyncio

from starlette.applications import Starlette
from starlette.routing import Mount

from benchmarks.apps.common import (
    GRAPH_SIZES,
    PLAIN_TOOLS,
    TOOL_COUNT,
    URL,
    Note,
    about,
    create_filler_tools,
    page,
    summarise,
)
from gatepost import Context, Server, ToolError, prompt, provider, resource, tool, use_auth
from gatepost.auth import JWTVerifier


@provider
async def database(ctx: Context) -> dict:
    await asyncio.sleep(0)
    return {"prefix": "account-"}


@provider
async def account(ctx: Context) -> str:
    return (await database.use(ctx))["prefix"] + use_auth(ctx).subject


@tool
async def add_note(text: str, ctx: Context) -> Note:
    """Save a note for the caller."""
    return Note(owner=await account.use(ctx), text=text, length=len(text))


@tool
async def fail() -> str:
    raise ToolError("No such note")


@tool
async def count(ctx: Context) -> str:
    for done in range(3):
        await ctx.progress(done, 3)
    return "Counted"


def create_graphs():
    """Return the tools and the providers of a chain and a fan."""
    tools, providers = [], []

    def create_increment_provider(dependencies):
        @provider
        async def add(ctx: Context) -> int:
            return 1 + sum([await dependency.use(ctx) for dependency in dependencies])

        providers.append(add)
        return add

    def create_sum_tool(dependencies):
        async def total(ctx: Context) -> str:
            return f"Sum {sum([await dependency.use(ctx) for dependency in dependencies])}"

        return total

    for size in GRAPH_SIZES:
        chain_tail = []
        for _ in range(size):
            chain_tail = [create_increment_provider(chain_tail)]
        tools.append(tool(create_sum_tool(chain_tail), name=f"chain_{size}"))
        tools.append(tool(create_sum_tool([create_increment_provider([]) for _ in range(size)]), name=f"fan_{size}"))
    return tools, providers


def build_server(issuer=None, tools=TOOL_COUNT, templates=0, upstreams=(), **_):
    """With `templates` > 0, the server also has every other kind of handler."""
    auth_options = {"url": URL, "auth": JWTVerifier(issuer), "scopes": "notes"} if issuer else {}
    if upstreams:
        from gatepost.gateway import Upstream

        prefix = "" if len(upstreams) == 1 else None
        return Server(
            "bench",
            upstreams=[Upstream(f"up{index}", url=url, prefix=prefix) for index, url in enumerate(upstreams)],
            **auth_options,
        )
    definitions = {"tools": [add_note, *map(tool, create_filler_tools(tools - 1))], "providers": [database, account]}
    if templates:
        graph_tools, graph_providers = create_graphs()
        definitions["tools"] += [fail, count, *map(tool, PLAIN_TOOLS), *graph_tools]
        definitions["providers"] += graph_providers
        pages = [resource(f"bench://pages{index}/{{name}}")(page) for index in range(templates)]
        definitions |= {"resources": [resource("bench://about")(about), *pages], "prompts": [prompt(summarise)]}
    return Server("bench", **definitions, **auth_options)


def create_app(mounted=False, **options):
    return Starlette(routes=[Mount("/api", build_server(**options))]) if mounted else build_server(**options)


def serve_stdio(server):
    from gatepost.cli.run import run_stdio

    run_stdio(server)
