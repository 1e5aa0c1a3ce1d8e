"""Small parts for code that builds on fanloop, such as a server or a tool with its own tasks."""

from typing import Any

from ._async import lone_exception, spawn_detached
from ._conversation import Conversation
from ._journal.content import Content, content_text
from ._journal.values import read_iterators, read_value
from ._log import log
from .events import PendingCall

__all__ = [
    "content_text",
    "held_questions",
    "log",
    "lone_exception",
    "read_result",
    "spawn_detached",
]


def held_questions(conversation: Conversation) -> list[PendingCall]:
    """The pending questions whose tools keep their run, so that it will not pause for them."""
    held = {
        call.pending_id
        for call, _ in conversation.turn.journal.waiting_calls()
        if call.waits_for == "question" and call.has_started and not call.is_repeatable
    }
    return [call for call in conversation.pending if call.id in held]


def read_result(value: Any) -> tuple[Any, Content]:
    """What a tool returned, with lists in place of its iterators, and that as text or blocks.

    Nothing is cut yet. This may block, and raises `ValueError` for a value that cannot be sent.
    """
    value = read_iterators(value)
    return value, read_value(value)
