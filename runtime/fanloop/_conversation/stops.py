"""What each stop reason does. Calls run only after `tool_use`; after any other they are answered as not run."""

from typing import Literal, NamedTuple

from .._errors import ContextOverflow, InvalidOutput, Refused, ReplyCutOff, RunError, UnexpectedStop


class Stop(NamedTuple):
    # `repair`: ask again, a bounded number of times, if the model has something new to go on; else fail.
    then: Literal["calls", "answer", "continue", "repair", "fail"]
    keep: bool = True
    error: type[RunError] = UnexpectedStop
    why: str = "the reply did not stop to use tools"
    advice: str = ""

    @property
    def mid_turn(self) -> bool:
        return self.then in ("calls", "continue")


_STOPS = {
    "tool_use": Stop("calls"),
    "end_turn": Stop("answer"),
    "stop_sequence": Stop("answer"),
    "pause_turn": Stop("continue"),
    "compaction": Stop("continue"),
    "max_tokens": Stop(
        "repair", True, ReplyCutOff, "the reply was cut off at max_tokens", " Raise max_tokens."
    ),
    "server_timeout": Stop(
        "repair", True, ReplyCutOff, "the reply was cut off at the server's time limit"
    ),
    "schema_enforcement_failed": Stop(
        "repair", False, InvalidOutput, "the model could not keep to the schema"
    ),
    "model_context_window_exceeded": Stop(
        "fail", False, ContextOverflow, "the reply ran out of context window"
    ),
    "refusal": Stop("fail", False, Refused, "the model refused"),
}
_UNKNOWN = Stop("fail", why="the reply stopped for an unknown reason")


def stop_for(reason: str | None) -> Stop:
    return _STOPS.get(reason or "", _UNKNOWN)
