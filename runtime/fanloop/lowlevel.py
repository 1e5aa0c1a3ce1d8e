"""Small parts for code that builds on fanloop, such as a server or a tool with its own tasks."""

from dataclasses import asdict
from typing import Any

from ._async import lone_exception, spawn_detached
from ._conversation import Conversation
from ._event_loop import EventLoop
from ._journal.content import Content, content_text
from ._journal.values import read_iterators, read_value
from ._log import log
from ._request.admission.permit import ADMISSION
from ._request.carryover import carryover_of
from ._request.network import NETWORK
from ._request.pricing import price
from ._usage import Usage
from .events import PendingCall

__all__ = [
    "content_text",
    "held_questions",
    "is_on_thread",
    "known_rate_limits",
    "list_price",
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


def is_on_thread(conversation: Conversation) -> bool:
    """Whether the server keeps its history under `thread=True`, as a continued reply has shown."""
    return carryover_of(conversation.turn).thread.is_kept


async def known_rate_limits(client: Any, model: str) -> dict[str, int]:
    """The limits that responses have named to this event loop, for an agent's client and model.

    They are for a minute. The keys are those of `requests`, `input_tokens` and `output_tokens`
    that are known.
    """
    loop = await EventLoop.current()
    network = loop.get(NETWORK)
    transport = await network.borrow(client, is_traced=False)
    network.give_back(transport)
    return loop.get(ADMISSION).gate(transport, model).known_limits


def list_price(model: str, usage: Usage) -> float | None:
    """What `usage` costs in US dollars. `None` without the `prices` extra, or with no known price.

    The first call blocks, as it reads the table of prices.
    """
    try:
        return price(model, asdict(usage))
    except (ImportError, ValueError):
        return None
