"""A journal as users see it, and its link to a store."""

import copy
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Self

import anyio
import msgspec

from .._errors import ConversationBusy, StoreError
from .._usage import Usage
from ..events import PendingCall
from .content import plain, prompt_blocks
from .decision import Decision, decision_entries, entries_for
from .entries import VERSION, Entry, Restart
from .journal import Journal
from .mend import mend_history

Append = Callable[[int, list[bytes]], Awaitable[None]]


class _Document(msgspec.Struct):
    format: Literal["fanloop.conversation"]
    version: int
    entries: list[msgspec.Raw]


_decode_entry = msgspec.json.Decoder(Entry).decode


class Conversation:
    """Everything that was said and done. A run updates it in place, so it is there after a cancel or an error."""

    def __init__(self) -> None:
        self._journal = Journal()
        self._append: Append | None = None
        self._saved = 0
        self._busy = False
        self._memory: dict[Any, Any] = {}
        self._encoded: Any = None  # the model's cache of encoded messages

    def __repr__(self) -> str:
        return f"<Conversation of {len(self._journal.messages)} messages, {len(self._journal.open)} open calls>"

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the history as Messages API dicts."""
        return msgspec.to_builtins(self._journal.messages)  # type: ignore[no-any-return]

    @property
    def usage(self) -> Usage:
        return self._journal.usage

    @property
    def pending(self) -> list[PendingCall]:
        """The calls that wait for a decision or an answer."""
        return [
            PendingCall(
                call_id, call.block["name"], copy.deepcopy(call.block["input"]), call.waiting
            )
            for call_id, call in self._journal.open.items()
            if call.waiting
        ]

    @property
    def entries(self) -> list[bytes]:
        """The journal, one JSON object an entry."""
        return list(map(msgspec.json.encode, self._journal.entries))

    @classmethod
    def from_entries(cls, entries: Iterable[bytes], *, append: Append | None = None) -> Self:
        """Replay a journal. Raises `ValueError` if it is damaged.

        A store passes `append(position, entries)`, which must make the entries durable, all or none, if and only if
        the stored journal has exactly `position` entries. It is not cancelled, so it must bound its own time.
        """
        self = cls()
        for number, entry in enumerate(entries):
            try:
                self._journal.add(_decode_entry(entry))
            except (ValueError, LookupError, TypeError, RecursionError) as error:
                raise ValueError(
                    f"Entry {number} of the conversation is damaged: {error!r}"
                ) from error
        self._append, self._saved = append, len(self._journal.entries)
        return self

    @classmethod
    def from_messages(cls, messages: Iterable[Any]) -> Self:
        """Take over a Messages API history, of dicts or SDK objects, and mend what the API would refuse."""
        self = cls()
        self._journal.add(Restart("import", mend_history(plain(list(messages)))))
        return self

    def to_json(self) -> str:
        entries = list(map(msgspec.Raw, self.entries))
        return msgspec.json.encode(_Document("fanloop.conversation", VERSION, entries)).decode()

    @classmethod
    def from_json(cls, data: str | bytes) -> Self:
        """The reverse of `to_json`. Raises `ValueError` for damaged data or a newer format."""
        try:
            text = (
                data.removeprefix("\ufeff") if isinstance(data, str) else data.decode("utf-8-sig")
            )
            document = msgspec.json.decode(text, type=_Document)
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"This is not a conversation as to_json() writes it: {error}"
            ) from error
        if document.version != VERSION:
            raise ValueError(
                f"The conversation has format version {document.version}; this fanloop reads {VERSION}."
            )
        return cls.from_entries(map(bytes, document.entries))

    async def approve(self, call_id: str) -> None:
        """Let a pending call run, with exactly the input shown, when the conversation is next run."""
        await self.decide(Decision(call_id, "approve"))

    async def deny(self, call_id: str, reason: str = "") -> None:
        """Refuse a pending call of either kind. The model is given `reason`."""
        await self.decide(Decision(call_id, "deny", reason))

    async def answer(self, call_id: str, value: Any) -> None:
        """Give the result of a call to an external tool: anything that a tool could return."""
        await self.decide(Decision(call_id, "answer", value))

    async def decide(self, *decisions: Decision) -> None:
        """Record several decisions in one write, all or none.

        Raises `ValueError` if one names a call that does not wait, or waits for another kind.
        """
        entries = entries_for(decisions, self._journal)
        self._claim()
        try:
            # Stored first, so that a decision which the store refused is not acted on.
            await self._save(*entries)
            for entry in entries:
                self._journal.add(entry)
        finally:
            self._busy = False

    def has_recorded(self, decision: Decision) -> bool:
        """Whether this very decision is in the journal, as after a delivery that was repeated."""
        return all(entry in self._journal.entries for entry in decision_entries(decision))

    async def add_prompt(self, prompt: str | Sequence[str | Mapping[str, Any]]) -> None:
        """Record a prompt without running it. A later `agent.run(conversation=...)` answers it."""
        content = prompt_blocks(prompt)
        self._claim()
        try:
            self._journal.add_prompt(content)
            await self._save()
        finally:
            self._busy = False

    def _claim(self) -> None:
        if self._busy:
            raise ConversationBusy(
                "The conversation is in use. Await its run or decision first, or use run.send()."
            )
        self._busy = True

    async def _save(self, *upcoming: Entry) -> None:
        """Hand the store all that it lacks, in one batch. Only the holder of the claim calls this."""
        if self._append and (entries := [*self._journal.entries[self._saved :], *upcoming]):
            try:
                with anyio.CancelScope(shield=True):
                    await self._append(self._saved, list(map(msgspec.json.encode, entries)))
            except StoreError:
                raise
            except Exception as error:
                raise StoreError(f"The conversation could not be saved: {error!r}") from error
            self._saved += len(entries)
