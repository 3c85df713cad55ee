"""Sending requests to one upstream, each in its caller's session and with its caller's credentials."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from hashlib import sha256

import httpx2
from mcp.shared.subscriptions import ServerEvent
from starlette.datastructures import Headers as HttpHeaders

from gatepost.auth.identity import get_caller_key
from gatepost.gateway.client.errors import CredentialsRejectedError, ForbiddenError, SessionLostError, UpstreamError
from gatepost.gateway.client.http import HttpSession
from gatepost.gateway.client.pending import Headers, Json, RequestListener
from gatepost.gateway.client.pool import GATEWAY_SESSION_KEY, SessionPool
from gatepost.gateway.client.session import Session
from gatepost.gateway.client.stdio import StdioSession
from gatepost.gateway.options import UpstreamOptions
from gatepost.protocol.versions import ProtocolVersion
from gatepost.providers.errors import ToolError
from gatepost.providers.scope import RequestScope
from gatepost.utils.encoding import encode_json
from gatepost.utils.fair_share import FairSemaphore
from gatepost.utils.task_set import FairTaskSet

logger = logging.getLogger("gatepost")

QUEUE_TIMEOUT = 1.0
REPEATED_ERROR_LOG_INTERVAL = 60.0


class UpstreamConnection:
    """`client` is `None` for a stdio upstream. `on_event` receives the events of the gateway's own session."""

    def __init__(
        self,
        upstream: UpstreamOptions,
        client: httpx2.AsyncClient | None,
        tasks: FairTaskSet,
        on_event: Callable[[ServerEvent | None], None],
    ) -> None:
        self._upstream, self._client, self._tasks, self._on_event = upstream, client, tasks, on_event
        self._static_headers = {name.lower(): value.strip() for name, value in upstream.headers.items()}
        self._concurrency_semaphore = FairSemaphore(upstream.max_concurrent)
        self._pool = SessionPool(upstream, self._create_session)
        self._last_logged_error = ("", 0.0)

    @property
    def version(self) -> ProtocolVersion:
        return self._pool.version

    async def close(self) -> None:
        await self._pool.close()

    async def send_request(
        self, scope: RequestScope, method: str, params: Json, extra_headers: Headers, listener: RequestListener
    ) -> Json:
        caller_key, semaphore = listener.caller_key, self._concurrency_semaphore
        if not semaphore.try_acquire(caller_key):
            try:
                await asyncio.wait_for(semaphore.acquire(caller_key), QUEUE_TIMEOUT)
            except TimeoutError:
                reason = f"is busy with {self._upstream.max_concurrent} calls (max_concurrent)"
                raise UpstreamError(self._upstream.name, f"{reason}, or with this caller's share of them") from None
        try:
            return await self.run_in_session(
                scope, lambda session, headers: session.request(method, params, {**headers, **extra_headers}, listener)
            )
        finally:
            semaphore.release(caller_key)

    async def run_in_session[T](
        self, scope: RequestScope | None, operation: Callable[[Session, Headers], Awaitable[T]]
    ) -> T:
        """Run `operation` in the caller's session, or in the gateway's own if `scope` is `None`."""
        try:
            key, headers = self.get_pool_key(scope), await self._build_headers(scope)
            caller_key = get_caller_key(scope.identity if scope else None)
            with suppress(SessionLostError):  # the only error that is retried, because the request cannot have run
                async with self._pool.acquire_session(key, caller_key, headers) as session:
                    return await operation(session, headers)
            async with self._pool.acquire_session(key, caller_key, headers) as session:
                return await operation(session, headers)
        except UpstreamError as error:
            # One caller's forbidden request must not discard the token that all callers share.
            is_token_valid = isinstance(error, ForbiddenError) and not self._upstream.needs_token
            if isinstance(error, CredentialsRejectedError) and self._upstream.credentials and not is_token_valid:
                self._upstream.credentials.discard_token(scope)
            self.log_upstream_error(error)
            raise

    def log_upstream_error(self, error: UpstreamError) -> None:
        message = f"{error}: {error.cause!r}" if error.cause else str(error)
        last_message, logged_at = self._last_logged_error
        if message != last_message or time.monotonic() > logged_at + REPEATED_ERROR_LOG_INTERVAL:
            self._last_logged_error = message, time.monotonic()
            logger.warning("%s", message)

    def get_pool_key(self, scope: RequestScope | None) -> Hashable:
        """Return the key of the caller's session. It covers forwarded headers, which may be credentials."""
        if scope is None or not (scope.identity or self._upstream.has_per_user_credentials):
            return GATEWAY_SESSION_KEY
        headers = self._get_forwarded_headers(scope)  # stored as a digest, because the caller controls their size
        return get_caller_key(scope.identity), sha256(encode_json(headers)).digest() if headers else None

    def _get_forwarded_headers(self, scope: RequestScope | None) -> dict[str, str]:
        if scope is None or not (names := self._upstream.forward_headers):
            return {}
        headers = HttpHeaders(raw=list(scope.http.get("headers", ())))
        return {name.lower(): ", ".join(headers.getlist(name)) for name in names if name in headers}

    async def _build_headers(self, scope: RequestScope | None) -> Headers:
        headers = self._get_forwarded_headers(scope) | self._static_headers
        if self._upstream.credentials:
            try:
                headers["authorization"] = f"Bearer {await self._upstream.credentials.get_token(scope)}"
            except ToolError as error:
                raise UpstreamError(self._upstream.name, f"cannot be called. {error}") from None
        return headers

    def _create_session(self, key: Hashable) -> Session:
        upstream, client = self._upstream, self._client
        session = StdioSession(upstream, self._tasks) if client is None else HttpSession(upstream, self._tasks, client)
        if key is GATEWAY_SESSION_KEY:  # events in a caller's session must not reach other callers
            session.on_event = self._on_event
        return session
