"""Tells from a client's messages what is new, what was edited, and what is asked for again.

A client sends its whole list each time, and the protocol has no word for an edit. So each prompt's
id records the messages that it was made of, and the next list is compared with those. A list cannot
tell a wish for another answer from a retry, nor an edit from a tab that is behind. So a rewind that
is only inferred never passes over a side effect.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import takewhile

from ag_ui import core as ag

from ... import Conversation
from ...transcript import Item, UserItem
from .._errors import conflict, unprocessable
from .attachments import Block
from .files import is_file, is_inline, stand_in

_PREFIX = "ag-ui:"


@dataclass(frozen=True)
class Origin:
    """Where the words of a `UserItem` came from.

    Attributes:
        run: The id of the client's run, or `None` if they did not come by AG-UI.
        messages: A digest of each message's text, by its id.
        kept: How many of the first files are the server's, from a prompt that this one replaced.
    """

    item: UserItem
    run: str | None
    messages: dict[str, str]
    kept: int = 0

    @property
    def message_id(self) -> str:
        """The history shows the words as one message, which has this id."""
        return list(self.messages)[-1]

    @property
    def stand_ins(self) -> list[Block]:
        """The parts that the history has for the user's PDFs."""
        documents = [block for block in self._files[self.kept :] if block["type"] == "document"]
        pdfs = filter(is_inline, documents) if self.run else ()
        return [stand_in("document", pdf["source"]["data"]) for pdf in pdfs]

    @property
    def hidden_files(self) -> list[Block]:
        """The files that the server added, and of which the history shows nothing."""
        return [
            block
            for place, block in enumerate(self._files)
            if place < self.kept
            or not (is_inline(block) and (self.run or block["type"] == "image"))
        ]

    @property
    def _files(self) -> list[Block]:
        return list(filter(is_file, self.item.content))

    def has(self, message: ag.UserMessage) -> bool:
        """Whether `message` has the text that the client sent, or that the history gave it."""
        return _digest(_text(message)) in (self.messages[message.id], _digest(self.item.text))


@dataclass(frozen=True, kw_only=True)
class Change:
    """What a list of messages asks for.

    Attributes:
        messages: Those that make up a new prompt.
        rewind: The index of the prompt that it replaces.
        kept: The files of that prompt which the client cannot send back.
        lacks_history: The server has words that the client does not show.
        is_repeated: The request has come before, and is no reason to resume the last turn.
    """

    messages: Sequence[ag.UserMessage] = ()
    rewind: int | None = None
    kept: Sequence[Block] = ()
    lacks_history: bool = False
    is_repeated: bool = False


def prompt_id(run_id: str, change: Change) -> str:
    """The run's id is a part of it, so a repeated request gives the same, and a regenerate not."""
    record: list[object] = [run_id, _digests(change.messages)]
    if change.kept:
        record.append(len(change.kept))
    return _PREFIX + json.dumps(record, separators=(",", ":"))


def origins(items: Sequence[Item]) -> list[Origin]:
    """One for each `UserItem`."""
    words = [item for item in items if item.type == "user"]
    return [_origin(item, f"user-{number}") for number, item in enumerate(words)]


class Comparison:
    """A request's messages beside a conversation, whose transcript is `items`.

    Args:
        remove_omitted: The list may take back the later turns that it leaves out.
    """

    def __init__(
        self,
        request: ag.RunAgentInput,
        conversation: Conversation,
        items: Sequence[Item],
        *,
        remove_omitted: bool,
    ) -> None:
        self._request = request
        self._status = conversation.status
        self._journal = conversation.turn.journal
        self._remove_omitted = remove_omitted
        self._recorded = origins(items)
        self._known = {id: origin for origin in self._recorded for id in origin.messages}
        said = [each for each in request.messages if each.role in ("user", "assistant", "tool")]
        self._asked = [each for each in said if each.role == "user"]
        count = len(list(takewhile(lambda message: message.role == "user", reversed(said))))
        self._unanswered = self._asked[len(self._asked) - count :]

    def change(self) -> Change:
        """What the user's messages at the end of the list ask for. It may raise a 409 or a 422."""
        for place, message in enumerate(self._unanswered):
            replaced = self._known.get(_replaced_id(message) or "")
            origin = self._known.get(message.id)
            if origin and origin.has(message):
                continue
            messages = self._unanswered[place:]
            # An edit back to an earlier text looks just like a retry from before the first edit.
            may_edit_back = origin and len(messages) == 1 and self._may_take_back(origin)
            if self._was_taken_back(message) and not may_edit_back:
                continue
            if replaced:
                return self._instead_of(replaced, messages)
            return self._edit(origin, messages) if origin else self._addition(messages)
        return self._repetition() if self._unanswered else Change()

    def _edit(self, origin: Origin, messages: Sequence[ag.UserMessage]) -> Change:
        if origin.item.source == "prompt" and self._may_have_effects(origin):
            raise conflict(
                "This edit would take back a turn that has had side effects, or is still running. "
                "To do so, send the message under a new id, with the metadata "
                '{"fanloop": {"replaces": "<its old id>"}}.'
            )
        return self._instead_of(origin, messages)

    def _addition(self, messages: Sequence[ag.UserMessage]) -> Change:
        """A client that shows none of the history, as after a reload, has edited nothing away."""
        earlier = self._asked[: -len(messages)]
        previous = self._known.get(earlier[-1].id) if earlier else None
        if previous is None:
            return Change(messages=messages, lacks_history=bool(self._recorded))
        omitted = self._omitted_from(previous)
        if omitted and self._may_take_back(omitted[0]):
            return self._instead_of(omitted[0], messages)
        has_missed_a_reply = len(messages) < len(self._unanswered)
        return Change(messages=messages, lacks_history=bool(omitted) or has_missed_a_reply)

    def _repetition(self) -> Change:
        """The client has no reply to a message that came before. It wants another, or lost it."""
        message = self._unanswered[-1]
        last = self._known.get(message.id)
        if self._request.resume:
            return Change()
        if last is None or not last.has(message) or last.run == self._request.run_id:
            return Change(is_repeated=True)
        is_last_turn = last.item.turn == self._recorded[-1].item.turn
        if self._may_take_back(last) and not (is_last_turn and self._status == "paused"):
            return self._instead_of(last, [])
        return Change(is_repeated=not is_last_turn)

    def _instead_of(self, origin: Origin, messages: Sequence[ag.UserMessage]) -> Change:
        """Steering cannot be taken back without its turn's prompt, so it is said anew."""
        if origin.item.source != "prompt":
            return Change(messages=messages, lacks_history=True)
        earlier = self._unanswered[: len(self._unanswered) - len(messages)]
        return Change(
            messages=[*(each for each in earlier if each.id in origin.messages), *messages],
            rewind=origin.item.turn,
            kept=origin.hidden_files,
        )

    def _may_take_back(self, origin: Origin) -> bool:
        """Whether a list with no edit in it may rewind to before `origin`."""
        if origin.item.source != "prompt" or self._may_have_effects(origin):
            return False
        return all(self._remove_omitted and each.run for each in self._omitted_from(origin))

    def _may_have_effects(self, origin: Origin) -> bool:
        """From the turn of `origin` on. A turn that is running may have one at any moment."""
        before = self._journal.turns[origin.item.turn].before.effects
        return self._status == "unfinished" or bool(self._journal.effects_since(before))

    def _omitted_from(self, origin: Origin) -> list[Origin]:
        """The user's words, from `origin` on, that the list lacks in whole or in part."""
        sent = _digests(self._asked)
        start = next(place for place, each in enumerate(self._recorded) if each is origin)
        return [
            each
            for each in self._recorded[start:]
            if (each.item.text or any(map(is_file, each.item.content)))
            and not each.messages.keys() <= sent.keys()
            and sent.get(each.message_id) != _digest(each.item.text)
        ]

    def _was_taken_back(self, message: ag.UserMessage) -> bool:
        """Whether the conversation once had a message, with this text, that it now lacks."""
        record = json.dumps(_digests([message]), separators=(",", ":"))[1:-1]
        return any(record in id for id in self._journal.input_ids)


def _replaced_id(message: ag.UserMessage) -> str | None:
    match message.metadata:
        # A message keeps its metadata, so under its own id each later edit would be explicit too.
        case {"fanloop": {"replaces": str(id)}} if id != message.id:
            return id
        case {"fanloop": {"replaces": _}}:
            raise unprocessable(
                "metadata.fanloop.replaces takes the id of an earlier message of the user's. "
                "The message that replaces it needs a new id."
            )
    return None


def _origin(item: UserItem, name: str) -> Origin:
    match _parse(item.id or ""):
        case [str(run), dict(messages)] if messages:
            return Origin(item, run, messages)
        case [str(run), dict(messages), int(kept)] if messages:
            return Origin(item, run, messages, kept)
    return Origin(item, None, {item.id or name: _digest(item.text)})


def _parse(id: str) -> object:
    """Any caller may have chosen the id, so it need not be what it seems."""
    try:
        return json.loads(id.removeprefix(_PREFIX)) if id.startswith(_PREFIX) else None
    except (ValueError, RecursionError):
        return None


def _digests(messages: Sequence[ag.UserMessage]) -> dict[str, str]:
    return {message.id: _digest(_text(message)) for message in messages}


def _text(message: ag.UserMessage) -> str:
    if isinstance(message.content, str):
        return message.content
    return "\n".join(part.text for part in message.content if part.type == "text")


def _digest(text: str) -> str:
    return sha256(text.encode(errors="surrogatepass")).hexdigest()[:12]
