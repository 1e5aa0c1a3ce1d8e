"""What the requests and the calls of one run have in common."""

from dataclasses import dataclass
from typing import Any

from ._emitter import Emitter
from ._event_loop import EventLoop
from ._settings import Limits
from ._turn.ledger import Ledger
from ._turn.turn import Turn


@dataclass(frozen=True, kw_only=True, slots=True)
class RunParts:
    """The parts of one run, passed as one object. It owns none of them."""

    limits: Limits
    deps: Any
    loop: EventLoop
    emitter: Emitter
    ledger: Ledger
    turn: Turn
