"""HTTP requests to an issuer, with limits on duration and response size."""

import asyncio
from typing import Any
from urllib.parse import urlsplit

import httpx2
from pydantic_core import from_json

from gatepost.utils.http_client import create_http_client
from gatepost.utils.urls import is_loopback

MAX_RESPONSE_BYTES = 1024 * 1024
FETCH_TIMEOUT = 4.0


class FetchError(Exception):
    """A request to an issuer failed, or its response is invalid. The message is for the log, not for clients."""

    def __init__(self, message: str, response: httpx2.Response | None = None) -> None:
        super().__init__(message)
        self.response = response


def check_url(setting: str, url: str) -> str:
    """Return `url`, or raise `ValueError` if it has credentials or would use plain HTTP outside loopback."""
    parts = urlsplit(url)
    if not parts.hostname or not (parts.scheme == "https" or (parts.scheme == "http" and is_loopback(parts.hostname))):
        raise ValueError(f"{setting} must be an https:// URL (http:// works on loopback only), got {url!r}")
    if parts.username or parts.password:
        raise ValueError(f"{setting} must not contain a user name or password")
    return url


async def get_json(url: str) -> dict[str, Any]:
    async with create_http_client(url) as client:
        return await fetch_json(client, url)


async def fetch_json(client: httpx2.AsyncClient, url: str, method: str = "GET", **options: Any) -> dict[str, Any]:
    """Return the JSON object at `url`. Redirects are not followed."""
    body = bytearray()
    try:
        async with asyncio.timeout(FETCH_TIMEOUT), client.stream(method, url, **options) as response:
            if response.status_code != 200:
                raise FetchError(f"{url} responded with status {response.status_code}", response)
            async for chunk in response.aiter_raw():
                body += chunk
                if len(body) > MAX_RESPONSE_BYTES:
                    raise FetchError(f"{url} sent more than {MAX_RESPONSE_BYTES} bytes", response)
    except (httpx2.HTTPError, httpx2.InvalidURL, TimeoutError) as error:
        raise FetchError(f"{url} could not be reached ({type(error).__name__})") from error
    try:
        document = from_json(body)
    except ValueError:
        document = None
    if not isinstance(document, dict):
        raise FetchError(f"{url} did not send a JSON object", response)
    return document


async def discover_issuer_metadata(issuer: str, required_field: str) -> dict[str, Any]:
    """Return the metadata of `issuer`, from the first well-known URL whose document has `required_field`."""
    parts = urlsplit(issuer)
    origin, path = f"{parts.scheme}://{parts.netloc}", parts.path.rstrip("/")
    urls = [
        f"{origin}/.well-known/oauth-authorization-server{path}",
        f"{origin}{path}/.well-known/openid-configuration",
        f"{origin}/.well-known/openid-configuration{path}",
        f"{origin}{path}/.well-known/oauth-authorization-server",
    ]
    errors = []
    for url in dict.fromkeys(urls):
        try:
            metadata = await get_json(url)
            if metadata.get("issuer") != issuer:
                raise ValueError(f"{url} names the issuer {metadata.get('issuer')!r}, not {issuer!r}")
            check_url(f"{required_field} in {url}", str(metadata.get(required_field)))
        except (FetchError, ValueError) as error:
            if isinstance(error, FetchError) and error.response is None:
                raise  # the other URLs are on the same host
            errors.append(str(error))
        else:
            return metadata
    raise FetchError("; ".join(errors))
