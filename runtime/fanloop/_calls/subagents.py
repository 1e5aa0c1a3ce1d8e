"""The runs that are started inside one call."""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

from msgspec.json import encode

from .._emitter import Emitter
from .._journal.content import Block
from .._journal.journal import Journal
from .._ledger import Ledger


class Link(NamedTuple):
    """The parts of a sub-agent's run that are tied to its call."""

    emitter: Emitter
    ledger: Ledger
    notice_decisions: Callable[[], None]


class Subagents:
    """Owns the links between a call and its sub-agents, for as long as that call lasts.

    A sub-agent is known by its prompt. So when the call runs again, after a pause or a crash, the
    same prompt finds the same journal, and that sub-agent goes on where it was.
    """

    def __init__(self, parent: Journal, call_id: str) -> None:
        self._parent = parent
        self._call_id = call_id
        self._journals: dict[str, Journal] = {}
        self._links: list[Link] = []
        self._has_had_decisions = False

    def journal_for(self, prompt: list[Block]) -> Journal:
        """The journal of an earlier sub-agent with this prompt, or else an empty one."""
        digest = hashlib.blake2b(encode(prompt), digest_size=6).hexdigest()
        earlier = self._stored()
        key = digest
        number = 0
        # One that got further prompts cannot be replayed: its tool would give them again.
        while key in self._journals or (key in earlier and len(earlier[key].turns) > 1):
            number += 1
            key = f"{digest}.{number}"
        self._journals[key] = earlier.get(key) or Journal(self._parent.call_ids)
        self.nest()
        return self._journals[key]

    def nest(self) -> None:
        """Put the journals into the parent's. A call that started early is not yet in there."""
        if self._call_id in self._parent.calls:
            for key, journal in self._journals.items():
                if journal.location is None:
                    self._parent.adopt(self._call_id, key, journal)

    def link(self, link: Link) -> None:
        self._links.append(link)

    def unlink(self) -> None:
        """A run that outlives its call is on its own."""
        for link in self._links:
            link.emitter.upstream = None
            link.ledger.payer = None
        self._links.clear()

    def notice_decisions(self) -> None:
        """A run above has taken decisions, which may be about calls of these."""
        self._has_had_decisions = True
        for link in self._links:
            link.notice_decisions()

    @property
    def have_pending_calls(self) -> bool:
        return any(any(journal.waiting_calls()) for journal in self._journals.values())

    @property
    def are_paused(self) -> bool:
        """Also if the decision came just after a sub-agent had paused, and so has not moved it."""
        statuses = (journal.status for journal in self._journals.values())
        return self.have_pending_calls or (self._has_had_decisions and "unfinished" in statuses)

    @property
    def would_be_found_again(self) -> bool:
        """Whether running the call again would lead back to the sub-agents that are paused."""
        if any(len(journal.turns) > 1 for journal in self._journals.values()):
            return False
        missed = self._stored().keys() - self._journals.keys()
        return not any(self._stored()[key].calls for key in missed)

    def _stored(self) -> dict[str, Journal]:
        call = self._parent.calls.get(self._call_id)
        return call.subagents if call else {}
