"""The Streamable HTTP transport to an upstream."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from http.cookiejar import CookieJar
from typing import Any

import httpx2
from mcp.shared.inbound import NAME_BEARING_METHODS, encode_header_value
from pydantic_core import from_json

from gatepost.gateway.client.errors import (
    CredentialsRejectedError,
    ForbiddenError,
    SessionLostError,
    UpstreamError,
    UpstreamUnavailableError,
)
from gatepost.gateway.client.pending import Headers, Json, PendingRequest
from gatepost.gateway.client.session import Session
from gatepost.gateway.options import UpstreamOptions
from gatepost.providers.errors import ToolError
from gatepost.utils.encoding import encode_json
from gatepost.utils.http_client import create_http_client
from gatepost.utils.task_set import FairTaskSet

_DEFAULT_HEADERS = {
    "accept": "application/json, text/event-stream",
    "accept-encoding": "identity",  # so that the size limit bounds memory too
    "content-type": "application/json",
    "user-agent": "gatepost",
}
_REQUEST_EXTENSIONS = {"timeout": {"connect": 5.0}}
_EVENT_STREAM_TYPE = "text/event-stream"
PING_TIMEOUT = 5.0
STREAM_CONNECT_TIMEOUT = 0.5
STREAM_END_TIMEOUT = 0.05
TOKEN_REFRESH_TIMEOUT = 1.0
DELETE_TIMEOUT = 2.0
MAX_REJECTION_SIZE = 64 * 1024


class _NullCookieJar(CookieJar):
    """Stores no cookies, so that one caller's cookie is never sent for another."""

    def extract_cookies(self, response: Any, request: Any) -> None:
        pass


class _MeteredStream(httpx2.AsyncByteStream):
    """A response body that charges each chunk to the request before it is buffered."""

    def __init__(self, stream: Any, pending: PendingRequest) -> None:
        self._stream, self._pending = stream, pending

    async def __aiter__(self) -> AsyncGenerator[bytes]:
        async with aclosing(aiter(self._stream)) as chunks:
            async for chunk in chunks:
                self._pending.reserve_buffer(len(chunk))
                yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


def create_upstream_client(url: str) -> httpx2.AsyncClient:
    # Common servers close an idle connection after 5 s, and a call that races with the close cannot be retried.
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=100, keepalive_expiry=4)
    return create_http_client(url, cookies=_NullCookieJar(), limits=limits)


class HttpSession(Session):
    def __init__(self, upstream: UpstreamOptions, tasks: FairTaskSet, client: httpx2.AsyncClient) -> None:
        super().__init__(upstream, tasks)
        self.is_stateful = False
        self._client = client
        self._url = httpx2.URL(upstream.url or "")
        self._session_headers: dict[str, str] = {}
        """For a stateful session, its id and its caller's headers, with the latest token."""
        self._listen_task: asyncio.Task[None] | None = None
        self._is_deleted = False

    async def open(self, headers: Headers) -> None:
        await self._negotiate_version(headers, prefer_stateless=True)
        if self.is_stateful:
            connected = asyncio.Event()
            self._listen_task = self._tasks.spawn(self._read_standalone_stream(connected))
            with suppress(TimeoutError):  # some servers send no headers until they have an event
                await asyncio.wait_for(connected.wait(), STREAM_CONNECT_TIMEOUT)

    async def close(self) -> None:
        self.ended.set()
        if self._listen_task is not None:
            self._listen_task.cancel()
        if self.is_stateful and not self._is_deleted:
            self._is_deleted = True
            credentials = self._upstream.credentials
            if credentials and not self._upstream.needs_token:  # an idle session's token may have expired
                with suppress(ToolError, TimeoutError):
                    async with asyncio.timeout(TOKEN_REFRESH_TIMEOUT):
                        self._session_headers["authorization"] = f"Bearer {await credentials.get_token(None)}"
            with suppress(UpstreamError, TimeoutError):
                async with asyncio.timeout(DELETE_TIMEOUT), self._send_http_request("DELETE", {}):
                    pass

    def _is_version_mismatch(self, error: Exception) -> bool:
        return not isinstance(error, (UpstreamUnavailableError, CredentialsRejectedError))

    async def _send_message(self, message: Json, headers: Headers, pending: PendingRequest | None = None) -> None:
        method = message.get("method", "")
        if self.is_stateful and "authorization" in headers:
            self._session_headers["authorization"] = headers["authorization"]
        if self.version.has_mirrored_headers:
            headers = {**headers, "mcp-method": method}
            if key := NAME_BEARING_METHODS.get(method):
                headers["mcp-name"] = encode_header_value(message["params"][key])
        if pending is not None:
            if self._is_deleted:
                raise SessionLostError(self._upstream.name, "has closed the session")
            pending.is_sent = True
        async with self._send_http_request(
            "POST", headers, encode_json(message), method == "initialize", pending
        ) as response:
            if method == "initialize" and response.is_success and "mcp-session-id" in response.headers:
                self._session_headers, self.is_stateful = (
                    {**headers, "mcp-session-id": response.headers["mcp-session-id"]},
                    True,
                )
            if pending is None:
                await self._read_body(response)  # so that the connection can be reused
                return
            response.stream = _MeteredStream(response.stream, pending)
            if response.is_success and response.headers.get("content-type", "").lower().startswith(_EVENT_STREAM_TYPE):
                await self._read_events(response, pending)
            else:
                body = await self._read_body(response)
                if response.status_code in (400, 404) and self._is_open and self.version.has_sessions:
                    await self._check_session(response.status_code, body, pending)
                self._handle_json_response(response, body, pending)
        if not pending.reply.done():
            raise UpstreamError(self._upstream.name, "ended the call without a reply")

    async def _check_session(self, status: int, body: bytes, pending: PendingRequest) -> None:
        """Raise `SessionLostError` if the rejection proves that the request did not run."""
        # Many servers return 400 for an unknown session. A handler that ran may also return either status.
        may_be_lost = self.is_stateful if status == 404 else _mentions_session(body)
        is_lost = may_be_lost and await self._is_ping_rejected(status, _parse_rejection(body), pending.headers)
        # After the gateway's DELETE, a request that was running may be rejected in the same way.
        if is_lost and not self._is_deleted:
            self.ended.set()
            raise SessionLostError(self._upstream.name, "no longer recognizes the session")

    async def _is_ping_rejected(self, status: int, reason: object, headers: Headers) -> bool:
        """Whether a `ping` gets the same rejection. Any rejection of the session ends it, for later calls."""
        ping = encode_json({"jsonrpc": "2.0", "id": next(self._request_ids), "method": "ping"})
        headers = {name: value for name, value in headers.items() if not name.lower().startswith("mcp-param-")}
        with suppress(UpstreamError, TimeoutError):
            async with asyncio.timeout(PING_TIMEOUT), self._send_http_request("POST", headers, ping) as response:
                if response.status_code in (400, 404):
                    body = await self._read_body(response)
                    if response.status_code == 404 or _mentions_session(body):
                        self.ended.set()
                    return (response.status_code, _parse_rejection(body)) == (status, reason)
        return False

    def _handle_json_response(self, response: httpx2.Response, body: bytes, pending: PendingRequest) -> None:
        status, name = response.status_code, self._upstream.name
        if response.is_success:
            return self._handle_message(body, pending)
        if status in (401, 403):
            raise (CredentialsRejectedError if status == 401 else ForbiddenError)(
                name, "rejected the gateway's credentials", f"HTTP {status}"
            )
        if self.version.has_error_statuses and status in (400, 404):
            with suppress(UpstreamError):
                self._handle_message(body, pending)
        if not pending.reply.done():
            raise (UpstreamUnavailableError if status in (502, 503, 504) else UpstreamError)(
                name, f"responded with status {status}"
            )

    @asynccontextmanager
    async def _send_http_request(
        self,
        method: str,
        headers: Headers,
        body: bytes | None = None,
        is_initialize: bool = False,
        pending: PendingRequest | None = None,
    ) -> AsyncIterator[httpx2.Response]:
        version = {} if is_initialize else {"mcp-protocol-version": self.version.name}
        merged = {**_DEFAULT_HEADERS, **version, **self._session_headers, **headers}
        fields = [(name.encode(), value.encode("latin-1", "replace")) for name, value in merged.items()]
        try:
            while True:
                request = httpx2.Request(
                    method, self._url, headers=fields, content=body, extensions=_REQUEST_EXTENSIONS
                )
                async with aclosing(await self._client.send(request, stream=True)) as response:
                    if self._is_open or not self._follow_slash_redirect(response):
                        yield response
                        return
        except (httpx2.HTTPError, OSError) as error:
            if isinstance(error, httpx2.SSEError):
                raise self._create_size_error() from None
            cause = f"{type(error).__name__}: {error}"
            if isinstance(error, (httpx2.ConnectError, httpx2.ConnectTimeout)):
                if pending is not None:
                    pending.is_sent = False
                raise UpstreamUnavailableError(self._upstream.name, "cannot be reached", cause) from None
            raise UpstreamUnavailableError(self._upstream.name, "interrupted the connection", cause) from None

    def _follow_slash_redirect(self, response: httpx2.Response) -> bool:
        """Follow only the redirect from `/mcp` to `/mcp/`, which a server mounted in Starlette sends."""
        with_slash = self._url.copy_with(path=self._url.path + "/")
        is_redirect = response.status_code in (307, 308) and not self._url.path.endswith("/")
        if is_redirect and response.headers.get("location", "").partition("?")[0].endswith(with_slash.path):
            self._url = with_slash
        return self._url is with_slash

    async def _read_body(self, response: httpx2.Response) -> bytes:
        chunks, size = [], 0
        async with aclosing(response.aiter_raw()) as stream:
            async for chunk in stream:
                chunks.append(chunk)
                if (size := size + len(chunk)) > self._upstream.max_reply_size:
                    raise self._create_size_error()
        return b"".join(chunks)

    async def _read_events(self, response: httpx2.Response, pending: PendingRequest | None) -> None:
        if response.headers.get("content-encoding", "identity") != "identity":
            raise self._create_protocol_error("the event stream is compressed despite accept-encoding: identity")
        events: Any = aiter(httpx2.EventSource(response, self._upstream.max_reply_size))
        async with aclosing(events):
            async for event in events:
                if pending:
                    pending.clear_buffer()
                if event.data and event.event == "message":
                    self._handle_message(event.data, pending)
                if pending and pending.delivery_task:
                    await pending.delivery_task
                if pending and pending.reply.done():
                    break
            # Reading to the end makes the connection reusable. The reply is valid even if that fails.
            with suppress(TimeoutError, httpx2.HTTPError):
                async with asyncio.timeout(STREAM_END_TIMEOUT):
                    await anext(events, None)

    async def _read_standalone_stream(self, connected: asyncio.Event) -> None:
        """Read the session's GET stream, on which some servers send their input requests."""
        for attempt in itertools.count():
            with suppress(UpstreamError):
                async with self._send_http_request("GET", {"accept": _EVENT_STREAM_TYPE}) as response:
                    connected.set()
                    if response.status_code in (400, 404, 405):
                        return
                    if response.headers.get("content-type", "").lower().startswith(_EVENT_STREAM_TYPE):
                        await self._read_events(response, None)
            await asyncio.sleep(min(attempt + 1, 10))


def _mentions_session(body: bytes) -> bool:
    return b"session" in body[:500].lower()


def _parse_rejection(body: bytes) -> object:
    """Return the part of an error response that is equal for two requests with the same rejection."""
    with suppress(ValueError):
        match from_json(body[:MAX_REJECTION_SIZE]):
            case {"error": {"code": code, "message": text}}:
                return code, text
            case dict() as message:
                return message | {"id": None}
    return body
