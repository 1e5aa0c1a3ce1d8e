"""Small parts for code that builds on fanloop, such as a server or a tool with its own tasks."""

from ._async import lone_exception, spawn_detached
from ._conversation import Conversation
from ._journal.content import content_text
from ._log import log
from .events import PendingCall

__all__ = ["content_text", "held_questions", "log", "lone_exception", "spawn_detached"]


def held_questions(conversation: Conversation) -> list[PendingCall]:
    """The pending questions whose tools keep their run, so that it will not pause for them."""
    held = {
        call.pending_id
        for call, _ in conversation.turn.journal.waiting_calls()
        if call.waits_for == "question" and call.has_started and not call.is_repeatable
    }
    return [call for call in conversation.pending if call.id in held]
