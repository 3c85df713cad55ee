"""What a transport is given by its server."""

from typing import NamedTuple

from gatepost.dispatch.admission import InFlightLimits
from gatepost.dispatch.dispatcher import Dispatcher
from gatepost.dispatch.sessions import Sessions
from gatepost.dispatch.subscriptions import Subscriptions
from gatepost.providers.runtime import Runtime
from gatepost.telemetry.observer import Observer


class TransportServices(NamedTuple):
    runtime: Runtime
    dispatcher: Dispatcher
    sessions: Sessions
    subscriptions: Subscriptions | None
    limits: InFlightLimits
    observer: Observer
