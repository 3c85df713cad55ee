"""JSON-RPC batches, which only protocol version 2025-03-26 has."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from mcp_types import INVALID_REQUEST

from gatepost.dispatch.admission import Reservation
from gatepost.protocol.errors import RequestRejectedError
from gatepost.protocol.messages import get_message_id
from gatepost.protocol.replies import Reply, create_error_reply
from gatepost.protocol.versions import BATCH_VERSION_NAME, SESSION_VERSIONS

MAX_BATCH_SIZE = 100

HandleMessage = Callable[[Any, Reservation], Coroutine[Any, Any, Reply | None]]


def check_batch(messages: list[Any], version: str) -> None:
    if not (version in SESSION_VERSIONS and SESSION_VERSIONS[version].has_batches):
        raise RequestRejectedError(
            INVALID_REQUEST, f"JSON-RPC batches exist only in protocol version {BATCH_VERSION_NAME}"
        )
    if not 0 < len(messages) <= MAX_BATCH_SIZE:
        raise RequestRejectedError(
            INVALID_REQUEST, f"A batch must have 1 to {MAX_BATCH_SIZE} messages, got {len(messages)}"
        )


async def run_batch(messages: list[Any], reservation: Reservation, handle_message: HandleMessage) -> list[Reply]:
    """Handle `messages` concurrently, starting them in order. A rejection becomes that message's reply."""

    async def handle_member(message: Any) -> Reply | None:
        try:
            if isinstance(message, dict) and message.get("method") == "initialize":
                raise RequestRejectedError(INVALID_REQUEST, "initialize must not be part of a batch")
            member_reservation = reservation.split()
            member_reservation.reserve_request(0)
            return await handle_message(message, member_reservation)
        except RequestRejectedError as rejection:
            return create_error_reply(get_message_id(message), rejection)

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(handle_member(message), eager_start=True) for message in messages]
    return [reply for task in tasks if (reply := task.result()) is not None]


def format_batch(replies: Sequence[Reply]) -> list[bytes]:
    """The parts of the JSON array of `replies`. They are not joined, which would double their memory."""
    parts = [chunk for reply in replies for chunk in (b",", reply.body)]
    return [b"[", *parts[1:], b"]"]
