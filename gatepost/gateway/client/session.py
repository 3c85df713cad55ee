"""A JSON-RPC session with an upstream, for any protocol version and transport.

The SDK's client is not used: it drops the fields of a result that it does not know.
"""

import asyncio
import itertools
import re
import secrets
from collections.abc import Callable, Hashable

import mcp_types as types
from mcp.shared.exceptions import MCPError
from mcp.shared.subscriptions import ServerEvent, event_from_wire
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from pydantic_core import from_json

from gatepost.gateway.client.errors import UpstreamError
from gatepost.gateway.client.pending import Headers, Json, PendingRequest, RequestListener
from gatepost.gateway.options import UpstreamOptions
from gatepost.protocol.versions import (
    LATEST_SESSION_VERSION,
    LATEST_STATELESS_VERSION,
    PROTOCOL_VERSIONS,
    RESERVED_META_PREFIX,
)
from gatepost.providers.errors import ToolError
from gatepost.utils.task_set import FairTaskSet

MAX_INPUT_REQUESTS = 32
SEND_TIMEOUT = 5.0
INVALID_REPLY = "sent a reply that is not valid MCP"
_CLIENT_INFO = {"name": "gatepost", "version": "1"}
# The top-level `id` of a response, where it is written before or after the payload.
_LEADING_ID = re.compile(
    r'\s*\{\s*(?:"jsonrpc":\s*"2.0",\s*)?"id":\s*(\d+),\s*(?:"jsonrpc":\s*"2.0",\s*)?"(?:result|error)"'
)
_LEADING_PAYLOAD = re.compile(r'\s*\{\s*(?:"jsonrpc":\s*"2.0",\s*)?"(?:result|error)"')
_TRAILING_ID = re.compile(r',\s*"id":\s*(\d+)(?:,\s*"jsonrpc":\s*"2.0")?\s*\}\s*$')


class Session:
    """A subclass implements a transport, and passes each message that it reads to `_handle_message`."""

    def __init__(self, upstream: UpstreamOptions, tasks: FairTaskSet) -> None:
        self.version = LATEST_SESSION_VERSION
        self._is_open = False
        self.is_stateful = True
        self.capabilities: Json = {}
        self.ended = asyncio.Event()
        self.on_event: Callable[[ServerEvent | None], None] = lambda event: None
        """Called with `None` when the session ends."""
        self.caller_key: Hashable = self
        """The key that is charged for the background task of a message that belongs to no call."""
        self._upstream = upstream
        self._tasks = tasks
        self._pending: dict[int, PendingRequest] = {}
        self._idle = asyncio.Event()
        # Callers' ids are not unique. The start is random because a stateless upstream may serve other replicas too.
        self._request_ids = itertools.count(secrets.randbelow(2**30))

    async def open(self, headers: Headers) -> None:
        raise NotImplementedError

    async def close(self) -> None:
        raise NotImplementedError

    async def _send_message(self, message: Json, headers: Headers, pending: PendingRequest | None = None) -> None:
        raise NotImplementedError

    async def wait_until_idle(self) -> None:
        while self._pending:
            self._idle.clear()
            await self._idle.wait()

    async def request(
        self, method: str, params: Json, headers: Headers, listener: RequestListener | None = None
    ) -> Json:
        """Return the result. Raises `MCPError` for an error response, and `UpstreamError` for no valid response."""
        if not self.version.has_input_required and ("requestState" in params or "inputResponses" in params):
            # The upstream would ignore both, and run the call again.
            raise UpstreamError(self._upstream.name, "changed its protocol version during the call")
        pending = PendingRequest(next(self._request_ids), headers, listener)
        params = self._add_request_metadata(params, pending.id)
        message = {"jsonrpc": "2.0", "id": pending.id, "method": method, "params": params}
        self._pending[pending.id] = pending
        try:
            await self._send_message(message, headers, pending)
            reply = await pending.reply
            if pending.delivery_task:
                await pending.delivery_task
            if isinstance(reply, ToolError):
                raise reply
        except UpstreamError:
            raise
        except asyncio.CancelledError, ToolError:  # cancelled, or the reply exceeds the caller's memory limit
            is_cancellable = method != "initialize" and (self.is_stateful or self.version.has_sessions)
            if is_cancellable and pending.is_sent and not self.ended.is_set():
                self._schedule_message(
                    {"method": "notifications/cancelled", "params": {"requestId": pending.id}}, pending
                )
            raise
        finally:
            del self._pending[pending.id]
            if pending.is_sent and listener is not None:
                listener.mark_sent()
            pending.tasks.cancel()
            if not self._pending:
                self._idle.set()
        match reply:
            case {"result": dict() as result}:
                return result
            case {"error": {"code": int() as code, "message": str() as text} as error}:
                raise MCPError(code, text, error.get("data"))
        raise self._create_protocol_error()

    async def _negotiate_version(self, headers: Headers, *, prefer_stateless: bool) -> None:
        revision = self._upstream.revision
        versions = [PROTOCOL_VERSIONS[revision]] if revision else [LATEST_STATELESS_VERSION, LATEST_SESSION_VERSION]
        rejections = []
        for version in versions if prefer_stateless else versions[::-1]:
            self.version = version
            try:
                result = await (self._initialize_session if version.has_sessions else self._discover_server)(headers)
            except (MCPError, UpstreamError) as error:
                if not self._is_version_mismatch(error):
                    raise
                rejections.append(f"{self.version.name}: {error}")
            else:
                capabilities = result.get("capabilities")
                self.capabilities, self._is_open = capabilities if isinstance(capabilities, dict) else {}, True
                return
        raise UpstreamError(self._upstream.name, "supports no known MCP protocol version", "; ".join(rejections))

    def _is_version_mismatch(self, error: Exception) -> bool:
        return isinstance(error, MCPError)

    async def _discover_server(self, headers: Headers) -> Json:
        result = await self.request("server/discover", {}, headers)
        if self.version.name not in str(result.get("supportedVersions")):
            raise MCPError(types.UNSUPPORTED_PROTOCOL_VERSION, "not in the upstream's supportedVersions")
        return result

    async def _initialize_session(self, headers: Headers) -> Json:
        # A session outlives its clients, so it declares every capability. An unsupported input request gets an error.
        capabilities: Json = {
            name: {"form": {}, "url": {}} if name == "elicitation" else {}
            for name in get_relayed_capabilities(self._upstream)
        }
        params = {"protocolVersion": self.version.name, "capabilities": capabilities, "clientInfo": _CLIENT_INFO}
        result = await self.request("initialize", params, headers)
        if (version_name := result.get("protocolVersion")) not in HANDSHAKE_PROTOCOL_VERSIONS:
            raise MCPError(types.UNSUPPORTED_PROTOCOL_VERSION, f"unsupported protocolVersion {version_name!r:.100}")
        self.version = PROTOCOL_VERSIONS[result["protocolVersion"]]
        await self._send_message({"jsonrpc": "2.0", "method": "notifications/initialized"}, headers)
        return result

    def _add_request_metadata(self, params: Json, request_id: int) -> Json:
        """Return `params`, which are in the 2026 format, with the `_meta` that the session's version requires."""
        meta = dict(params.get("_meta") or {})
        if "progressToken" in meta:
            meta["progressToken"] = request_id
        if not self.version.has_sessions:
            meta.setdefault(types.CLIENT_CAPABILITIES_META_KEY, {})
            meta |= {types.PROTOCOL_VERSION_META_KEY: self.version.name, types.CLIENT_INFO_META_KEY: _CLIENT_INFO}
        else:
            meta = {name: value for name, value in meta.items() if not name.startswith(RESERVED_META_PREFIX)}
        return {name: value for name, value in params.items() if name != "_meta"} | ({"_meta": meta} if meta else {})

    def _handle_message(self, data: bytes | str, pending: PendingRequest | None = None) -> None:
        """`pending` is the request on whose response stream `data` arrived, if the transport has such streams."""
        owner = pending or self._find_request(_find_response_id(data), None)
        if owner is not None and not owner.try_reserve_parsed_memory(data):
            return
        try:
            message = from_json(data)
        except ValueError as error:
            raise self._create_protocol_error(error) from None
        if not isinstance(message, dict) or not isinstance(params := message.get("params") or {}, dict):
            raise self._create_protocol_error()
        method, message_id = message.get("method"), message.get("id")
        if not isinstance(method, str):
            request = self._find_request(message_id, pending)
            request = request or (pending if message_id is None and "error" in message else None)
            if request and (request is owner or request.try_reserve_parsed_memory(data)):
                request.set_reply(message)
        elif isinstance(message_id, (int, str)):
            self._handle_server_request(message_id, method, params, pending or self._infer_related_request())
        elif method == "notifications/progress":
            if request := self._find_request(params.get("progressToken"), pending):
                request.queue_notification(method, params, len(data))
        elif method == "notifications/message":
            if request := pending or self._infer_related_request():
                request.queue_notification(method, params, len(data))
        elif method == "notifications/cancelled":
            for request in [pending] if pending else self._pending.values():
                if input_task := request.input_requests.get(repr(params.get("requestId"))):
                    input_task.cancel()
        elif event := event_from_wire(method, params):
            self.on_event(event)

    def _find_request(self, request_id: object, stream: PendingRequest | None) -> PendingRequest | None:
        found = self._pending.get(request_id) if isinstance(request_id, int) else None
        # A session that callers share must not accept a message for one request on another's stream.
        return found if self.is_stateful or found is stream else None

    def _infer_related_request(self) -> PendingRequest | None:
        """For a message without a request id, return the newest call, unless callers share the session."""
        calls = [] if self._upstream.shared else [request for request in self._pending.values() if request.listener]
        return next(reversed([request for request in calls if not request.input_requests] or calls), None)

    def _handle_server_request(
        self, request_id: int | str, method: str, params: Json, pending: PendingRequest | None
    ) -> None:
        if method == "ping":
            self._schedule_message({"id": request_id, "result": {}}, pending)
        elif pending and pending.listener and len(pending.tasks) < MAX_INPUT_REQUESTS:
            coroutine = self._relay_server_request(request_id, method, params, pending, pending.listener)
            pending.input_requests[repr(request_id)] = pending.tasks.spawn(coroutine)
        else:
            error = {"code": types.INVALID_REQUEST, "message": "No client request is available to handle this request"}
            self._schedule_message({"id": request_id, "error": error}, pending)

    async def _relay_server_request(
        self, request_id: int | str, method: str, params: Json, pending: PendingRequest, listener: RequestListener
    ) -> None:
        response: Json = {"error": {"code": types.INVALID_REQUEST, "message": "The call ended without a response"}}
        try:
            response = {"result": await listener.send_client_request(method, params)}
        except Exception as error:
            text = str(error) if isinstance(error, (MCPError, ToolError)) else "The request could not be relayed"
            response = {"error": {"code": types.INVALID_REQUEST, "message": text}}
        finally:
            pending.input_requests.pop(repr(request_id), None)
            self._schedule_message({"id": request_id, **response}, pending)

    def _schedule_message(self, message: Json, pending: PendingRequest | None) -> None:
        headers = pending.headers if pending else {}

        async def send() -> None:
            async with asyncio.timeout(SEND_TIMEOUT):
                await self._send_message({"jsonrpc": "2.0", **message}, headers)

        # An upstream that floods one caller with pings exhausts only that caller's share of the tasks.
        self._tasks.try_spawn(pending.listener.caller_key if pending and pending.listener else self.caller_key, send)

    def _end_session(self, error: UpstreamError) -> None:
        self.ended.set()
        self.on_event(None)
        for pending in self._pending.values():
            pending.set_reply(error)

    def _create_protocol_error(self, cause: object = "") -> UpstreamError:
        return UpstreamError(self._upstream.name, INVALID_REPLY, cause)

    def _create_size_error(self) -> UpstreamError:
        limit = self._upstream.max_reply_size
        return UpstreamError(self._upstream.name, f"sent more than {limit} bytes (max_reply_size)")


def _find_response_id(data: bytes | str) -> int | None:
    """Return the id of a response, if it can be read without parsing `data`."""
    head, tail = (part.decode("latin-1") if isinstance(part, bytes) else part for part in (data[:80], data[-80:]))
    match = _LEADING_ID.match(head) or (_LEADING_PAYLOAD.match(head) and _TRAILING_ID.search(tail))
    return int(match[1]) if match else None


def get_relayed_capabilities(upstream: UpstreamOptions) -> tuple[str, ...]:
    """Return the client capabilities whose input requests are relayed.

    Roots are paths on the client's machine. A stdio process would treat them as local paths that it may open.
    """
    if upstream.url:
        return "elicitation", "sampling", "roots"
    return () if upstream.shared else ("elicitation", "sampling")
