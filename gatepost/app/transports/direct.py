"""The in-process transport behind `Server.handle`. It applies no size or memory limits."""

from collections.abc import Mapping
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from gatepost.app.transports.services import TransportServices
from gatepost.auth.identity import Identity
from gatepost.protocol.errors import RequestRejectedError
from gatepost.protocol.messages import get_message_id, is_request, parse_call
from gatepost.protocol.replies import Reply, create_error_reply
from gatepost.protocol.versions import LATEST_SESSION_VERSION
from gatepost.providers.signal import CancelSignal
from gatepost.utils.encoding import replace_surrogates


async def handle_message(
    services: TransportServices, message: Any, identity: Identity | None, signal: CancelSignal | None
) -> Reply | None:
    message = dict(message) if isinstance(message, Mapping) else message
    try:
        to_json(message)
    except PydanticSerializationError:  # the other transports do this when they decode
        message = replace_surrogates(message)
    try:
        if not is_request(message):
            return None
        call = parse_call(message, LATEST_SESSION_VERSION.name)
    except RequestRejectedError as error:
        return create_error_reply(get_message_id(message), error)
    async with services.runtime.open_scope(identity, observer=services.observer, parent_signal=signal) as scope:
        return await services.dispatcher.dispatch(call, scope)
