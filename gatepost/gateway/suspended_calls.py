"""Keeping a 2025 upstream's call open while a 2026 client responds to its input request in a new round trip.

Each round trip is a `SuspendedCallClient`. It reaches the call through the message bus, so it may run in any process.
Replicas of different releases exchange these messages and states in a rolling update, so their keys must not change.
"""

import asyncio
import itertools
import secrets
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress

from mcp.shared.exceptions import MCPError

from gatepost.auth.identity import Identity, get_client_key
from gatepost.gateway.client.errors import UPSTREAM_ERRORS, UpstreamError
from gatepost.gateway.client.pending import Json, RequestListener
from gatepost.protocol.parsed_size import estimate_parsed_size
from gatepost.protocol.request_state import STATE_LIFETIME, InputRequiredError
from gatepost.providers.errors import ToolError
from gatepost.storage.message_bus import MessageBus, Topic
from gatepost.utils.cancellation import CancellationShield
from gatepost.utils.encoding import encode_json
from gatepost.utils.fair_share import FairShare
from gatepost.utils.task_set import TaskSet

CALL_ID_STATE_KEY = "suspended_call"
"""The key of a suspended call's id in the `requestState`."""
RESUME_TIMEOUT = 3.0
MAX_QUEUED_NOTIFICATIONS = 1000
MAX_SUSPENDED_BYTES = 64 * 1024 * 1024

SendRequest = Callable[[RequestListener], Awaitable[Json]]
CheckInputRequest = Callable[[str, Json], None]


class SuspendedCalls(TaskSet):
    """The tasks of one upstream's suspended calls, and the memory that they hold while no request is charged for it."""

    def __init__(self, upstream_name: str, message_bus: MessageBus, timeout: float) -> None:
        super().__init__(UPSTREAM_ERRORS)
        self.upstream_name, self.message_bus, self.timeout = upstream_name, message_bus, timeout
        self.memory = FairShare(MAX_SUSPENDED_BYTES)
        self.listeners: dict[str, RequestListener] = {}
        """The listener of each active `SuspendedCallClient` in this process, by its id."""


class SuspendedCallClient:
    def __init__(self, suspended_calls: SuspendedCalls, identity: Identity | None, listener: RequestListener) -> None:
        self._suspended_calls, self._listener = suspended_calls, listener
        self._message_bus, self._upstream_name = suspended_calls.message_bus, suspended_calls.upstream_name
        self._topic_prefix = (*get_client_key(identity), CALL_ID_STATE_KEY)
        self._id = secrets.token_urlsafe(12)
        self._message_queue: asyncio.Queue[Json] = asyncio.Queue()

    async def start_call(self, send_request: SendRequest, params: Json, check_input_request: CheckInputRequest) -> Json:
        memory = _MemoryAccount(self._suspended_calls.memory, self._listener.caller_key, params)
        call = _SuspendedCall(self._suspended_calls, self._topic_prefix, self._id, check_input_request, memory)
        task = self._suspended_calls.spawn(call.run(send_request))
        try:
            return await self._wait_for_outcome(call.id, None)
        except asyncio.CancelledError:
            task.cancel()
            raise

    async def resume_call(self, call_id: str, input_responses: Json) -> Json:
        try:
            return await self._wait_for_outcome(call_id, {"client_id": self._id, "input_responses": input_responses})
        except asyncio.CancelledError:
            with CancellationShield() as shield:
                await shield.wait([asyncio.ensure_future(self._send_to_call(call_id, {"cancel": self._id}))])
            raise

    async def _wait_for_outcome(self, call_id: str, resume_message: Json | None) -> Json:
        topic = (*self._topic_prefix, self._id)
        self._message_bus.subscribe(topic, self._enqueue_message)
        self._suspended_calls.listeners[self._id] = self._listener
        try:
            if resume_message is not None:
                await self._send_to_call(call_id, resume_message)
                try:
                    await asyncio.wait_for(self._message_queue.get(), RESUME_TIMEOUT)
                except TimeoutError:
                    raise UpstreamError(self._upstream_name, "is no longer waiting for this input response") from None
            while True:
                match await self._message_queue.get():
                    case {"notification": [method, params]}:
                        await self._listener.handle_notification(method, params)
                    case {"input_requests": input_requests}:
                        raise InputRequiredError(input_requests, {CALL_ID_STATE_KEY: call_id})
                    case {"result": dict() as result}:
                        return result
                    case {"error": [code, message, data]}:
                        raise MCPError(code, message, data)
                    case {"failure": reason}:
                        raise UpstreamError(self._upstream_name, reason)
                    case {"tool_error": text}:
                        raise ToolError(text)
        finally:
            del self._suspended_calls.listeners[self._id]
            self._message_bus.unsubscribe(topic, self._enqueue_message)

    def _enqueue_message(self, message: Json) -> None:
        if "notification" not in message or self._message_queue.qsize() < MAX_QUEUED_NOTIFICATIONS:
            self._message_queue.put_nowait(message)

    async def _send_to_call(self, call_id: str, message: Json) -> None:
        await self._message_bus.publish((*self._topic_prefix, call_id), message, has_one_listener=True)


class _MemoryAccount:
    """One suspended call's reservation in `SuspendedCalls.memory`."""

    def __init__(self, share: FairShare, caller_key: Hashable, params: Json) -> None:
        self._share, self.caller_key = share, caller_key
        self._uncharged_params: Json | None = params
        self._reserved_size = 0

    def reserve_params(self) -> None:
        """Charge the parameters, parsed and encoded, which the call retains after its first round trip."""
        if self._uncharged_params is not None:
            data = encode_json(self._uncharged_params)
            self.reserve(len(data) + estimate_parsed_size(data))
            self._uncharged_params = None

    def reserve(self, byte_count: int) -> None:
        if not self._share.try_acquire(self.caller_key, byte_count):
            raise ToolError(
                "Suspended calls have reached their memory limit; respond to pending input requests, then retry"
            )
        self._reserved_size += byte_count

    def release(self) -> None:
        if self._reserved_size:
            self._share.release(self.caller_key, self._reserved_size)


class _SuspendedCall:
    def __init__(
        self,
        suspended_calls: SuspendedCalls,
        topic_prefix: Topic,
        client_id: str,
        check_input_request: CheckInputRequest,
        memory: _MemoryAccount,
    ) -> None:
        self.id = secrets.token_urlsafe(12)
        self.caller_key, self._memory = memory.caller_key, memory
        self._message_bus, self._timeout = suspended_calls.message_bus, suspended_calls.timeout
        self._listeners = suspended_calls.listeners
        self._topic_prefix, self._check_input_request = topic_prefix, check_input_request
        self._client_id: str | None = client_id
        self._keys = (f"request{number}" for number in itertools.count(1))
        self._input_requests: dict[str, tuple[Json, asyncio.Future[Json]]] = {}
        self._message_queue: asyncio.Queue[Json] = asyncio.Queue()

    async def run(self, send_request: SendRequest) -> None:
        topic, tasks = (*self._topic_prefix, self.id), TaskSet(UPSTREAM_ERRORS)
        self._message_bus.subscribe(topic, self._message_queue.put_nowait)
        try:
            tasks.spawn(self._run_request(send_request))
            with suppress(TimeoutError):
                await self._serve_clients()
        finally:
            self._message_bus.unsubscribe(topic, self._message_queue.put_nowait)
            try:
                await tasks.close()
            finally:
                self._memory.release()

    async def _run_request(self, send_request: SendRequest) -> None:
        outcome: Json = {"failure": "could not be called"}
        try:
            outcome = {"result": await send_request(self)}
        except UpstreamError as error:
            outcome = {"failure": error.reason}
        except ToolError as error:
            outcome = {"tool_error": str(error)}
        except MCPError as error:
            outcome = {"error": [error.code, error.message, error.data]}
        finally:
            self._message_queue.put_nowait({"outcome": outcome})

    async def _serve_clients(self) -> None:
        outcome, get_time = None, asyncio.get_running_loop().time
        # The client's request times out first, unless its process has exited.
        deadline = get_time() + self._timeout + RESUME_TIMEOUT
        while True:
            async with asyncio.timeout_at(deadline):
                message = await self._message_queue.get()
            if self._client_id is not None and message.get("cancel") == self._client_id:
                return
            if "client_id" in message and self._client_id is None:
                self._client_id, deadline = message["client_id"], get_time() + self._timeout + RESUME_TIMEOUT
                for key in message["input_responses"].keys() & self._input_requests.keys():
                    if not (future := self._input_requests.pop(key)[1]).done():
                        future.set_result(message["input_responses"][key])
                await self._send_to_client({"resumed": True})
            outcome = message.get("outcome", outcome)
            if "notification" in message:
                await self._send_to_client(message)
            elif self._client_id is not None and outcome is not None:
                return await self._send_to_client(outcome)
            elif self._client_id is not None and self._input_requests:
                await self._send_to_client(
                    {"input_requests": {key: input_request for key, (input_request, _) in self._input_requests.items()}}
                )
                self._client_id, deadline = None, get_time() + min(self._timeout, STATE_LIFETIME)

    async def _send_to_client(self, message: Json) -> None:
        if self._client_id is not None:
            await self._message_bus.publish((*self._topic_prefix, self._client_id), message, has_one_listener=True)

    def reserve_memory(self, byte_count: int) -> None:
        if listener := self._listeners.get(self._client_id or ""):
            listener.reserve_memory(byte_count)
        else:
            self._memory.reserve(byte_count)

    def mark_sent(self) -> None:
        """`Forwarding` marks each round trip as sent when it starts."""

    async def handle_notification(self, method: str, params: Json) -> None:
        if self._message_queue.qsize() < MAX_QUEUED_NOTIFICATIONS:
            self._message_queue.put_nowait({"notification": [method, params]})

    async def send_client_request(self, method: str, params: Json) -> Json:
        self._check_input_request(method, params)
        if self._message_bus.unavailable_reason:
            raise ToolError(f"The gateway cannot relay {method} to this client: {self._message_bus.unavailable_reason}")
        self._memory.reserve_params()
        key, future = next(self._keys), asyncio.get_running_loop().create_future()
        self._input_requests[key] = {"method": method, "params": params}, future
        self._message_queue.put_nowait({})
        try:
            response: Json = await future
            return response
        finally:
            self._input_requests.pop(key, None)
