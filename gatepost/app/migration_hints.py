"""Gatepost's equivalents of the arguments and methods of the SDK's and FastMCP's servers."""

_STATELESS = "omit it: the server is always stateless, and streams a response only when there is something to send"
_VERIFIER = "pass url= and a verifier, such as auth=JWTVerifier(issuer)"

ARGUMENT_HINTS = {
    "lifespan": "decorate a generator with @lifespan in place of @asynccontextmanager, and list it in providers=",
    "middleware": "a Server is an ASGI app, so wrap it in ASGI middleware; for work around each call, use a @provider",
    "dependencies": "declare each with @provider, and list them in providers=[...]",
    "host": "use `gatepost serve --host`, or GATEPOST_HOST",
    "port": "use `gatepost serve --port`, or GATEPOST_PORT",
    "workers": "use `gatepost serve --workers`, or GATEPOST_WORKERS",
    "description": "use instructions=",
    "cors_origins": "use allowed_origins=",
    "issuer": _VERIFIER,
    "debug": "use `gatepost serve --log-level debug`",
    "log_level": "use `gatepost serve --log-level`, or GATEPOST_LOG_LEVEL",
    "stateless_http": _STATELESS,
    "json_response": _STATELESS,
    "streamable_http_path": "use path=",
    "max_request_body_size": "use max_body_size=",
    "list_page_size": "use page_size=",
    "transport_security": "use allowed_hosts= and allowed_origins=",
    "token_verifier": _VERIFIER,
    "auth_server_provider": _VERIFIER,
    "mask_error_details": "omit it: exceptions other than ToolError are always masked, and passed to on_error=",
}

_WRAP = "a Server is itself an ASGI app; to add it to another, use server.wrap(app)"

METHOD_HINTS = {
    **{
        name: f"decorate the function with gatepost.{kind}, and pass it in {kind}s=[...] or to `await server.add(...)`"
        for kind in ("tool", "resource", "prompt")
        for name in (kind, f"add_{kind}")
    },
    "run": "run `gatepost serve MODULE:NAME`, or pass the Server to an ASGI server",
    "middleware": ARGUMENT_HINTS["middleware"],
    "add_middleware": ARGUMENT_HINTS["middleware"],
    "http_app": _WRAP,
    "streamable_http_app": _WRAP,
}
