"""The same server hosted in each framework. The variable FRAMEWORK selects `app`."""

import asyncio
import os

from starlette.middleware.base import BaseHTTPMiddleware

from gatepost import Context, Server, lifespan, provider, tool, use_auth
from tests.support import StubVerifier


@lifespan
def pool():
    yield "pool"


@provider
def transaction():
    try:
        yield
    except Exception:
        print("rolled back", flush=True)
        raise


@tool
async def get_identity(ctx: Context) -> str:
    return f"{use_auth(ctx).subject} {await pool.use(ctx)}"


@tool
async def wait(ctx: Context) -> None:
    await transaction.use(ctx)
    await ctx.progress(1)
    await asyncio.Event().wait()


@tool
async def report_progress(ctx: Context) -> str:
    await ctx.progress(1)
    return "counted"


server = Server(
    "hosted", tools=[get_identity, wait, report_progress], providers=[pool, transaction], auth=StubVerifier()
)


def add_http_middleware(app):
    async def forward_request(request, call_next):
        return await call_next(request)

    for _ in range(2):
        app.add_middleware(BaseHTTPMiddleware, dispatch=forward_request)
    return app


def create_fastapi_app():
    from fastapi import FastAPI, WebSocket

    app = FastAPI()
    app.get("/home")(lambda: "home")

    @app.websocket("/mcp")
    async def echo(socket: WebSocket):
        await socket.accept()
        await socket.send_text(await socket.receive_text())
        await socket.close()

    app.add_middleware(server.wrap)
    return add_http_middleware(app)


def create_starlette_app():
    from starlette.applications import Starlette
    from starlette.responses import JSONResponse
    from starlette.routing import Mount, Route

    return add_http_middleware(
        Starlette(routes=[Route("/home", lambda request: JSONResponse("home")), Mount("/api", server)])
    )


def create_django_app():
    from django.conf import settings
    from django.core.asgi import get_asgi_application
    from django.http import HttpResponse
    from django.urls import path

    settings.configure(ROOT_URLCONF=(path("home", lambda request: HttpResponse("home")),), ALLOWED_HOSTS=["127.0.0.1"])
    return server.wrap(get_asgi_application())


def create_litestar_app():
    from litestar import Litestar, get

    @get("/home")
    async def home() -> str:
        return "home"

    return server.wrap(Litestar([home]))


def create_quart_app():
    from quart import Quart

    app = Quart(__name__)
    app.get("/home")(lambda: "home")
    return server.wrap(app)


app = globals()[f"create_{os.environ['FRAMEWORK']}_app"]()
