"""An async, event-driven agent runtime for Claude."""

from . import events, transcript
from ._agent import Agent
from ._conversation import Charge, Conversation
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
    TooLate,
    ToolError,
    UnexpectedStop,
)
from ._request.client import Client
from ._request.middleware import ModelNext, ModelRequest, passes_replies
from ._request.reply import ModelReply
from ._run.handle import Run
from ._run.result import Result
from ._settings import Budget, Limits, Retry
from ._tools.context import Call, Context, ToolNext
from ._tools.deferred import Deferred
from ._tools.given import ToolSource
from ._tools.tool import Tool, ToolOptions, tool
from ._turn.decisions import Decision
from ._usage import Usage
from .events import Event, PendingCall

__version__ = "0.3.0"

__all__ = [
    "Agent",
    "Budget",
    "Call",
    "Charge",
    "Client",
    "Context",
    "ContextOverflow",
    "Conversation",
    "ConversationBusy",
    "Decision",
    "Deferred",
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
    "TooLate",
    "Tool",
    "ToolError",
    "ToolNext",
    "ToolOptions",
    "ToolSource",
    "UnexpectedStop",
    "Usage",
    "__version__",
    "events",
    "passes_replies",
    "tool",
    "transcript",
]
