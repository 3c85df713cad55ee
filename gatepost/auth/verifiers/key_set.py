"""An issuer's signing keys: fetched on demand, refreshed periodically, and retained during an outage."""

import asyncio
import logging
import math
import time
import warnings
from dataclasses import dataclass, field
from typing import Any

from joserfc import jwk

from gatepost.auth.errors import AuthError
from gatepost.auth.fetch import FETCH_TIMEOUT, FetchError, discover_issuer_metadata, get_json
from gatepost.utils.single_flight import SingleFlight

logger = logging.getLogger("gatepost")

KEY_TTL = 300.0
OUTAGE_GRACE_PERIOD = 3600.0
REFRESH_INTERVAL = 5.0
"""The minimum number of seconds between fetches that unknown key IDs or an outage cause."""
RETRY_INTERVAL = 1.0
"""The minimum number of seconds between fetches while there are no usable keys."""

_KEY_TYPES = {"RS": "RSA", "PS": "RSA", "ES": "EC", "Ed": "OKP"}


@dataclass(frozen=True)
class PublicKey:
    jwk_dict: dict[str, Any]
    key: jwk.Key = field(compare=False)

    def matches_header(self, key_id: str | None, algorithm: str) -> bool:
        has_key_id = key_id is None or self.jwk_dict.get("kid") == key_id
        return has_key_id and self.jwk_dict["kty"] == _KEY_TYPES[algorithm[:2]]


class KeySet:
    def __init__(self, issuer: str, url: str | None) -> None:
        self._issuer = issuer
        self._url = url
        self._keys: list[PublicKey] = []
        self._fetches: SingleFlight[None, None] = SingleFlight()
        self._is_failing = False
        self._fetched_at = self._attempted_at = self._key_missed_at = -math.inf
        self.generation = 0
        """Incremented when a key is withdrawn, which invalidates all cached verifications."""

    def is_fresh(self) -> bool:
        return time.monotonic() - self._fetched_at < KEY_TTL

    async def ensure_keys(self) -> bool:
        """Ensure that usable keys are loaded, or raise `AuthError`. Return whether this call awaited a fetch."""
        now = time.monotonic()
        age = now - self._fetched_at
        is_usable = age < KEY_TTL + OUTAGE_GRACE_PERIOD
        if age >= KEY_TTL and now - self._attempted_at >= (REFRESH_INTERVAL if is_usable else RETRY_INTERVAL):
            self._start_fetch()
        # Callers do not wait for a routine refresh, nor for an issuer that is known to be down.
        if is_usable and (age < 2 * KEY_TTL or self._is_failing):
            return False
        await self._await_fetch()
        if time.monotonic() - self._fetched_at >= KEY_TTL + OUTAGE_GRACE_PERIOD:
            raise _create_unavailable_error()
        return True

    async def find_keys(self, key_id: str | None, algorithm: str) -> list[jwk.Key]:
        """The keys that may have signed a token with this header."""
        just_fetched = await self.ensure_keys()
        if not (keys := self._get_matching_keys(key_id, algorithm)) and not just_fetched:
            if time.monotonic() - self._key_missed_at >= REFRESH_INTERVAL:
                self._key_missed_at = time.monotonic()
                self._start_fetch()
            await self._await_fetch()
            keys = self._get_matching_keys(key_id, algorithm)
        if keys:
            return keys
        if self._is_failing:
            raise _create_unavailable_error()
        raise AuthError("The token is signed with a key that is not in its issuer's key set")

    def _get_matching_keys(self, key_id: str | None, algorithm: str) -> list[jwk.Key]:
        return [public_key.key for public_key in self._keys if public_key.matches_header(key_id, algorithm)]

    def _start_fetch(self) -> None:
        if self._fetches.get_task(None) is None:
            self._attempted_at = time.monotonic()
            self._fetches.start(None, self._refresh_keys)

    async def _await_fetch(self) -> None:
        if task := self._fetches.get_task(None):
            await asyncio.wait([task])  # unlike `await task`, this does not propagate the caller's cancellation

    async def _refresh_keys(self) -> None:
        try:
            async with asyncio.timeout(FETCH_TIMEOUT):
                url = self._url or (await discover_issuer_metadata(self._issuer, "jwks_uri"))["jwks_uri"]
                keys = parse_signing_keys(await get_json(url))
        except (FetchError, TimeoutError) as error:
            if not self._is_failing:
                logger.warning("Cannot fetch the keys of %s: %s", self._issuer, str(error) or "timed out")
            self._is_failing = True
            return
        if not keys:
            logger.warning("%s publishes no key that can verify a signature", self._issuer)
        if any(old_key not in keys for old_key in self._keys):
            self.generation += 1
        self._keys, self._fetched_at, self._is_failing = keys, time.monotonic(), False


def parse_signing_keys(document: dict[str, Any]) -> list[PublicKey]:
    """The signing keys of a JWKS. One that is malformed, weak, symmetric or for encryption is skipped."""
    if not isinstance(document.get("keys"), list):
        raise FetchError("the key set has no list of keys")
    keys = []
    for jwk_dict in document["keys"]:
        try:
            if jwk_dict["kty"] in _KEY_TYPES.values() and jwk_dict.get("use", "sig") == "sig":
                with warnings.catch_warnings(action="ignore"):
                    key = jwk.import_key(jwk_dict)
                if not isinstance(key, jwk.RSAKey) or key.public_key.key_size >= 2048:
                    keys.append(PublicKey(jwk_dict, key))
        except Exception as error:  # joserfc raises many exception types for a malformed key
            logger.debug("Skipped an unusable key: %s", type(error).__name__)
    return keys


def _create_unavailable_error() -> AuthError:
    return AuthError.unavailable("The issuer's keys are temporarily unavailable")
