"""Rate limits for each caller, and for each caller of one handler."""

import math
import time
from typing import TYPE_CHECKING

from gatepost.auth.identity import get_caller_key
from gatepost.middleware.client_address import TrustedProxies
from gatepost.protocol.errors import RATE_LIMITED, RequestRejectedError
from gatepost.providers.scope import RequestScope
from gatepost.storage.rate_counter import RateCounter, parse_rates

if TYPE_CHECKING:
    from limits import RateLimitItem


class RateLimiter:
    def __init__(self, caller_rate_limit: str | None, counter: RateCounter, trusted_proxies: TrustedProxies) -> None:
        self.caller_rates = parse_rates(caller_rate_limit)
        self._counter = counter
        self._trusted_proxies = trusted_proxies

    async def charge_call(self, scope: RequestScope, key: str, handler_rates: tuple[RateLimitItem, ...]) -> None:
        """Count a call of the handler `key`, or raise a 429. An anonymous caller is identified by their address."""
        caller = get_caller_key(scope.identity) or (self._get_client_address(scope),)
        # The handler's limits come first, so that the calls which they reject do not consume the caller's limit.
        for handler_key, rates in ((key, handler_rates), (None, self.caller_rates)):
            for rate in rates:
                if window_end := await self._counter.count_call(rate, (*caller, handler_key)):
                    seconds = max(1, math.ceil(window_end - time.time()))
                    limit = f"The rate limit of {rate}{f' for {handler_key!r}' if handler_key else ''} is exceeded"
                    raise RequestRejectedError(
                        RATE_LIMITED,
                        f"{limit}; try again in {seconds} s",
                        status=429,
                        retry_after=seconds,
                        is_per_caller=True,
                    )

    def _get_client_address(self, scope: RequestScope) -> str | None:
        return self._trusted_proxies.get_client_address(scope.http) if scope.http else None
