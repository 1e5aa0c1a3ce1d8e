"""A scripted model that speaks the Messages API's HTTP and SSE, for tests and demos."""

from ._model import ScriptedModel
from ._rules import check_request
from ._script import PING, Failure, Fault, Reply, Step, call, text, thinking, within

__all__ = [
    "PING",
    "Failure",
    "Fault",
    "Reply",
    "ScriptedModel",
    "Step",
    "call",
    "check_request",
    "text",
    "thinking",
    "within",
]
