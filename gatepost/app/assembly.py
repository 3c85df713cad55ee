"""Building a server's parts from its settings."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from mcp.server.subscriptions import InMemorySubscriptionBus
from mcp_types import Icon, Implementation

from gatepost.app.application import HttpApp, build_access_policy, check_exposure
from gatepost.app.settings import Settings
from gatepost.app.transports.http import HttpEndpoint
from gatepost.app.transports.services import TransportServices
from gatepost.app.upstreams import GatewayDependencies, UpstreamLike
from gatepost.app.worker_group import WorkerGroup
from gatepost.auth.identity import parse_scopes
from gatepost.auth.verifier import NoAuth, Verifier, Verifiers
from gatepost.dispatch.admission import InFlightLimits
from gatepost.dispatch.dispatcher import Dispatcher
from gatepost.dispatch.errors import ErrorHandler
from gatepost.dispatch.event_bus import SharedEventBus
from gatepost.dispatch.handshake import HandshakeServer
from gatepost.dispatch.rate_limits import RateLimiter
from gatepost.dispatch.sessions import Sessions
from gatepost.dispatch.subscriptions import Subscriptions
from gatepost.handlers.base import ItemHandler
from gatepost.handlers.catalog import Catalog
from gatepost.handlers.list_cache import ListCache
from gatepost.handlers.local import create_local_handler
from gatepost.middleware.access_policy import AccessPolicy, ServerAuth
from gatepost.middleware.address import Address
from gatepost.middleware.server_runtime import ServerRuntime
from gatepost.middleware.signals import create_shutdown_hook
from gatepost.protocol.request_state import RequestStateCodec
from gatepost.protocol.results import ResultSerializer
from gatepost.providers.definition import Provider, lifespan
from gatepost.storage.backends import Storage, create_storage
from gatepost.telemetry.observer import Observer

_IDENTITY_FEATURES = "scopes=, allow= or token exchange"


class ServerCore:
    """The parts behind a `Server`. This is the internal interface for the command line; it is not public."""

    def __init__(
        self,
        name: str,
        definitions: Mapping[str, Iterable[Callable[..., Any]]],
        providers: Iterable[Provider[Any]],
        upstreams: Sequence[UpstreamLike],
        auth: Verifiers | NoAuth | None,
        icons: list[Icon] | None,
        on_error: ErrorHandler,
        settings: Settings,
    ) -> None:
        """`definitions` are by kind: `tool`, `resource` and `prompt`."""
        self.settings = settings
        address = Address(settings["url"], settings["path"], settings["allowed_hosts"])
        policy = build_access_policy(auth, address, settings, local_only=auth is None)
        info: dict[str, Any] = {
            "name": name,
            "version": settings["version"],
            "title": settings["title"],
            "icons": icons,
        }
        server_info = Implementation(**info).model_dump(mode="json", by_alias=True, exclude_none=True)
        self._serializer = serializer = ResultSerializer(server_info, is_public=policy.authorizer is None)
        self.catalog = catalog = Catalog(policy.authorizer, settings["ignore_arguments"])
        self.observer = Observer(settings["metrics"])
        self.limits = InFlightLimits(settings["max_in_flight"], settings["max_in_flight_bytes"])

        self._storage = storage = create_server_storage(name, settings)
        self.has_store = not storage.has_memory_claims
        """Whether `store`, `redis_url` or `data_directory` is set."""
        keys, namespace = list(settings["secret_key"]), _get_namespace(name, settings)
        self._state_codec = RequestStateCodec(keys, namespace, has_store=self.has_store)
        sessions = Sessions(storage.message_bus, storage.sessions)
        self.subscriptions = subscriptions = self._create_subscriptions(storage)
        description = {**info, "instructions": settings["instructions"]}
        dispatcher = Dispatcher(
            catalog,
            ListCache(catalog, serializer, settings["page_size"], settings["cache_ttl"]),
            HandshakeServer(description, serializer, sessions, subscriptions, settings["cache_ttl"]),
            serializer,
            sessions,
            self._state_codec,
            storage.claims,
            RateLimiter(settings["rate_limit"], storage.rate_counter, policy.trusted_proxies),
            subscriptions,
            on_error,
            settings["timeout"],
        )

        lifespan_values = [create_storage_lifespan(storage)]
        if upstreams:
            dependencies = GatewayDependencies(
                catalog, subscriptions, storage.message_bus, serializer, settings["timeout"]
            )
            lifespan_values.append(lifespan(upstreams[0].create_manager(upstreams, dependencies).run, name="upstreams"))
        self.runtime: ServerRuntime = ServerRuntime(
            [*lifespan_values, create_shutdown_hook(lambda: self.runtime), *providers],
            policy,
            subscriptions.publish_after_commit if subscriptions else None,
            teardown_timeout=settings["teardown_timeout"],
            drain_timeout=settings["drain_timeout"],
            max_threads=settings["max_threads"],
            before_start=lambda: check_exposure(self.auth, self.http_app.address),
            on_drain=subscriptions.end_streams if subscriptions else lambda: None,
        )
        self.services = TransportServices(self.runtime, dispatcher, sessions, subscriptions, self.limits, self.observer)
        self._endpoint = HttpEndpoint(self.services, settings)
        self._apply_policy(auth, policy)

        self._decorated: dict[ItemHandler, Callable[..., Any]] = {}
        for kind, functions in definitions.items():
            for function in functions:
                self.add_definition(function, kind)
        self.all_scopes = parse_scopes(
            chain(
                settings["scopes"],
                settings["request_scopes"],
                settings["implied_scopes"],
                *(upstream.all_scopes for upstream in upstreams),
                *(handler.scopes for handler in catalog.local),
            )
        )
        """Every scope that the server names."""
        if self.all_scopes or any(upstream.needs_token for upstream in upstreams):
            self._require_authentication("the server or an upstream")

    def add_definition(self, decorated: Callable[..., Any], kind: str | None = None) -> ItemHandler:
        handler = create_local_handler(decorated, kind, self._serializer, tuple(self.settings["ignore_arguments"]))
        if handler.scopes or handler.allow:
            self._require_authentication(repr(handler.name))
        self.catalog.local.add(handler)
        self._decorated[handler] = decorated
        return handler

    def remove_definition(self, decorated: Callable[..., Any]) -> ItemHandler:
        for handler, registered in self._decorated.items():
            if registered == decorated:
                self.catalog.local.remove(handler)
                del self._decorated[handler]
                return handler
        raise ValueError(f"{decorated!r} is not registered with this server")

    def replace_verifier(self, verifier: Verifier, address: Address) -> None:
        """Serve on loopback only, at `address`, with `verifier` as `auth`. For `gatepost serve --dev-auth`."""
        policy = build_access_policy(verifier, address, self.settings, local_only=True)
        self.runtime.access_policy, self.catalog.authorizer = policy, policy.authorizer
        self._serializer.is_public = False
        self._apply_policy(verifier, policy)

    def join_worker_group(self, group: WorkerGroup) -> None:
        """Make this server one of several workers. For `gatepost serve --workers`, before the server starts."""
        self._storage.join_workers(group.directory)
        if not self.settings["secret_key"]:
            self._state_codec.set_keys([group.secret_key])

    def _apply_policy(self, auth: Verifiers | NoAuth | None, policy: AccessPolicy) -> None:
        self.authorizer = policy.authorizer
        self.auth = auth if policy.authorizer is None else ServerAuth(policy.authorizer, policy)
        self.http_app: HttpApp = HttpApp(self._endpoint, self.runtime, policy, self.observer.record_rejection)

    def _require_authentication(self, owner: str) -> None:
        if self.authorizer is None:
            raise ValueError(f"Without auth= no caller has an identity, so {owner} cannot use {_IDENTITY_FEATURES}")

    def _create_subscriptions(self, storage: Storage) -> Subscriptions | None:
        bus = self.settings["subscriptions"]
        if bus is False:
            return None
        if bus is True:
            bus = SharedEventBus(storage.message_bus) if self.settings["redis_url"] else InMemorySubscriptionBus()
        return Subscriptions(bus, storage.message_bus, storage.sessions, self.catalog, lambda: self.runtime.is_draining)


def create_server_storage(name: str, settings: Settings) -> Storage:
    return create_storage(
        _get_namespace(name, settings),
        store=settings["store"],
        redis_url=settings["redis_url"],
        data_directory=Path(directory) if (directory := settings["data_directory"]) else None,
        secret_keys=tuple(settings["secret_key"]),
    )


def create_storage_lifespan(storage: Storage) -> Provider[Any]:
    return lifespan(storage.run, name="storage")


def _get_namespace(name: str, settings: Settings) -> str:
    """Replicas of one server have the same namespace, and other servers a different one."""
    return f"{name} {settings['url']}"
