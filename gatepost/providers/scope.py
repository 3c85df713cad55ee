"""The request scope: resolves each provider at most once, and tears providers down when the request ends."""

import asyncio
import logging
import sys
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, Self

from gatepost.auth.identity import Identity
from gatepost.providers.awaitables import shield_if_shared
from gatepost.providers.client_channel import NULL_CHANNEL, NullClientChannel
from gatepost.providers.context import RequestContext
from gatepost.providers.definition import Bindings, Provider
from gatepost.providers.errors import MissingProviderError, RequestCancelled
from gatepost.providers.outcome import SUCCESS, Outcome, log_teardown_errors
from gatepost.providers.request import RequestInfo
from gatepost.providers.resolution import Resolution
from gatepost.providers.runner import CancellableRunner
from gatepost.providers.signal import CancelSignal
from gatepost.providers.teardown import TEARDOWN_GRACE_PERIOD, TEARDOWN_TIMEOUT, Teardown, run_setup, run_teardown
from gatepost.providers.thread_limiter import ThreadLimiter
from gatepost.telemetry.observer import Observer
from gatepost.utils.cancellation import CancellationShield, wake_waiter
from gatepost.utils.exceptions import convert_to_exception
from gatepost.utils.frozen import FrozenDict

logger = logging.getLogger("gatepost")
_GENERATOR_TYPES = (AsyncGeneratorType, GeneratorType)
NO_HTTP_SCOPE = FrozenDict()
MAX_EAGER_START_DEPTH = 16
"""The limit on nested eager task starts. Without it, a long dependency chain would overflow the stack."""


@dataclass(frozen=True, slots=True)
class ScopeEnvironment:
    """The collaborators that all request scopes of one runtime share."""

    bindings: Bindings
    resolve_lifespan_value: Callable[[Provider[Any]], Awaitable[Any]] | None = None
    """`None` for the scope that holds the `@lifespan` values itself."""
    teardown_timeout: float = TEARDOWN_TIMEOUT
    thread_limiter: ThreadLimiter = field(default_factory=ThreadLimiter)
    on_exit: Callable[[RequestScope], None] = lambda scope: None


class RequestScope(CancellableRunner):
    """The state behind a `Context`.

    Inside `async with`, call `run` and then `close`, which commits. Exiting the block without `close` rolls back.
    """

    # A marker, since `isinstance` fails for an instance from a second imported copy of the package.
    gatepost_scope = True

    # More attributes than an instance's inline dict holds.
    __slots__ = (
        "_create_request_info",
        "_default_channel",
        "_eager_start_depth",
        "_request",
        "_resolutions",
        "_setup_tasks",
        "_teardown",
        "_watched_futures",
        "allows_generators",
        "channel",
        "environment",
        "handler_name",
        "has_provider_error",
        "http",
        "identity",
        "is_cancelled",
        "observer",
    )

    def __init__(
        self,
        environment: ScopeEnvironment,
        identity: Identity | None = None,
        http: Mapping[str, Any] = NO_HTTP_SCOPE,
        observer: Observer | None = None,
        channel: NullClientChannel = NULL_CHANNEL,
        create_request_info: Callable[[], RequestInfo] = RequestInfo,
        signal: CancelSignal | None = None,
    ) -> None:
        """`http` is the request's ASGI scope, which only higher layers read."""
        CancellableRunner.__init__(self, signal or CancelSignal())
        self.environment, self.identity, self.http, self.observer = environment, identity, http, observer
        self.channel = self._default_channel = channel
        self._create_request_info = create_request_info
        self.handler_name: str | None = None
        self.allows_generators = True
        """False where nothing will call `close`, so that a generator provider would never be torn down."""
        self.is_cancelled = False
        """Whether the request was cancelled, and not aborted, before `close`. Such a request gets no reply."""
        self.has_provider_error = False
        self._request: RequestInfo | None = None
        self._eager_start_depth = 0
        self._teardown: Teardown | None = None
        self._watched_futures: tuple[asyncio.Future[Any], ...] = ()
        self._resolutions: dict[object, Resolution] = {}
        self._setup_tasks: dict[Any, Resolution] = {}  # by task

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: object, error: object, traceback: object) -> None:
        try:
            if not (self.has_ended or self.try_close_synchronously()):
                await self.close(RequestCancelled())
        finally:
            self.environment.on_exit(self)

    def bind_call(self, channel: NullClientChannel, create_request_info: Callable[[], RequestInfo]) -> None:
        """Attach the MCP request. HTTP opens the scope before it reads the body, so that shutdown can cancel that."""
        self.channel, self._create_request_info = channel, create_request_info

    @property
    def request(self) -> RequestInfo:
        if self._request is None:
            self._request = self._create_request_info()
        return self._request

    @property
    def may_have_committed(self) -> bool:
        """Whether any provider's commit completed or timed out, even if a later teardown failed."""
        return self._teardown is not None and self._teardown.may_have_committed

    @property
    def resolution_count(self) -> int:
        """The number of providers that have started."""
        return len(self._resolutions)

    @property
    def has_teardown(self) -> bool:
        """Whether a generator provider was set up, so that a failure has something to roll back."""
        return self._teardown is not None

    @property
    def is_closed(self) -> bool:
        """Whether the request has ended and its teardown is complete."""
        return self.has_ended and not self._resolutions

    # Resolution

    async def resolve(self, provider: Provider[Any], owner: Resolution | None = None) -> Any:
        """Return the value of `provider`. `owner` is the resolution whose `ctx` was used, if any."""
        signal = self.signal
        if self.has_ended or signal._cancelled:
            self._check_access(owner)
        if (loop := asyncio.get_running_loop()) is not self._loop:
            self._attach_to_loop()
        # The current task identifies the reader even if a resolver uses another resolver's `ctx`.
        reader = self._setup_tasks.get(asyncio.current_task(), owner)
        resolution = self._resolutions.get(provider._definition)
        if resolution is None:
            binding = self.environment.bindings.get(provider._definition)
            if binding is None:
                raise MissingProviderError(self._format_missing_provider(provider))
            if binding.is_lifespan and (resolve_lifespan_value := self.environment.resolve_lifespan_value):
                return await resolve_lifespan_value(binding)
            if self.has_ended:
                raise RuntimeError(f"Provider {binding.name!r} cannot start during teardown; use it before `yield`")
            resolution = self._resolutions[binding._definition] = Resolution(binding.name, reader)
            if self.observer is None or not self.observer.is_timing_steps:
                self._start(binding, resolution, loop)
            else:
                with self.observer.start_step("provider", binding.name) as resolution.step:
                    self._start(binding, resolution, loop)
            resolution.started_by = None
        elif reader is not None and not resolution.is_done:
            resolution.check_cycle(reader)
        if not resolution.is_done:
            await resolution.wait(reader, loop)
        if self.has_ended or signal._cancelled:
            self._check_access(owner)
        if resolution.error is not None:
            raise resolution.error
        return resolution.value

    def get_resolved_value[T](self, provider: Provider[T]) -> T:
        """Return the value of a provider that is already resolved."""
        if provider._definition not in self._resolutions:
            raise MissingProviderError(self._format_missing_provider(provider))
        value: T = self._resolutions[provider._definition].value
        return value

    def _format_missing_provider(self, provider: Provider[Any]) -> str:
        if self.environment.resolve_lifespan_value is None and not provider.is_lifespan:
            return f"Provider {provider.name!r} is per-request; only @lifespan values are available here"
        return f"Provider {provider.name!r} is not registered; add it to providers=[...]"

    def _check_access(self, owner: Resolution | None) -> None:
        if owner is not None and self._teardown is not None and owner is self._teardown.current:
            return  # teardown is not cancellable, and may use providers that are still open
        if resolution := self._setup_tasks.get(asyncio.current_task()):
            # The exception below stops the resolver; `task.cancel()` would then interrupt its cleanup.
            resolution.is_interruptible = False
        self.signal.raise_if_cancelled()
        if self.has_ended:
            raise RuntimeError("The request has ended, so its providers are no longer available")

    def _start(self, binding: Provider[Any], resolution: Resolution, loop: asyncio.AbstractEventLoop) -> None:
        try:
            resolver_result = (
                binding._resolver(RequestContext(self, resolution)) if binding._takes_context else binding._resolver()
            )
        except BaseException as error:
            self.has_provider_error = True
            return resolution.set_outcome(error=convert_to_exception(error, f"Provider {binding.name!r}"))
        is_awaitable = type(resolver_result) is CoroutineType
        if not is_awaitable and hasattr(type(resolver_result), "__await__"):
            # A lifespan value's task runs in the background; awaiting it would block startup.
            is_awaitable = not (binding.is_lifespan and isinstance(resolver_result, asyncio.Task))
            if is_awaitable and isinstance(resolver_result, asyncio.Future):
                baseline = object()  # has only the references that a local variable has
                resolver_result = shield_if_shared(
                    reference_count=sys.getrefcount(resolver_result) - sys.getrefcount(baseline), future=resolver_result
                )
        if is_awaitable or (self.allows_generators and type(resolver_result) in _GENERATOR_TYPES):
            # The first resolver is not eager: under load, batching requests by loop iteration costs less CPU.
            is_eager = len(self._resolutions) > 1 and self._eager_start_depth < MAX_EAGER_START_DEPTH
            self._eager_start_depth += 1
            try:
                task = loop.create_task(self._run_resolver(resolution, resolver_result), eager_start=is_eager)
            finally:
                self._eager_start_depth -= 1
            if not resolution.is_done:  # a task that has not started has not registered itself
                self._setup_tasks[task] = resolution
        elif type(resolver_result) in _GENERATOR_TYPES:
            message = f"Provider {binding.name!r} is a generator and needs teardown: use `async with tool_context(...)`"
            resolution.set_outcome(error=RuntimeError(message))
        else:
            resolution.set_outcome(resolver_result)

    async def _run_resolver(self, resolution: Resolution, resolver_result: Any) -> BaseException | None:
        """Run setup and teardown in the resolver's own task, and return the teardown's error."""
        is_generator, task = type(resolver_result) in _GENERATOR_TYPES, asyncio.current_task()
        self._setup_tasks[task] = resolution
        try:
            if self.has_ended or self.signal._cancelled:
                if type(resolver_result) is CoroutineType:
                    resolver_result.close()
                elif isinstance(resolver_result, asyncio.Future) and resolver_result.cancel():
                    await resolver_result  # its cleanup precedes the teardown of the providers that it uses
                raise RequestCancelled(self.signal.reason)
            resolution.is_interruptible = True
            resolution.set_outcome(
                await (run_setup(resolution.name, resolver_result) if is_generator else resolver_result)
            )
            if not is_generator:
                return None
            if self.has_ended:  # no reader received the value, so roll it back
                teardown_error = await run_teardown(
                    resolution.name, resolver_result, RequestCancelled(self.signal.reason)
                )
                log_teardown_errors([] if teardown_error is None else [teardown_error])
                return None
        except asyncio.CancelledError:
            resolution.set_outcome(error=RuntimeError(f"The resolver of provider {resolution.name!r} was cancelled"))
            return None
        except BaseException as error:
            self.has_provider_error = True
            resolution.set_outcome(error=convert_to_exception(error, f"Provider {resolution.name!r}"))
            return None
        finally:
            del self._setup_tasks[task]
        self.start_timers()  # a disconnect must now be detected before the commit
        self._teardown = self._teardown or Teardown()
        return await self._teardown.hold_open(resolution, resolver_result, self.abort)

    # Cancellation

    async def wait[T](self, future: asyncio.Future[T]) -> T:
        """Await `future` from any task, or raise if the request is cancelled or ends first."""
        self._watched_futures += (future,)
        if self.was_interrupted or self.has_ended:
            self.check_open()
        result = await future
        self.check_open()
        return result

    def check_open(self) -> None:
        self._check_access(None)

    def _interrupt(self) -> None:
        super()._interrupt()
        self._stop_resolvers()

    def _stop_resolvers(self) -> None:
        for task, resolution in self._setup_tasks.items():
            if resolution.is_interruptible:
                resolution.is_interruptible = False
                task.cancel()
        for resolution in self._setup_tasks.values():
            resolution.wake_readers()
        for future in self._watched_futures:
            wake_waiter(future)

    # Closing

    def try_close_synchronously(self) -> bool:
        """Fast path of `close` for a success with nothing to tear down. If it returns `False`, call `close`."""
        if self._teardown or self._setup_tasks or self._watched_futures or self.signal._cancelled:
            return False
        self.has_ended, self.on_long_running, self.channel = True, None, self._default_channel
        self.signal._listeners.pop(self._on_cancel, None)
        self._resolutions.clear()
        return True

    async def close(self, failure: BaseException | None = None) -> Outcome:
        """End the request and tear down its providers, shielded from cancellation. A second call does nothing."""
        if self.has_ended:
            return SUCCESS
        self.has_ended, self._running_task, self._cancel_scope = True, None, None
        self.signal._remove_listener(self._on_cancel)
        if isinstance(failure, asyncio.CancelledError):
            self.signal.cancel("The server cancelled the request")
        self.is_cancelled = self.signal.cancelled and self._abort_cause is None
        is_failure_known = failure is not None or self.is_cancelled
        if self.signal.cancelled:
            failure = RequestCancelled(self.signal.reason)
        teardown_errors: list[BaseException] = []
        try:
            if self._setup_tasks or self._teardown or self._watched_futures:
                with CancellationShield() as shield:
                    teardown_errors = await self._tear_down(shield, failure)
        finally:
            self._resolutions.clear()
            self.on_long_running, self.channel = None, self._default_channel
        return Outcome(self._abort_cause or failure, tuple(teardown_errors), is_failure_known)

    async def _tear_down(self, shield: CancellationShield, failure: BaseException | None) -> list[BaseException]:
        deadline = asyncio.get_running_loop().time() + self.environment.teardown_timeout
        self._stop_resolvers()
        if not await shield.wait(list(self._setup_tasks), self.environment.teardown_timeout):
            for task, resolution in self._setup_tasks.items():
                logger.warning("Provider %r continued its setup after it was cancelled", resolution.name)
                task.cancel()
            await shield.wait(list(self._setup_tasks), TEARDOWN_GRACE_PERIOD)
        if self._teardown is None:
            return []
        return await self._teardown.tear_down_all(
            shield, failure, deadline, is_independent=self.environment.resolve_lifespan_value is None
        )
