"""Which calls are the browser's to see and to answer."""

from collections.abc import Collection, Iterable

from ... import Conversation, PendingCall
from ..._journal.entries import Reply, Started, Waiting


class BrowserTools:
    """Owns the ids of the calls that were made to a client's own tools.

    A client can give its tool any name, such as that of a tool of the worker's agent, of a
    sub-agent's, or of one that the agent once had. So a name alone gives it nothing: a call is its
    own only if the run has said so.

    Args:
        declared: The server's `browser_tools`.
        offered: The names that the request has brought, and that the agent is known not to have.
        accepts_tools: If not, no call is the client's own.

    Attributes:
        jobs: The ids of the pending calls, at any depth, whose tools have returned `Deferred`.
    """

    def __init__(
        self,
        conversation: Conversation,
        *,
        declared: Collection[str],
        offered: Collection[str],
        accepts_tools: bool,
    ) -> None:
        journal = conversation.turn.journal
        self.jobs = {
            call.id
            for call, _ in journal.waiting_calls()
            if call.waits_for == "external" and call.has_started
        }
        self._declared = declared
        self._accepts_tools = accepts_tools
        self._own = _clients_calls(conversation, offered) if accepts_tools else set()

    @property
    def own_calls(self) -> Collection[str]:
        return self._own

    def notice(self, pending: Iterable[PendingCall]) -> None:
        """Learn of the calls that have begun to wait since the request came."""
        if self._accepts_tools:
            self._own.update(call.id for call in pending if call.for_client)

    def answers(self, *, id: str, name: str, kind: str) -> bool:
        """Whether the client answers a pending call with these fields."""
        if kind != "external" or id in self.jobs:
            return False
        return name in self._declared or id in self._own


def _clients_calls(conversation: Conversation, offered: Collection[str]) -> set[str]:
    """Format 2 did not mark them, so there the top agent's waits for offered names count."""
    entries = conversation.turn.journal.entries
    waits = [each for each in entries if isinstance(each, Waiting) and each.kind == "external"]
    own = {wait.id for wait in waits if wait.for_client}
    if offered:
        replies = (each for each in entries if isinstance(each, Reply))
        named = {
            b.get("id") for reply in replies for b in reply.content if b.get("name") in offered
        }
        named -= {each.id for each in entries if isinstance(each, Started)}
        own |= {wait.id for wait in waits if wait.id in named and wait.tool is None}
    return own
