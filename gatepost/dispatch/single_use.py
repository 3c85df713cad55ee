"""Admitting one round of a multi-round-trip request, so that its responses are valid for one successful call."""

import math
import secrets
from collections.abc import Hashable, Mapping
from typing import Any

from mcp.shared.exceptions import MCPError
from mcp_types import INVALID_PARAMS

from gatepost.protocol.errors import OVERLOADED, RequestRejectedError, create_overload_error
from gatepost.protocol.request_state import RequestState
from gatepost.storage.claims import ClaimResult, ClaimStore
from gatepost.utils.encoding import compute_digest

MAX_UNCHARGED_RETRIES = 3


async def get_claim_ids(store: ClaimStore, previous: RequestState | None, caller: Hashable) -> tuple[str, str]:
    """Return the `call_id` and `epoch_id` for a new `requestState`. Raises `MCPError` if none could be accepted."""
    if previous is not None:
        return previous.call_id, previous.epoch_id
    if (epoch_id := await store.get_epoch_id(caller)) is None:
        raise create_overload_error("The store is unavailable, so the server cannot issue a requestState")
    return secrets.token_urlsafe(12), epoch_id


async def claim_call(
    store: ClaimStore, state: RequestState, caller: Hashable, key_setting_name: str = "GATEPOST_SECRET_KEY"
) -> None:
    """Take the claim that all rounds of one call share. Raises `MCPError` if the handler must not run."""
    match await store.acquire_claim(state.call_id, caller, state.epoch_id):
        case ClaimResult.TAKEN:
            raise MCPError(
                INVALID_PARAMS,
                "The requestState was already used: the call already ran, is still running, or failed at a point where "
                "it may have had an effect. It was not run again. To make a new call, omit the requestState",
            )
        case ClaimResult.EPOCH_MISMATCH:
            raise MCPError(
                INVALID_PARAMS,
                "The requestState is from a process with another store, or from before a restart of the server or its "
                "store, so the server cannot determine whether the call already ran. If it did not, repeat the call "
                f"without the requestState. All processes need the same {key_setting_name}, "
                "and the same GATEPOST_REDIS_URL or GATEPOST_STORE",
            )
        case ClaimResult.QUOTA_EXCEEDED:
            seconds = max(1, math.ceil(store.get_time_until_expiry()))
            raise RequestRejectedError(
                OVERLOADED,
                "The quota of used requestState values is exhausted, so the call did not run. "
                f"The oldest of them expires in {seconds} s",
                status=503,
                retry_after=seconds,
            )
        case ClaimResult.UNAVAILABLE:
            raise create_overload_error(
                "The requestState cannot be recorded as used right now, so the call did not run"
            )


async def is_already_charged(
    store: ClaimStore, state: RequestState, caller: Hashable, input_responses: Mapping[str, Any]
) -> bool:
    """Whether the first round's rate limit charge covers this use of `state`. The caller holds the call's claim.

    It covers each round's first response, and a few retries for the whole call. Other responses are charged, or one
    state would allow many guesses.
    """

    async def try_claim(key: str) -> bool:
        return await store.acquire_claim(key, caller, state.epoch_id) is ClaimResult.ACQUIRED

    if (input_requests := state.payload.get("requests")) and input_responses.keys().isdisjoint(input_requests):
        return False
    responses_key = f"{state.round_id}:{compute_digest(input_responses)}"
    is_first_use, has_new_responses = await try_claim(state.round_id), await try_claim(responses_key)
    if is_first_use:
        return True
    if has_new_responses:
        await store.release_claim(responses_key)
        return False
    for index in range(MAX_UNCHARGED_RETRIES):
        if await try_claim(f"{state.call_id}:retry:{index}"):
            return True
    return False
