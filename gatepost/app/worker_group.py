"""What the processes of `gatepost serve --workers` share."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, repr=False)
class WorkerGroup:
    secret_key: str
    """Encrypts `requestState` if the server has no `secret_key`."""
    directory: Path | None
    """A private temporary directory for the claims. `None` if the server has a store, or if none is writable."""
