"""Admission control: each request's share of `max_in_flight` and `max_in_flight_bytes`."""

import asyncio
import gc
from collections.abc import Hashable, Sequence
from itertools import chain
from operator import mul

from mcp_types import INVALID_REQUEST

from gatepost.auth.identity import Identity, get_caller_key
from gatepost.handlers.schemas.object_size import ItemSizes
from gatepost.protocol.errors import RequestRejectedError, create_overload_error
from gatepost.protocol.parsed_size import estimate_request_size
from gatepost.providers.errors import ToolError
from gatepost.utils.fair_share import FairShare

REQUEST_OVERHEAD = 32 * 1024
"""Bytes that a waiting call takes, with a provider and an event stream."""
SMALL_REPLY_SIZE = 32 * 1024
"""A reply up to this size fits a socket's buffer, and is covered by `REQUEST_OVERHEAD`."""
SMALL_BODY_SIZE = 64 * 1024
"""A body up to this size is read even if no call can start: it may be the response or cancellation that ends one."""

# A call starts only within 3/4 of the memory, and may grow to 7/8, so a rejection usually precedes the handler.
_ADMISSION_RATIO = 3
_GROWTH_RATIO = 7
_MAX_UNTRACKED_EXPANSION = 16
"""Of JSON strings and numbers. Only containers expand more, and they trigger the garbage collector themselves."""
_MAX_COPY_FRACTION = 0.6
_HEADER_OVERHEAD = 150
"""Bytes that one header line takes as objects, besides its text."""

# Worst cases, which a provisional reservation is charged instead of an estimate.
_MAX_PROVISIONAL_BODY_SIZE = 16 * 1024
_MAX_FIXED_SIZE = REQUEST_OVERHEAD + 128 * 1024  # with the largest head
_MAX_BYTES_PER_BODY_BYTE = 200
_MIN_AVAILABLE_CALLS = 500


class MemoryLimitError(ToolError):
    """A call that has been admitted needs more memory than its caller's share has left."""


class InFlightLimits:
    """What the requests of one server share in one process."""

    def __init__(self, max_in_flight: int, max_in_flight_bytes: int) -> None:
        self.calls = FairShare(max_in_flight)
        self.memory = FairShare(max_in_flight_bytes)
        self._uncollected_size = 0
        self.max_request_size = max_in_flight_bytes * _ADMISSION_RATIO // (_ADMISSION_RATIO + 1)
        # With more than this available, no caller can exceed their share.
        self.ample_calls, self.ample_memory = max(max_in_flight // 2, _MIN_AVAILABLE_CALLS), max_in_flight_bytes // 2

    def limit_calls(self, max_calls: int) -> None:
        """Lower `max_in_flight`, before any request is served."""
        self.calls = FairShare(min(self.calls.capacity, max_calls))
        self.ample_calls = max(self.calls.capacity // 2, _MIN_AVAILABLE_CALLS)

    def record_uncollected(self, byte_count: int) -> None:
        """The collector counts objects, not bytes, so cycles that hold a few large strings would never trigger it."""
        self._uncollected_size += byte_count
        if self._uncollected_size > self.memory.capacity // 8:
            self._uncollected_size = 0
            asyncio.get_running_loop().call_soon(gc.collect)

    def is_memory_low(self) -> bool:
        """Whether any caller may be past the share within which calls are admitted."""
        return self.memory.capacity - self.memory.available > self.max_request_size


class Reservation:
    """What one request holds of the limits, until `release`.

    While the limits are far from reached, a small request's reservation is provisional: it is charged a worst case,
    and to no caller. That avoids the estimate and the fair shares for the many requests that end within milliseconds.
    """

    __slots__ = (
        "_batch",
        "_body",
        "_body_size",
        "_byte_count",
        "_caller",
        "_copy_size",
        "_headers",
        "_identity",
        "_is_admitted",
        "_is_released",
        "_item_counts",
        "_limits",
        "_members",
        "_reply_size",
        "_worst_case_size",
        "is_provisional",
        "may_leave_cycles",
    )

    def __init__(
        self, limits: InFlightLimits, identity: Identity | None, headers: Sequence[tuple[bytes, bytes]] = ()
    ) -> None:
        self._limits, self._identity, self._headers = limits, identity, headers
        self.is_provisional = self._is_admitted = self._is_released = False
        self.may_leave_cycles = False
        """Set where a traceback or the SDK may keep the request's data in a reference cycle."""
        self._byte_count = self._body_size = self._reply_size = self._copy_size = 0
        self._item_counts = (0, 0, 0)
        self._body = b""
        self._caller: Hashable = None
        self._batch: Reservation | None = None
        self._members: tuple[Reservation, ...] = ()

    def reserve_request(self, body_size: int) -> None:
        """The first charge, before a body of the declared `body_size` is read. Raises a 503."""
        limits, size = self._limits, _MAX_FIXED_SIZE + body_size * _MAX_BYTES_PER_BODY_BYTE
        if (
            0 < body_size <= _MAX_PROVISIONAL_BODY_SIZE
            and limits.calls.available > limits.ample_calls
            and limits.memory.available - size > limits.ample_memory
        ):
            limits.calls.available -= 1
            limits.memory.available -= size
            self._byte_count = self._worst_case_size = size
            self._body_size, self.is_provisional = body_size, True
            return
        self._caller = get_caller_key(self._identity)
        self.reserve_body(self._estimate_head_size() + body_size)

    def finalize(self) -> None:
        """Replace a provisional charge with an estimate, and attribute it to the caller."""
        if self.is_provisional and not self._is_released:
            self.is_provisional, self._is_admitted, self._caller = False, True, get_caller_key(self._identity)
            self._copy_size, self._item_counts = estimate_request_size(self._body)
            correction = self._estimate_head_size() + self._body_size + 2 * self._copy_size - self._worst_case_size
            self._byte_count += correction
            self._limits.memory.available -= correction
            self._limits.memory.assign(self._caller, self._byte_count)
            self._limits.calls.assign(self._caller, 1)

    def reserve_body(self, byte_count: int) -> None:
        """Before bytes of the request are buffered. Raises a 503."""
        self.finalize()
        ratio = _GROWTH_RATIO if byte_count <= SMALL_BODY_SIZE + REQUEST_OVERHEAD else _ADMISSION_RATIO
        if not self._limits.memory.try_acquire(self._caller, byte_count, ratio):
            raise self._create_memory_error()
        self._byte_count += byte_count

    def reserve_parsed_body(self, body: bytes) -> None:
        """Before `body` is parsed: its objects, and the copy that validation makes. Raises a 413 or a 503."""
        if self.is_provisional:
            self._body = body
            return
        size, self._item_counts = estimate_request_size(body)
        self._body_size, self._copy_size = len(body), size
        if len(body) > SMALL_BODY_SIZE or size > self._limits.max_request_size:
            if size + self._byte_count > self._limits.max_request_size:
                raise RequestRejectedError(INVALID_REQUEST, self._format_size_error("body", size), status=413)
            # Capped, so that a body whose objects fit can be served beside other requests.
            self._copy_size = max(0, min(size, int(self._limits.memory.capacity * _MAX_COPY_FRACTION) - size))
            # The objects replace the bytes, which are freed after parsing.
            self.reserve_body(size + self._copy_size - len(body))
        elif self._limits.memory.try_acquire(self._caller, 2 * size, _GROWTH_RATIO):
            self._byte_count += 2 * size
        else:
            raise self._create_memory_error()

    def admit_call(self) -> None:
        """Before a request is dispatched. Raises a 503."""
        if self.is_provisional or self._is_admitted:
            return
        calls, memory = self._limits.calls, self._limits.memory
        if self._limits.is_memory_low() and not memory.is_within_share(self._caller, _ADMISSION_RATIO):
            raise self._create_memory_error()
        if not calls.try_acquire(self._caller):
            subject = "This caller has its share of the" if calls.available else "This process has"
            cause = f"{subject} {calls.capacity} calls in flight (max_in_flight)"
            raise create_overload_error(cause, is_per_caller=calls.available > 0)
        self._is_admitted = True

    def reserve_arguments(self, sizes: ItemSizes) -> None:
        """Before validation turns the body's JSON values into larger objects, such as models."""
        if self._batch is not None:  # its values were counted for the whole body
            return self._batch.reserve_arguments(sizes)
        # Each value takes two bytes or more, with its comma.
        if self.is_provisional and self._try_grow_provisional(worst_case_size := self._body_size // 2 * max(sizes)):
            self._worst_case_size += worst_case_size
            return
        self.finalize()
        byte_count = sum(map(mul, self._item_counts, sizes, strict=False)) - self._copy_size
        if byte_count > 0:
            if self._byte_count + byte_count > self._limits.max_request_size:
                raise MemoryLimitError(self._format_size_error("arguments", self._byte_count + byte_count))
            self.reserve_body(byte_count)
            self._copy_size += byte_count

    def reserve(self, byte_count: int) -> None:
        """For a call that has started. Raises `MemoryLimitError`."""
        if self._is_released:  # by work that has outlived its request
            return
        if self.is_provisional and self._try_grow_provisional(byte_count):
            return
        if not self._limits.memory.try_acquire(self._caller, byte_count, _GROWTH_RATIO):
            raise MemoryLimitError(
                f"The call needs {byte_count} more bytes of memory than this caller's share of max_in_flight_bytes "
                "has left. It had started, so changes outside a transaction may have been made"
            )
        self._byte_count += byte_count

    def reserve_reply(self, byte_count: int) -> None:
        """Hold `byte_count` in all for the reply, until it is written. Raises `MemoryLimitError`."""
        if byte_count > max(self._reply_size, SMALL_REPLY_SIZE):
            self.reserve(byte_count - self._reply_size)
            self._reply_size = byte_count

    def unreserve(self, byte_count: int) -> None:
        """Undo a `reserve`."""
        if byte_count and not self._is_released:
            self._limits.memory.release(self._caller, byte_count)
            self._byte_count -= byte_count

    def release(self) -> None:
        self._is_released = True
        if self.is_provisional:
            self._limits.calls.available += 1
            self._limits.memory.available += self._byte_count
            if self.may_leave_cycles:
                self._limits.record_uncollected(self._body_size + self._reply_size)
            return
        if self.may_leave_cycles or any(member.may_leave_cycles for member in self._members):
            parsed_size = min(2 * self._copy_size, self._body_size * _MAX_UNTRACKED_EXPANSION)
            other_size = max(0, self._byte_count - REQUEST_OVERHEAD - 2 * self._copy_size)
            self._limits.record_uncollected(parsed_size + other_size)
        if self._byte_count:
            self._limits.memory.release(self._caller, self._byte_count)
        if self._is_admitted:
            self._limits.calls.release(self._caller)
        for member in self._members:
            member.release()

    def split(self) -> Reservation:
        """The reservation for one message of this request's batch, which is released with this one."""
        self.finalize()
        member = Reservation(self._limits, self._identity)
        member._batch = self
        self._members += (member,)
        return member

    def _try_grow_provisional(self, byte_count: int) -> bool:
        """If the reservation cannot stay provisional with `byte_count` more, finalize it and return False."""
        if self._limits.memory.available - byte_count <= self._limits.ample_memory:
            self.finalize()
            return False
        self._limits.memory.available -= byte_count
        self._byte_count += byte_count
        return True

    def _estimate_head_size(self) -> int:
        return REQUEST_OVERHEAD + len(self._headers) * _HEADER_OVERHEAD + sum(map(len, chain(*self._headers)))

    def _create_memory_error(self) -> RequestRejectedError:
        cause = "This caller's requests and unread replies fill its share of max_in_flight_bytes"
        return create_overload_error(cause, is_per_caller=True)

    def _format_size_error(self, subject: str, byte_count: int) -> str:
        return (
            f"The {subject} would take about {byte_count} bytes of memory once parsed, and one request may take "
            f"{self._limits.max_request_size} (3/4 of max_in_flight_bytes). Send fewer items in each call"
        )
