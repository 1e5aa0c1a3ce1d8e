"""The client's context and the shared state, as the model gets them and the journal keeps them.

They are documents beside the user's words. So they reach any worker and outlast any pause, they
leave the cached prefix alone, and they have the user's authority and not the system prompt's.
"""

import json
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

from ... import Conversation
from ...lowlevel import content_text
from ...transcript import Item

Block = dict[str, Any]

CONTEXT = "Context from the user's application"
STATE = "State shared with the user's application"


def shared_state(conversation: Conversation, state_tools: Collection[str] = ()) -> Any:
    """The latest state of an AG-UI thread, or `None` if it has none.

    That is what its client last sent, or what one of `state_tools` has returned since.
    """
    return latest(conversation.transcript(), STATE, state_tools)


def attachment(title: str, value: Any) -> Block:
    data = json.dumps(value, ensure_ascii=False)
    source = {"type": "text", "media_type": "text/plain", "data": data}
    return {"type": "document", "title": title, "source": source}


def latest(items: Iterable[Item], title: str, tools: Collection[str] = ()) -> Any:
    """The last value that was attached under `title`, or that one of `tools` has returned."""
    value = None
    for item in items:
        texts = []
        if item.type == "user":
            documents = [block for block in item.content if block["type"] == "document"]
            sources = [each["source"] for each in documents if each.get("title") == title]
            texts = [str(source.get("data")) for source in sources]
        elif item.type == "call":
            inner = latest(item.subagent, title, tools)
            value = value if inner is None else inner
            if item.name in tools and item.state == "ok":
                texts = [content_text(item.content or "")]
        for text in texts:
            with suppress(ValueError, RecursionError):  # the client was told when it happened
                value = json.loads(text)
    return value
