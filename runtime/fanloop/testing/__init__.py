"""For tests with no API: a scripted model that speaks its protocol, and cassettes of real runs."""

from ._cassette.cassette import Cassette
from ._cassette.player import CassetteMismatch
from ._limits import RateLimits
from ._model import ScriptedModel
from ._rules import check_request
from ._script import PING, Failure, Fault, Reply, Step, call, text, thinking, within

__all__ = [
    "PING",
    "Cassette",
    "CassetteMismatch",
    "Failure",
    "Fault",
    "RateLimits",
    "Reply",
    "ScriptedModel",
    "Step",
    "call",
    "check_request",
    "text",
    "thinking",
    "within",
]
