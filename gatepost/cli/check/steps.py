"""The steps that a client takes, from the first challenge to listing tools."""

import asyncio
import re
from typing import Any
from urllib.parse import urlsplit

import httpx2
from mcp import Client
from mcp.client.oauth import Challenge
from mcp.client.streamable_http import streamable_http_client

from gatepost.auth.audience import is_same_audience
from gatepost.auth.fetch import FetchError, check_url, discover_issuer_metadata, get_json
from gatepost.auth.verifiers.key_set import parse_signing_keys
from gatepost.cli.check.report import Report, StepError
from gatepost.cli.check.token_diagnosis import diagnose_token
from gatepost.middleware.address import RESOURCE_METADATA_PATH
from gatepost.utils.exceptions import flatten_exception_group
from gatepost.utils.http_client import create_http_client

REQUEST_TIMEOUT = 10.0
MAX_QUOTED_BODY_LENGTH = 300
_CLIENT_INFO = {"name": "gatepost-check", "version": "1"}
_INITIALIZE_PARAMS = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": _CLIENT_INFO}
_FIXES_BY_STATUS = {
    403: "Allow this caller; a server without authentication may reject a proxy or a non-loopback address.",
    404: "Pass the endpoint's full URL, which often ends in /mcp.",
    405: "Pass the URL of a Streamable HTTP endpoint; this URL does not accept POST.",
    421: "Set the server's url, or add this host to its allowed_hosts.",
    503: "The server may be unable to reach its issuer; its log has the cause.",
}


class EndpointCheck:
    """Each `_check_*` method is one step. It returns the text to print, or raises `StepError`."""

    def __init__(self, url: str, token: str) -> None:
        self._url, self._token = url, token
        self._challenge: Challenge | None = None
        self._resource = url
        self._issuers: list[str] = []
        self._issuer_metadata: dict[str, Any] = {}

    async def run(self) -> bool:
        """Return whether every step passed. After a failure, the steps that do not depend on it still run."""
        report = Report(self._token)
        if not await report.run_step("challenge", self._check_challenge):
            return False
        if self._challenge is not None:
            await report.run_step("metadata", self._check_resource_metadata)
            if self._issuers and await report.run_step("issuer", self._check_issuer_metadata):
                await report.run_step("PKCE", self._check_pkce)
                await report.run_step("registration", self._check_registration)
                await report.run_step("keys", self._check_keys)
        if self._challenge is None or self._token:
            await report.run_step("list", self._check_tool_list)
        else:
            report.print_line("skip", "list", "No token was given: set GATEPOST_TOKEN, or pass --token-stdin.")
        return not report.has_failures

    async def _check_challenge(self) -> str:
        response, body = await self._send_initialize({})
        status = response.status_code
        if status == 401:
            self._challenge = Challenge.from_response(response, self._url)
            scopes = " ".join(self._challenge.scopes) if self._challenge else ""
            return "401, so clients will authenticate" + (f", requesting {scopes}" if scopes else "")
        # A server that supports only the 2026 protocol version rejects `initialize` with a JSON-RPC error.
        if response.is_success or (status in (400, 404) and '"jsonrpc"' in body and '"code"' in body):
            return "The server responds without a token, so clients will not authenticate"
        if response.is_redirect:
            cause = f"The server redirects to {response.headers.get('location')}, and clients may drop their token"
            raise StepError(cause, "Configure clients with the final URL.")
        fix = _FIXES_BY_STATUS.get(status, "A protected server must respond with 401 to a request without a token.")
        raise StepError(f"The server responded with {status} {body[:MAX_QUOTED_BODY_LENGTH]}", fix)

    async def _check_resource_metadata(self) -> str:
        parts = urlsplit(self._url)
        origin = f"{parts.scheme}://{parts.netloc}"
        root_url = origin + RESOURCE_METADATA_PATH
        # No fallback from an advertised URL, which would hide that it is broken.
        advertised_url = self._challenge.resource_metadata_url if self._challenge else None
        urls = [advertised_url] if advertised_url else dict.fromkeys([root_url + parts.path.rstrip("/"), root_url])
        errors = []
        for url in urls:
            try:
                metadata = await get_json(check_url("The metadata URL", url))
                break
            except (FetchError, ValueError) as error:
                errors.append(str(error))
        else:
            raise StepError("; ".join(errors), "Serve that URL without a token, also through any proxy.")
        self._resource = metadata.get("resource", self._url)
        resource, issuers = metadata.get("resource"), metadata.get("authorization_servers")
        if not (isinstance(issuers, list) and issuers and isinstance(issuers[0], str)):
            raise StepError("The metadata has no authorization_servers", "Set an issuer on the server's verifier.")
        self._issuers = issuers
        if not (_is_valid_resource(resource, self._url) or (url == root_url and _is_valid_resource(resource, origin))):
            fix = "Set the server's url to the URL that clients use, or configure clients with that resource."
            raise StepError(f"The metadata's resource is {resource}, but the URL called is {self._url}", fix)
        return f"{url} names the issuer {issuers[0]}"

    async def _check_issuer_metadata(self) -> str:
        try:
            self._issuer_metadata = await discover_issuer_metadata(
                check_url("The issuer", self._issuers[0]), "token_endpoint"
            )
        except (FetchError, ValueError) as error:
            fix = "Set the issuer exactly as in its metadata, including any trailing slash."
            raise StepError(str(error), fix) from None
        if not (endpoint := self._issuer_metadata.get("authorization_endpoint")):
            fix = "Use an issuer that supports the authorization code flow."
            raise StepError("The issuer has no authorization_endpoint", fix)
        return f"Users sign in at {endpoint}"

    async def _check_pkce(self) -> str:
        if "S256" not in str(self._issuer_metadata.get("code_challenge_methods_supported")):
            cause = "The issuer does not list S256 in code_challenge_methods_supported, so conforming clients stop"
            raise StepError(cause, "Enable PKCE at the issuer, or use a client that does not require that field.")
        return "S256"

    async def _check_registration(self) -> str:
        methods = []
        if endpoint := self._issuer_metadata.get("registration_endpoint"):
            methods.append(f"register at {endpoint}")
        if self._issuer_metadata.get("client_id_metadata_document_supported"):
            methods.append("use a client ID metadata document")
        return f"Clients can {' or '.join(methods)}" if methods else "None: register each client at the issuer manually"

    async def _check_keys(self) -> str:
        if not (jwks_url := self._issuer_metadata.get("jwks_uri")):
            return "The issuer has no jwks_uri, so the server must introspect each token"
        try:
            keys = parse_signing_keys(await get_json(check_url("jwks_uri", str(jwks_url))))
        except (FetchError, ValueError) as error:
            raise StepError(str(error), "Make the issuer's jwks_uri reachable without a redirect.") from None
        if not keys:
            fix = "Configure the issuer to sign with RS256 or ES256."
            raise StepError(f"{jwks_url} has no usable signing key", fix)
        return f"{len(keys)} usable at {jwks_url}"

    async def _check_tool_list(self) -> str:
        headers = {}
        if self._challenge is not None:
            try:
                check_url("A URL that receives a token", self._url)
            except ValueError as error:
                raise StepError(str(error), "Serve the endpoint over HTTPS.") from None
            headers = {"authorization": f"Bearer {self._token}"}
            response, body = await self._send_initialize(headers)
            if response.status_code in (401, 403, 503):
                raise self._explain_rejection(response, body)
        try:
            async with asyncio.timeout(REQUEST_TIMEOUT), create_http_client(self._url) as http:
                http.headers.update(headers)
                async with Client(streamable_http_client(self._url, http_client=http)) as client:
                    tools = (await client.list_tools()).tools if client.server_capabilities.tools else []
                    return f"{len(tools)} tools, with protocol version {client.protocol_version}"
        except Exception as error:
            cause = f"The MCP SDK's client could not list tools: {flatten_exception_group(error)[0]!r}"
            raise StepError(cause, "Check that this is an MCP endpoint, and read the server's log.") from None

    async def _send_initialize(self, headers: dict[str, str]) -> tuple[httpx2.Response, str]:
        """Return the response, and the first chunk of its body if it has an error status."""
        message = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": _INITIALIZE_PARAMS}
        headers = {"accept": "application/json, text/event-stream", **headers}
        try:
            async with (
                asyncio.timeout(REQUEST_TIMEOUT),
                create_http_client(self._url) as http,
                http.stream("POST", self._url, json=message, headers=headers) as response,
            ):
                return response, await anext(response.aiter_text(), "") if response.is_error else ""
        except (httpx2.HTTPError, httpx2.InvalidURL, TimeoutError, ValueError) as error:
            cause = f"{self._url} cannot be reached: {str(error) or type(error).__name__}"
            fix = "Check the URL, its certificate, and that the server is running."
            raise StepError(cause, fix if "://" in self._url else "Start the URL with https:// or http://.") from None

    def _explain_rejection(self, response: httpx2.Response, body: str) -> StepError:
        status = response.status_code
        # The SDK parses the header only for some statuses.
        challenge = Challenge.from_response(httpx2.Response(401, headers=response.headers), self._url)
        description = challenge.params.get("error_description") if challenge else None
        cause = f"The server responded with {status}: {description or body[:MAX_QUOTED_BODY_LENGTH]}"
        if challenge and challenge.insufficient_scope:
            scopes = " ".join(challenge.scopes) or "that the server requires"
            return StepError(cause, f"Get a token with the scopes {scopes}.")
        if status != 401:
            return StepError(cause, _FIXES_BY_STATUS[status])
        if diagnosis := diagnose_token(self._token, self._resource, self._issuers):
            return StepError(f"{cause.rstrip('.')}. Local diagnosis: {diagnosis.cause}", diagnosis.fix)
        return StepError(cause, "Get a new access token from the issuer, with this server's URL as the resource.")


def _is_valid_resource(resource: object, url: str) -> bool:
    """Whether clients that call `url` accept `resource` in the metadata.

    The TypeScript client rejects a resource whose path has a trailing slash that the path of `url` lacks.
    """
    url = re.split(r"[?#]", url)[0]
    if not is_same_audience(resource, url):
        return False
    return url.endswith("/") or not urlsplit(url).path or not str(resource).endswith("/")
