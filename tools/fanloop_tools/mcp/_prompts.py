"""A server's prompt, in the forms that a run and a conversation take."""

from dataclasses import dataclass
from typing import Any

from mcp import types

from ._results import Block, as_block


@dataclass(frozen=True)
class Prompt:
    """A server's prompt, with its arguments filled in.

    Attributes:
        messages: All of it, for `Conversation.from_messages`.
    """

    description: str
    messages: list[dict[str, Any]]

    @property
    def content(self) -> list[Block]:
        """All of it, for `agent.run`. Raises `ValueError` if it has words of the assistant's."""
        if any(message["role"] != "user" for message in self.messages):
            raise ValueError(
                "This prompt has messages of the assistant's too. "
                "Use Conversation.from_messages(prompt.messages)."
            )
        return [block for message in self.messages for block in message["content"]]


def read_prompt(result: types.GetPromptResult) -> Prompt:
    return Prompt(result.description or "", [_message(message) for message in result.messages])


def _message(message: types.PromptMessage) -> dict[str, Any]:
    block = as_block(message.content)
    if message.role == "assistant" and block["type"] != "text":
        # The API takes images and documents only from the user.
        block = {"type": "text", "text": f"[{block['type']} left out]"}
    return {"role": message.role, "content": [block]}
