"""The record format: a version, then the value encrypted and bound to its key."""

import base64
import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from gatepost.storage.store import Store, StoreError, UnreadableRecordError
from gatepost.utils.encoding import decode_base64url

VERSION_PREFIX = "v1."
ENCRYPTED_PREFIX = f"{VERSION_PREFIX}aes256gcm."
PLAINTEXT_PREFIX = f"{VERSION_PREFIX}plain."
NONCE_SIZE = 12


class RecordStore:
    """A `Store` that keeps each value in `backend` as a record, under `key_prefix` followed by its key.

    Args:
        secret_keys: The first encrypts, and all decrypt.
        load_secret_key: Supplies the secret key if `secret_keys` is empty. Without either, records are plaintext.
        unavailable_reason: Why the configuration does not allow records. Every operation raises it as `StoreError`.
    """

    def __init__(
        self,
        backend: Store,
        key_prefix: str,
        secret_keys: Sequence[str],
        load_secret_key: Callable[[], Awaitable[str]] | None = None,
        unavailable_reason: str | None = None,
    ) -> None:
        self._backend, self._key_prefix, self._load_secret_key = backend, key_prefix, load_secret_key
        self._ciphers = [_create_cipher(secret_key) for secret_key in secret_keys]
        self.unavailable_reason = unavailable_reason

    async def get(self, key: object, /) -> str | None:
        return (await self._read_record(f"{self._key_prefix}{key}"))[1]

    async def compare_and_set(self, key: object, expected: str | None, value: str | None, ttl: int | None, /) -> bool:
        if value is not None and ttl is not None and (not isinstance(ttl, int) or ttl < 1):
            raise ValueError(f"ttl must be an integer >= 1 or None, got {ttl!r}")
        key = f"{self._key_prefix}{key}"
        while True:  # repeats after a concurrent write, whose value may still equal `expected`
            old_record, old_value = await self._read_record(key)
            if old_value != expected:
                return False
            if expected is None and value is None:
                return True
            new_record = None if value is None else _encode_record(key, value, await self._get_ciphers())
            if await self._backend.compare_and_set(key, old_record, new_record, ttl):
                return True

    async def _read_record(self, key: str) -> tuple[str | None, str | None]:
        """Return the record and its value."""
        if self.unavailable_reason:
            raise StoreError(self.unavailable_reason)
        record = await self._backend.get(key)
        return record, None if record is None else _decode_record(key, record, await self._get_ciphers())

    async def _get_ciphers(self) -> list[AESGCM]:
        if self._ciphers or self._load_secret_key is None:
            return self._ciphers
        # Not cached: if the data directory is deleted, all processes must move to the same new key.
        return [_create_cipher(await self._load_secret_key())]


def _create_cipher(secret_key: str) -> AESGCM:
    """Derive a key of its own for the store, since `secret_key` also encrypts `requestState`."""
    return AESGCM(HKDF(SHA256(), length=32, salt=None, info=b"gatepost/store/v1").derive(secret_key.encode()))


def _encode_record(key: str, value: str, ciphers: Sequence[AESGCM]) -> str:
    if not ciphers:
        return PLAINTEXT_PREFIX + value
    nonce = os.urandom(NONCE_SIZE)
    ciphertext = ciphers[0].encrypt(nonce, value.encode(errors="surrogatepass"), (ENCRYPTED_PREFIX + key).encode())
    return ENCRYPTED_PREFIX + base64.urlsafe_b64encode(nonce + ciphertext).decode()


def _decode_record(key: str, record: str, ciphers: Sequence[AESGCM]) -> str:
    if record.startswith(ENCRYPTED_PREFIX):
        for cipher in ciphers:
            with suppress(InvalidTag, ValueError):
                data = decode_base64url(record.removeprefix(ENCRYPTED_PREFIX))
                plaintext = cipher.decrypt(data[:NONCE_SIZE], data[NONCE_SIZE:], (ENCRYPTED_PREFIX + key).encode())
                return plaintext.decode(errors="surrogatepass")
        problem = "cannot be decrypted: it was modified, or the key that encrypted it is missing from secret_key"
    elif not record.startswith(PLAINTEXT_PREFIX):
        problem = "has an unknown format version: it was modified, or a newer version of Gatepost wrote it"
    elif ciphers:  # accepting it would let anyone with write access to the backend forge a value
        problem = "is not encrypted: it was modified, or written before secret_key was set"
    else:
        return record.removeprefix(PLAINTEXT_PREFIX)
    raise UnreadableRecordError(f"The store record {key!r} {problem}")
