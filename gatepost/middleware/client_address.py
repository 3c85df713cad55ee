"""The address that a request is attributed to, also behind proxies."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import Any

MAX_ADDRESS_LENGTH = 64
MAX_PROXY_HOPS = 16
_IPV4_MAPPED = IPv6Network("::ffff:0:0/96")


class TrustedProxies:
    """The `trusted_proxies` setting: addresses or networks whose `X-Forwarded-For` header is trusted."""

    def __init__(self, entries: str | Iterable[str] = ()) -> None:
        self._networks = [_parse_network(entry) for entry in ([entries] if isinstance(entries, str) else entries)]
        self._classify_cached = lru_cache(maxsize=4096)(self._classify_address)
        # A peer on a Unix socket has no address. It is on this machine, so it is trusted where loopback is.
        self._trusts_unix_socket = self._classify_cached("127.0.0.1")[1] or self._classify_cached("::1")[1]

    def get_client_address(self, scope: Mapping[str, Any]) -> str | None:
        """The key for per-address limits: an IPv4 address, or an IPv6 /64 network. `None` if there is no peer address.

        It is the peer's or, if that is trusted, that of the rightmost untrusted entry of `X-Forwarded-For`.
        """
        peer = scope.get("client")
        if peer and peer[0]:
            key, is_trusted = self._classify_cached(peer[0])
            key = key or peer[0]
        else:
            key, is_trusted = None, self._trusts_unix_socket
        if not is_trusted:
            return key
        forwarded = b",".join(value for name, value in scope["headers"] if name == b"x-forwarded-for")
        for entry in reversed(forwarded.rsplit(b",", MAX_PROXY_HOPS)[-MAX_PROXY_HOPS:]):
            if not (entry := entry.strip()):
                continue
            if len(entry) > MAX_ADDRESS_LENGTH:
                break
            entry_key, is_trusted = self._classify_cached(entry.decode("latin-1"))
            key = entry_key or key  # a malformed entry is attributed to the proxy that forwarded it
            if not is_trusted:
                break
        return key

    def _classify_address(self, text: str) -> tuple[str | None, bool]:
        """The key of an address, and whether it is a trusted proxy."""
        address = _parse_address(text)
        if address is None:
            return None, False
        key = address if address.version == 4 else IPv6Network((int(address), 64), strict=False)
        return str(key), any(address in network for network in self._networks)


def _parse_address(text: str) -> IPv4Address | IPv6Address | None:
    """Some proxies append the port, as in `192.0.2.1:4711` or `[2001:db8::1]:4711`."""
    if text.startswith("["):
        text = text[1:].partition("]")[0]
    elif text.count(":") == 1:
        text = text.partition(":")[0]
    try:
        address = ip_address(text)
    except ValueError:
        return None
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


def _parse_network(entry: str) -> IPv4Network | IPv6Network:
    try:
        network = ip_network(str(entry).strip())
    except ValueError as error:
        raise ValueError(f"trusted_proxies takes IP addresses or networks such as 10.0.0.0/8: {error}") from None
    if isinstance(network, IPv6Network) and network.subnet_of(_IPV4_MAPPED):
        network = IPv4Network((int(network.network_address) & 0xFFFFFFFF, network.prefixlen - 96))
    if network.prefixlen == 0:
        raise ValueError(f"trusted_proxies entry {entry!r} lets any client choose its address; list only the proxies")
    return network
