"""The log record of a finished request. It contains no token, query string, argument or result."""

import logging
from typing import Any, NamedTuple

from gatepost.auth.identity import Identity

logger = logging.getLogger("gatepost.calls")


class CallRecord(NamedTuple):
    outcome: str
    seconds: float = 0
    identity: Identity | None = None
    id: int | str | None = None
    method: str | None = None
    name: str | None = None

    def to_dict(self) -> dict[str, Any]:
        outcome, seconds, identity, request_id, method, name = self
        return {
            "request_id": request_id[:100] if isinstance(request_id, str) else request_id,
            "issuer": identity and identity.issuer,
            "subject": identity and identity.subject,
            "client": identity and identity.client_id,
            "method": method,
            "name": name,
            "outcome": outcome,
            "ms": int(seconds * 100_000) / 100,
        }

    def __str__(self) -> str:
        # `repr` escapes newlines in client-controlled values, which prevents log injection.
        return " ".join(f"{name}={value!r}" for name, value in self.to_dict().items() if value is not None)


def log_record(record: CallRecord) -> None:
    logger.info("%s", record, extra={"call": record.to_dict()})
