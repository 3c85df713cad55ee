"""The lower bound: read the body, and send a fixed reply of `size` bytes."""


def create_app(size=0, **_):
    body = b'{"jsonrpc":"2.0","id":1,"result":{}}'.ljust(size)
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]

    async def app(scope, receive, send):
        if scope["type"] == "http":
            await receive()
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": body})

    return app
