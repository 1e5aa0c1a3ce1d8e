"""A journal as users see it."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from time import time
from typing import Any, Literal, Self

import msgspec

from ._journal.content import Prompt
from ._journal.entries import VERSION, Reply, Spent
from ._journal.importing import import_history
from ._journal.journal import Journal, Status
from ._journal.media import prompt_blocks
from ._journal.spans import total_cost
from ._journal.transcript import read_transcript
from ._turn import closing, commands
from ._turn.decisions import Decision, is_recorded, pending_calls
from ._turn.turn import Append, Turn
from ._usage import Usage
from .events import PendingCall
from .transcript import Item, UserItem


class _Document(msgspec.Struct):
    format: Literal["fanloop.conversation"]
    version: int
    entries: list[msgspec.Raw]


@dataclass(frozen=True, kw_only=True)
class Charge:
    """What one request cost.

    Attributes:
        position: Its place in the journal, which makes it unique within its conversation.
        usd: At list prices. `None` without the `prices` extra, or for a model with no known price.
        call_id: The call inside which a sub-agent made the request, if one did.
        time: When the request ended, in Unix seconds.
        error: Why it failed, in a few words that hold nothing private.
    """

    position: int
    usage: Usage
    usd: float | None = None
    model: str = ""
    request_id: str | None = None
    call_id: str | None = None
    time: float | None = None
    error: str | None = None


class Conversation:
    """Everything that was said and done.

    A run updates it in place, so it is there after a cancel or an error. It serves one run or
    change at a time, and raises `ConversationBusy` for a second, except that a run takes decisions.
    If it came from a store, each method that changes it returns once the change is stored. If that
    raises or is cancelled outside a run, the conversation and its store both have the change, or
    neither has.

    Attributes:
        turn: What the runtime works on. It is not for programs to use, and changes freely.
    """

    def __init__(self) -> None:
        self.turn = Turn()

    def __repr__(self) -> str:
        return f"<Conversation of {len(self._journal.history.messages)} messages, {self.status}>"

    @property
    def _journal(self) -> Journal:
        return self.turn.journal

    # Reading

    @property
    def memory(self) -> dict[Hashable, Any]:
        """What its tools get as `Context.memory`. It is not stored, and a rewind empties it."""
        return self.turn.memory

    @property
    def status(self) -> Status:
        """Where the last turn stands. It is `unfinished` while it runs, and after a crash."""
        return self._journal.status

    @property
    def error(self) -> str | None:
        """The name of the exception's class, while the status is `failed`."""
        ending = self._journal.ending
        return ending.error if ending else None

    @property
    def error_message(self) -> str | None:
        """That exception's text. It is for operators, since it may hold anything."""
        ending = self._journal.ending
        return ending.message if ending else None

    @property
    def stop_reason(self) -> str | None:
        """Why the last reply ended, such as `end_turn` or `blocked`. `None` after newer input."""
        return self._journal.last_stop

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the history, as Messages API dicts. For a screen, use `transcript`.

        After a cancel, it shows the open calls as a new prompt would close them, so that the API
        accepts it.
        """
        sendable = closing.sendable_messages(self._journal)
        messages: list[dict[str, Any]] = msgspec.to_builtins(sendable)
        return messages

    def transcript(self) -> list[Item]:
        """The user's words, the replies and the calls, those that a summary has replaced too.

        It has each call's true state, such as `denied` or `unknown`, its times, and the work of
        sub-agents. It leaves out the notes that fanloop writes to the model.
        """
        return read_transcript(self._journal.entries)

    @property
    def pending(self) -> list[PendingCall]:
        """The calls that wait for a decision or an answer, those of sub-agents included."""
        return pending_calls(self._journal)

    @property
    def usage(self) -> Usage:
        """What all its runs and their sub-agents have used."""
        return self._journal.usage

    @property
    def usd(self) -> float | None:
        """What that has cost. `None` without the `prices` extra, or if a price is unknown."""
        return total_cost(self._journal.entries)

    def charges(self, after: int = -1) -> list[Charge]:
        """The cost of each request whose `position` is greater than `after`."""
        after = max(after, -1)  # a slice would count from the end
        charges = []
        for position, entry in enumerate(self._journal.entries[after + 1 :], after + 1):
            if isinstance(entry, Spent):
                charge = Charge(
                    position=position,
                    usage=entry.usage,
                    usd=entry.usd,
                    model=entry.model,
                    request_id=entry.request_id,
                    call_id=entry.call_id,
                    time=entry.at or None,
                    error=entry.error,
                )
                charges.append(charge)
            elif isinstance(entry, Reply) and entry.usage:
                charges.append(Charge(position=position, usage=entry.usage))
        return charges

    # Changing

    async def approve(
        self, call_id: str, *, by: str | None = None, input: dict[str, Any] | None = None
    ) -> None:
        """Let a pending call run at the next resume, with exactly the input shown or `input`.

        `input` replaces all the arguments, and must fit the pending call's `schema`. The result
        begins with a line that tells the model of the edit. A call from the server's code execution
        cannot be edited, since code reads its result.
        """
        await self.decide(Decision(call_id, "approve", by=by, input=input))

    async def deny(self, call_id: str, reason: str = "", *, by: str | None = None) -> None:
        """Refuse a pending call of any kind. The model, or the tool that asks, gets `reason`."""
        await self.decide(Decision(call_id, "deny", reason, by))

    async def answer(self, call_id: str, value: Any, *, by: str | None = None) -> None:
        """Answer a question, or give an external call any result that a tool could return.

        A result is cut at the default of `Limits.result_chars`, whatever the agent's limits are.
        """
        await self.decide(Decision(call_id, "answer", value, by))

    async def time_out(self, call_id: str, *, by: str | None = None) -> None:
        """End a wait now as its deadline would, so that a test need not wait for that."""
        await self.decide(Decision(call_id, "time_out", by=by))

    async def decide(self, *decisions: Decision) -> None:
        """Record several decisions in one write, all or none. A run in progress acts on them.

        If only some of the pending calls are decided, those run, and the turn pauses again.

        Raises `TooLate` if one names a call that was decided, has expired or was cancelled. Raises
        a plain `ValueError` if it names any other that does not wait, is of the wrong kind for its
        call, or gives a value that does not fit.
        """
        while self.turn.closing:
            await self.turn.closing.wait()
        if self.turn.decide_in_run:
            self.turn.decide_in_run(decisions)
            await self.turn.confirm()
        else:
            await self.turn.commit(commands.decide(self._journal, decisions, time()))

    def has_recorded(self, decision: Decision) -> bool:
        """Whether this very decision is in the journal, as after a delivery that was repeated."""
        return is_recorded(decision, self._journal)

    async def add_prompt(self, prompt: Prompt, *, id: str | None = None) -> None:
        """Record a prompt without running it. A later `agent.run(conversation=...)` answers it.

        A prompt whose `id` is recorded already is ignored, so a delivery can be repeated.
        """
        await self.turn.commit(commands.prompt(self._journal, prompt_blocks(prompt), time(), id))

    async def send(self, text: Prompt, *, id: str | None = None) -> None:
        """Steer the last turn while no run has it. `id` is as for `add_prompt`."""
        await self.turn.commit(commands.steer(self._journal, prompt_blocks(text), time(), id))

    async def cancel(self) -> None:
        """End the last turn while no run has it, and close the calls that wait.

        It does nothing to a turn that is answered or has failed. A resume can still carry a
        cancelled turn on.
        """
        await self.turn.commit(commands.cancel(self._journal, time()))

    async def rewind(self, to: int | UserItem = -1) -> list[dict[str, Any]]:
        """Go back to before a prompt, by default the last, and return that prompt.

        Run it again to regenerate an answer, or run another to edit it. Nothing is erased from the
        journal, and the next prompt tells the model of the side effects that were not undone.

        Args:
            to: The prompt's index, counted as in a list, or its item in the transcript.
        """
        index = to.turn if isinstance(to, UserItem) else to
        if not isinstance(index, int):
            raise TypeError(f"rewind takes a prompt's index or its transcript item, not {to!r}.")
        index = self._journal.turn_index(index)
        prompt: list[dict[str, Any]] = msgspec.to_builtins(self._journal.turns[index].prompt)
        await self.turn.commit(commands.rewind(self._journal, index, time()))
        return prompt

    # Saving and loading

    @property
    def entries(self) -> list[bytes]:
        """The journal, one JSON object an entry."""
        return list(map(msgspec.json.encode, self._journal.entries))

    @classmethod
    def from_entries(cls, entries: Iterable[bytes], *, append: Append | None = None) -> Self:
        """Replay a journal. Raises `ValueError` if it is damaged.

        A store passes `append(position, entries)`, which must make the entries durable, all or
        none, if and only if the stored journal has exactly `position` entries. It is not
        cancelled, so it must bound its own time.
        """
        self = cls()
        self.turn = Turn.load(entries, append, checks_blocks=True)
        return self

    @classmethod
    def from_messages(cls, messages: Iterable[Any]) -> Self:
        """Take over a Messages API history, of dicts or SDK objects, and make it sendable.

        What the API accepts is kept, including `system` messages and cache markers. A call without
        a result gets an error result, and a result without a call becomes labelled text. A history
        that does not end in the model's text is `unfinished`, and can be resumed.
        """
        self = cls()
        self.turn.append(import_history(list(messages)))
        return self

    def to_json(self) -> str:
        """The whole conversation as text, which `from_json` reads."""
        entries = list(map(msgspec.Raw, self.entries))
        return msgspec.json.encode(_Document("fanloop.conversation", VERSION, entries)).decode()

    @classmethod
    def from_json(cls, data: str | bytes) -> Self:
        """The reverse of `to_json`. Raises `ValueError` for damaged data or a newer format."""
        if not isinstance(data, str | bytes | bytearray):
            raise TypeError(f"from_json takes the text of to_json(), not {type(data).__name__}.")
        try:
            text = data if isinstance(data, str) else data.decode()
            document = msgspec.json.decode(text.removeprefix("\ufeff"), type=_Document)
        except (ValueError, RecursionError) as error:
            message = f"This is not a conversation as to_json() writes it: {error}"
            raise ValueError(message) from error
        if not 1 <= document.version <= VERSION:
            raise ValueError(
                f"The conversation has format version {document.version}; "
                f"this fanloop reads versions 1 to {VERSION}."
            )
        return cls.from_entries(map(bytes, document.entries))
