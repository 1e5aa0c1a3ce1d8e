"""Which calls are the browser's to see and to answer."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ... import Conversation
from ..._journal.entries import Started, Waiting
from ...transcript import Item


@dataclass(frozen=True, kw_only=True)
class BrowserTools:
    """The names of the tools whose calls the client answers.

    A client can give its own tool any name, such as that of a sub-agent's tool, of an MCP
    connector's or of one that the agent once had. So such a name alone gives it nothing: a call is
    its own only if the top agent has waited for an answer to it, and no server's tool has run it.

    Attributes:
        declared: The server's `browser_tools`.
        offered: Those that the request has brought.
        jobs: The ids of the calls that `handed_off` found when the request came.
    """

    declared: Collection[str]
    offered: Collection[str]
    jobs: Collection[str]

    def answers(self, *, id: str, name: str, kind: str, via: Sequence[str]) -> bool:
        """Whether the client answers a pending call with these fields."""
        if kind != "external" or id in self.jobs:
            return False
        return name in self.declared or (name in self.offered and not via)

    def earlier_call_ids(self, conversation: Conversation, items: Sequence[Item]) -> set[str]:
        """Of the calls to offered tools among `items`, which are the conversation's transcript."""
        entries = conversation.turn.journal.entries
        named = {item.id for item in items if item.type == "call" and item.name in self.offered}
        if named:
            named -= {entry.id for entry in entries if isinstance(entry, Started)}
        return {
            entry.id
            for entry in entries
            if isinstance(entry, Waiting) and entry.kind == "external" and entry.id in named
        }


def handed_off(conversation: Conversation) -> set[str]:
    """The ids of the pending calls, at any depth, whose tools have returned `Deferred`."""
    return {
        call.id
        for call, _ in conversation.turn.journal.waiting_calls()
        if call.waits_for == "external" and call.has_started
    }
