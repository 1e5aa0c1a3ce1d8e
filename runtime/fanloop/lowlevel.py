"""Small parts for code that builds on fanloop, such as a server or a tool with its own tasks."""

from ._async import lone_exception, spawn_detached
from ._conversation.content import content_text

__all__ = ["content_text", "lone_exception", "spawn_detached"]
