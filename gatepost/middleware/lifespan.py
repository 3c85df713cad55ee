"""Starting and stopping a runtime around an ASGI app's lifespan, whether or not the app supports one."""

import traceback

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gatepost.providers.runtime import Runtime


async def run_nested_lifespan(runtime: Runtime, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """`runtime` starts first and stops last, so that the lifespan of `app` can use its lifespan values."""
    pending_messages = [await receive()]
    try:
        await runtime.start()
    except Exception:
        await send({"type": "lifespan.startup.failed", "message": traceback.format_exc()})
        raise
    has_responded = is_stopped = is_shutting_down = False

    async def receive_for_app() -> Message:
        nonlocal is_shutting_down
        if pending_messages:
            return pending_messages.pop()
        message = await receive()
        is_shutting_down = True
        return message

    async def send_for_app(message: Message) -> None:
        nonlocal has_responded, is_stopped
        has_responded = True
        if message["type"] != "lifespan.startup.complete" and not is_stopped:
            is_stopped = True
            try:
                await runtime.stop(drain=True)
            except Exception:
                failure_type = message["type"].replace("complete", "failed")
                message = {"type": failure_type, "message": message.get("message", "") + traceback.format_exc()}
        await send(message)

    try:
        try:
            await app(scope, receive_for_app, send_for_app)
        except Exception:
            # In ASGI, an app without lifespan support raises before it sends a message.
            if has_responded:
                raise
        if not has_responded:
            await send_for_app({"type": "lifespan.startup.complete"})
        if not is_stopped:
            if not is_shutting_down:
                await receive()
            await send_for_app({"type": "lifespan.shutdown.complete"})
    finally:
        if not is_stopped:
            await runtime.stop()
