"""The runs that are started inside one call."""

import hashlib

from msgspec.json import encode

from .._emitter import Emitter
from .._journal.content import Block
from .._journal.journal import Journal
from .._ledger import Ledger


class Subagents:
    """Owns the links between a call and its sub-agents, for as long as that call lasts.

    A sub-agent is known by its prompt. So when the call runs again, after a pause or a crash, the
    same prompt finds the same journal, and that sub-agent goes on where it was.
    """

    def __init__(self, parent: Journal, call_id: str) -> None:
        self._parent = parent
        self._call_id = call_id
        self._journals: dict[str, Journal] = {}
        self._linked: list[tuple[Emitter, Ledger]] = []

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

    def link(self, emitter: Emitter, ledger: Ledger) -> None:
        self._linked.append((emitter, ledger))

    def unlink(self) -> None:
        """A run that outlives its call is on its own."""
        for emitter, ledger in self._linked:
            emitter.upstream = None
            ledger.payer = None
        self._linked.clear()

    @property
    def are_paused(self) -> bool:
        return any(any(journal.waiting_calls()) for journal in self._journals.values())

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
