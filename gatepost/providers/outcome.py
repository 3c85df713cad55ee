"""The outcome of a request: its failure, if any, and its teardown errors."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass

logger = logging.getLogger("gatepost")


@dataclass(frozen=True, slots=True)
class Outcome:
    """The result of `RequestScope.close`."""

    failure: BaseException | None = None
    """Why the request had failed when its teardown began: an error, the cause of an abort, or `RequestCancelled`."""
    teardown_errors: tuple[BaseException, ...] = ()
    is_failure_known: bool = False
    """Whether the caller of `close` passed the failure itself, or need not report it."""

    @property
    def is_success(self) -> bool:
        return self.failure is None and not self.teardown_errors

    @property
    def errors(self) -> tuple[BaseException, ...]:
        return self.teardown_errors if self.failure is None else (self.failure, *self.teardown_errors)

    @property
    def new_errors(self) -> tuple[BaseException, ...]:
        """The errors that the caller of `close` has not seen."""
        return self.teardown_errors if self.is_failure_known else self.errors


SUCCESS = Outcome()


def log_teardown_errors(errors: Iterable[BaseException]) -> None:
    """Log errors that reach neither a client nor `on_error`."""
    for error in errors:
        logger.error("A provider's teardown failed", exc_info=error)
