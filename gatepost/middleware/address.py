"""A server's resource URL, its metadata URL, and the request paths that match them."""

import re
from collections.abc import Iterable
from urllib.parse import quote, unquote, urlsplit

from starlette.types import Scope

from gatepost.utils.sequences import to_list
from gatepost.utils.urls import DEFAULT_PORTS, is_loopback

RESOURCE_METADATA_PATH = "/.well-known/oauth-protected-resource"
DEFAULT_PATH = "/mcp"
_HOST_PATTERN = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::(\d{1,5}))?", re.ASCII)


def split_host(host: str) -> tuple[str | None, str | None]:
    """Return the name and the port of a Host header. Both are `None` if it is malformed."""
    match = _HOST_PATTERN.fullmatch(host.strip().lower())
    return (match[1] or match[2], match[3]) if match else (None, None)


class Address:
    def __init__(self, url: str | None, path: str | None = None, allowed_hosts: Iterable[str] = ()) -> None:
        self.url = url and url.strip()
        self.path = ("/" + (DEFAULT_PATH if path is None else path).strip(" /")).rstrip("/")
        self._always_matches_path = path is not None or url is None
        self.allowed_hosts = to_list(allowed_hosts)
        self._hosts = {_parse_allowed_host(host) for host in self.allowed_hosts}
        self.origin: str | None = None
        self.is_public = False
        self.url_path: str | None = None
        if self.url is not None:
            parts = urlsplit(self.url)
            if parts.scheme not in ("http", "https") or not split_host(parts.netloc)[0]:
                raise ValueError(f"url must be the endpoint's full URL, such as https://example.com/mcp, got {url!r}")
            if not re.fullmatch(r"[!$-;=@-\[\]-~]+", self.url):
                raise ValueError(f"url must be percent-encoded, with no query or fragment, got {url!r}")
            self.origin = f"{parts.scheme}://{parts.netloc}"
            self.is_public = not is_loopback(parts.hostname)
            self.url_path = unquote(parts.path).rstrip("/")
            self._hosts.add((parts.hostname, None))
        paths = (self.path, self.path if self.url_path is None else self.url_path)
        self.path_suffixes = tuple({path.rpartition("/")[2] + slash for path in paths for slash in ("", "/")})
        """Every path of the endpoint ends with one of these."""

    def allows_host(self, host: str) -> bool:
        """Whether a Host header is loopback, `url`'s, or in `allowed_hosts`."""
        name, port = split_host(host)
        return is_loopback(name) or (name, None) in self._hosts or (name, port) in self._hosts

    def allows_all_hosts(self, allowed_hosts: Iterable[str]) -> bool:
        """Whether every Host that matches `allowed_hosts` is allowed."""
        return all(
            is_loopback(name) or not self._hosts.isdisjoint([(name, None), (name, port)])
            for name, port in map(_parse_allowed_host, allowed_hosts)
        )

    def get_resource_url(self, scope: Scope) -> str:
        """Return the resource URL, which is the expected audience of tokens."""
        return self.url or self._get_request_origin(scope) + quote(self._get_public_path(*_split_request_path(scope)))

    def get_metadata_url(self, scope: Scope) -> str:
        """Return the metadata URL. It shares the endpoint's prefix, the only one that a mount or proxy may forward."""
        path = self._get_metadata_path(*_split_request_path(scope))
        return (self.origin or self._get_request_origin(scope)) + quote(path)

    def is_endpoint(self, scope: Scope, has_host_app: bool = False) -> bool:
        """Whether the request is for the MCP endpoint. With `has_host_app`, fewer paths match."""
        root, subpath = _split_request_path(scope)
        if self.url_path in (root + subpath, subpath):
            return True
        if subpath == self.path:
            return self._always_matches_path or not has_host_app
        return not subpath and not has_host_app and self._is_mount_the_endpoint(root, subpath)

    def is_metadata(self, scope: Scope, has_host_app: bool = False) -> bool:
        if RESOURCE_METADATA_PATH not in scope["path"]:
            return False
        root, subpath = _split_request_path(scope)
        metadata_path = self._get_metadata_path(root, subpath)
        if {root + subpath, subpath} & {metadata_path, RESOURCE_METADATA_PATH + self._get_public_path(root, subpath)}:
            return True
        return (self._always_matches_path or not has_host_app) and subpath in (
            metadata_path[metadata_path.index(RESOURCE_METADATA_PATH) :],
            RESOURCE_METADATA_PATH + self.path,
            RESOURCE_METADATA_PATH if self.url is None or not has_host_app else None,
        )

    def _is_mount_the_endpoint(self, root: str, subpath: str) -> bool:
        """A server mounted at `/mcp` has its endpoint there, except for a request that names `/mcp/mcp`."""
        return (
            bool(self.path)
            and root.endswith(self.path)
            and subpath not in (self.path, RESOURCE_METADATA_PATH + self.path)
        )

    def _get_public_path(self, root: str, subpath: str) -> str:
        if self.url_path is not None:
            return self.url_path
        return root if self._is_mount_the_endpoint(root, subpath) else root + self.path

    def _get_metadata_path(self, root: str, subpath: str) -> str:
        public_path = self._get_public_path(root, subpath)
        prefix = (
            public_path.removesuffix(self.path) if public_path.endswith(self.path) else public_path.rpartition("/")[0]
        )
        if (public_path + "/").startswith(root + "/"):
            prefix = max(prefix, root, key=len)
        elif public_path.endswith(root) and self._is_mount_the_endpoint(root, subpath):
            prefix = public_path  # a proxy strips what precedes the mount
        return prefix + RESOURCE_METADATA_PATH + public_path[len(prefix) :]

    def _get_request_origin(self, scope: Scope) -> str:
        host = dict(scope["headers"]).get(b"host", b"").decode("latin-1")
        name, port = split_host(host) if self.allows_host(host) else ("127.0.0.1", None)
        scheme = scope.get("scheme", "http").replace("ws", "http")
        if is_loopback(name) and scope.get("server"):
            # The socket's port, not the header's: a token for another local server must be rejected.
            port = scope["server"][1]
        name = f"[{name}]" if ":" in str(name) else name
        is_default = port is None or int(port) == DEFAULT_PORTS.get(scheme)
        return f"{scheme}://{name}" if is_default else f"{scheme}://{name}:{port}"


def _parse_allowed_host(host: str) -> tuple[str | None, str | None]:
    name, port = split_host(host.strip().removesuffix(":*"))
    if name is None:
        raise ValueError(f"allowed_hosts takes names such as example.com or example.com:8443, got {host!r}")
    return name, port


def _split_request_path(scope: Scope) -> tuple[str, str]:
    """Return the mount path and the path below it. Only some ASGI servers include the mount path in `path`."""
    root, path = scope.get("root_path", "").rstrip("/"), scope["path"].rstrip("/")
    return root, path[len(root) :] if root and (path + "/").startswith(root + "/") else path
