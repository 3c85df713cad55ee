"""A FastAPI app's own route, with and without a server wrapped around it."""

from fastapi import FastAPI

from benchmarks.apps.gatepost import build_server


def create_app(wrapped, **options):
    app, server = FastAPI(), build_server(**options)

    @app.post("/items")
    async def items():
        return {"result": []}

    return server.wrap(app) if wrapped else app
