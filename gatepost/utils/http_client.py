"""The client for all outgoing HTTP requests."""

from typing import Any
from urllib.parse import urlsplit

import httpx2

from gatepost.utils.urls import is_loopback


def create_http_client(url: str, **options: Any) -> httpx2.AsyncClient:
    """Return a client for the host of `url` only. `options` are passed to `httpx2.AsyncClient`."""
    parsed_url = urlsplit(url)  # unlike `httpx2.URL`, it leaves an invalid port for the request to report
    return httpx2.AsyncClient(
        # Without compression, a limit on the response size also bounds memory.
        headers={"accept": "application/json", "accept-encoding": "identity"},
        verify=parsed_url.scheme == "https",  # loading the trust store is slow, and plain HTTP does not need it
        trust_env=not is_loopback(parsed_url.hostname),  # a proxy cannot reach this machine's loopback interface
        **options,
    )
