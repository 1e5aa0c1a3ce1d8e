"""What the requests and the calls of one run have in common."""

from typing import Any, NamedTuple

from msgspec import Struct

from ._emitter import Emitter
from ._event_loop import EventLoop
from ._settings import Limits
from ._timeouts import Timeouts
from ._turn.ledger import Ledger
from ._turn.supervisor import Supervisor
from ._turn.turn import Turn


class Standing(NamedTuple):
    """Where a run's requests stand when they must wait.

    Attributes:
        seniority: The lower, the earlier its outermost run began.
        supervisor: That of the outermost run's turn, by which an engine knows its own requests.
    """

    priority: int
    tenant: str | None
    seniority: int
    supervisor: Supervisor | None = None


class RunParts(Struct, frozen=True, kw_only=True):
    """The parts of one run, passed as one object. It owns none of them."""

    limits: Limits
    deps: Any
    loop: EventLoop
    emitter: Emitter
    ledger: Ledger
    turn: Turn
    standing: Standing
    timeouts: Timeouts
