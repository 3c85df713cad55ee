"""Facts about hosts and URL schemes."""

from functools import lru_cache
from ipaddress import ip_address

DEFAULT_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443, "ftp": 21}


@lru_cache(maxsize=256)
def is_loopback(host: str | None) -> bool:
    """Whether a bare host name or address, with no port or brackets, is loopback."""
    host = (host or "").lower()
    try:
        return ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost"
