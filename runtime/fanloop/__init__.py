"""An async, event-driven agent runtime for Claude."""

from . import events
from ._agent import Agent
from ._calls.context import Call, Context, ToolNext
from ._calls.tool import Tool, ToolOptions, tool
from ._conversation.conversation import Conversation
from ._conversation.decision import Decision
from ._errors import (
    ContextOverflow,
    ConversationBusy,
    InvalidOutput,
    LimitReached,
    ModelUnavailable,
    Refused,
    ReplyCutOff,
    RequestRejected,
    RunError,
    StoreError,
    ToolError,
    UnexpectedStop,
)
from ._model.model import ModelNext
from ._model.reply import ModelReply
from ._model.request import ModelRequest
from ._result import Result
from ._run import Run
from ._settings import Budget, Limits, Retry
from ._usage import Usage
from .events import Event, PendingCall

__all__ = [
    "Agent",
    "Budget",
    "Call",
    "Context",
    "ContextOverflow",
    "Conversation",
    "ConversationBusy",
    "Decision",
    "Event",
    "InvalidOutput",
    "LimitReached",
    "Limits",
    "ModelNext",
    "ModelReply",
    "ModelRequest",
    "ModelUnavailable",
    "PendingCall",
    "Refused",
    "ReplyCutOff",
    "RequestRejected",
    "Result",
    "Retry",
    "Run",
    "RunError",
    "StoreError",
    "Tool",
    "ToolError",
    "ToolNext",
    "ToolOptions",
    "UnexpectedStop",
    "Usage",
    "events",
    "tool",
]
