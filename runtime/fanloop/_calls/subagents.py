"""The runs that are started inside one call."""

import hashlib
from collections.abc import Callable, Mapping, Set
from itertools import chain, count
from typing import NamedTuple

from msgspec.json import encode

from .._emitter import Emitter
from .._errors import RunError, ToolError
from .._journal.content import Block
from .._journal.journal import Journal
from .._turn.ledger import Ledger
from .._turn.turn import Turn

_TWIN = "-twin"  # ends the key of a sub-agent that a later run could not tell from another
_IN_DOUBT = (
    "A sub-agent had begun this work before an interruption, and cannot be resumed. "
    "It was not started again."
)


class ParentLink(NamedTuple):
    """The parts of a sub-agent's run that are tied to its call."""

    emitter: Emitter
    ledger: Ledger
    notice_decisions: Callable[[Set[str]], None]


class Identity(NamedTuple):
    """What tells apart the sub-agents to which one call gives the same prompt.

    Attributes:
        hash: Of all its settings that are the same in another process.
        setup: The hash of its system prompt and its tools' definitions, which replies record.
        objects: What else may differ, but cannot be stored, such as its client and its deps.
        task: The task or thread that started it. Runs of one start in the same order each time.
    """

    hash: str
    setup: str
    tool_names: Set[str]
    objects: tuple[object, ...]
    task: int


def short_hash(value: object) -> str:
    return hashlib.blake2b(encode(value), digest_size=6).hexdigest()


class Subagents:
    """Owns the links between a call and its sub-agents, for as long as that call lasts.

    When the call runs again, after a pause or a crash, each sub-agent finds its journal and goes on
    where it was. A journal's key is `prompt-agent`, of two hashes, and then `.1` and so
    on if that is taken. Without an `Identity`, and in format 2, it has only the first hash.

    Attributes:
        held_by: What has stopped a sub-agent through no fault of its own, such as a budget above.
    """

    def __init__(self, parent: Turn, call_id: str) -> None:
        self.held_by: RunError | None = None
        self._parent = parent
        self._call_id = call_id
        self._turns: dict[str, Turn] = {}  # by their journals' keys
        self._first_with: dict[str, Identity] = {}  # by its key
        self._links: list[ParentLink] = []
        self._has_had_decisions = False

    def add(self, turn: Turn, prompt: list[Block], agent: Identity | None) -> None:
        """Nest a new turn. It gets the journal that its agent has had for this prompt, if any."""
        name = short_hash(prompt)
        suffix = ""
        if agent:
            name += f"-{agent.hash}"
            first = self._first_with.setdefault(name, agent)
            if first.task != agent.task and first.objects != agent.objects:
                suffix = _TWIN
        stored = self._stored()
        key = self._stored_key(name + suffix, agent)
        if key is None:
            numbered = (f"{name}.{number}{suffix}" for number in count(1))
            keys = chain([name + suffix], numbered)
            key = next(each for each in keys if each not in stored and each not in self._turns)
        turn.nest(self._parent, self._call_id, key)
        self._turns[key] = turn
        self.nest()

    def _stored_key(self, name: str, agent: Identity | None) -> str | None:
        """The key of the stored journal that belongs to a sub-agent, if one does.

        Raises `ToolError` if that is in doubt, and to start afresh could repeat a side effect.
        """
        prompt, *_ = name.split("-")
        stored = {key: each for key, each in self._stored().items() if key.startswith(prompt)}
        # A journal that got further prompts cannot be replayed: its tool would give them again.
        free = [key for key in stored if key not in self._turns and len(stored[key].turns) < 2]
        if not any(key.endswith(_TWIN) for key in [name, *stored]):
            for key in free:
                if _belongs_to(agent, name, key, stored[key], is_alone=len(stored) == 1):
                    return key
        if any(stored[key].effects_since(0) for key in free):
            raise ToolError(_IN_DOUBT)
        return None

    def nest(self) -> None:
        """Put the journals into the parent's, once that has the call. An early call has to wait."""
        if self._call_id in self._parent.journal.calls:
            for key, turn in self._turns.items():
                if key not in self._stored():
                    self._parent.adopt(self._call_id, key, turn)

    def has(self, turn: Turn) -> bool:
        return turn in self._turns.values()

    def link(self, link: ParentLink) -> None:
        self._links.append(link)

    def unlink(self) -> None:
        """The call has ended, so a run that outlives it no longer reports to the parent."""
        for link in self._links:
            link.emitter.upstream = None
            link.ledger.payer = None
        self._links.clear()

    def notice_decisions(self, call_ids: Set[str]) -> None:
        """A run above has recorded decisions on these calls, which may be the sub-agents'."""
        self._has_had_decisions = True
        for link in self._links:
            link.notice_decisions(call_ids)

    @property
    def have_pending_calls(self) -> bool:
        return any(any(journal.waiting_calls()) for journal in self._journals())

    @property
    def have_had_effects(self) -> bool:
        return any(journal.effects_since(0) for journal in self._journals())

    @property
    def are_paused(self) -> bool:
        """Whether a sub-agent waits for a decision, or paused just before its decision came."""
        statuses = (journal.status for journal in self._journals())
        return self.have_pending_calls or (self._has_had_decisions and "unfinished" in statuses)

    @property
    def would_be_found_again(self) -> bool:
        """Whether running the call again would lead back to the sub-agents that are paused."""
        if any(len(journal.turns) > 1 for journal in self._journals()):
            return False
        if any(key.endswith(_TWIN) for key in self._turns):
            return False
        missed = self._stored().keys() - self._turns.keys()
        return not any(self._stored()[key].calls for key in missed)

    def _stored(self) -> Mapping[str, Journal]:
        return self._parent.journal.subagents_of(self._call_id)

    def _journals(self) -> list[Journal]:
        return [turn.journal for turn in self._turns.values()]


def _belongs_to(
    agent: Identity | None, name: str, key: str, journal: Journal, *, is_alone: bool
) -> bool:
    """Whether the journal under `key` is that of the agent which would now be called `name`."""
    if agent is None or key.startswith(name):
        return True
    if is_alone:  # a deploy may have changed the settings of the only agent with this prompt
        return all(call.block["name"] in agent.tool_names for call in journal.calls.values())
    is_of_format_2 = "-" not in key
    return is_of_format_2 and journal.history.setup in (agent.setup, None)
