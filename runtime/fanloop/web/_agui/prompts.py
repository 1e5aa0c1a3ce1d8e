"""Tells from a client's messages what is new, what was edited, and what is asked for again.

A client sends its whole list each time, and the protocol has no word for an edit. So each prompt's
id records the messages that it was made of, and the next list is compared with those.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import takewhile

from ag_ui import core as ag

from ...transcript import Item, UserItem

_PREFIX = "ag-ui:"


@dataclass(frozen=True)
class Origin:
    """Where the words of a `UserItem` came from.

    Attributes:
        run: The id of the client's run, or `None` if they did not come by AG-UI.
        messages: A digest of each message's text, by its id.
    """

    item: UserItem
    run: str | None
    messages: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class Change:
    """What a list of messages asks for.

    Attributes:
        messages: Those that make up a new prompt.
        rewind: The index of the prompt that it replaces.
        lacks_history: The server has prompts that the client does not show.
        is_repeated: This very request has come before.
    """

    messages: Sequence[ag.UserMessage] = ()
    rewind: int | None = None
    lacks_history: bool = False
    is_repeated: bool = False


def prompt_id(run_id: str, messages: Sequence[ag.UserMessage]) -> str:
    """The run's id is a part of it, so a repeated request gives the same, and a regenerate not."""
    return _PREFIX + json.dumps([run_id, _digests(messages)], separators=(",", ":"))


def message_ids(items: Sequence[Item]) -> list[str]:
    """For each `UserItem`, the id by which a client knows it."""
    return [list(origin.messages)[-1] for origin in _origins(items)]


def compare(request: ag.RunAgentInput, items: Sequence[Item], *, is_under_way: bool) -> Change:
    """What the user's messages at the end of the request ask of a conversation with `items`."""
    said = [each for each in request.messages if each.role in ("user", "assistant", "tool")]
    trailing = list(takewhile(lambda message: message.role == "user", reversed(said)))
    unanswered = [message for message in reversed(trailing) if message.role == "user"]
    if not unanswered:
        return Change()
    recorded = _origins(items)
    known = {message_id: origin for origin in recorded for message_id in origin.messages}
    sent = _digests(unanswered)

    for place, message in enumerate(unanswered):
        origin = known.get(message.id)
        if origin is None:
            earlier = said[: len(said) - len(unanswered) + place]
            asked = [each.id for each in earlier if each.role == "user"]
            return _after(known.get(asked[-1]) if asked else None, recorded, unanswered[place:])
        if not origin.messages.items() <= sent.items():
            return _instead_of(origin, unanswered[place:])

    # The client has no reply to messages that the server knows. It wants another, or lost it.
    last = known[unanswered[-1].id]
    is_last_turn = last.item.turn == recorded[-1].item.turn
    if request.resume or (is_under_way and is_last_turn):
        return Change()
    if last.run == request.run_id:
        return Change(is_repeated=True)
    return _instead_of(last, [message for message in unanswered if message.id in last.messages])


def _after(
    previous: Origin | None, recorded: list[Origin], messages: Sequence[ag.UserMessage]
) -> Change:
    """New messages, which in the client's list follow `previous`.

    The turns that the client leaves out were edited away only if it has seen them. One that shows
    none of the history, as after a reload, must not lose it all.
    """
    if previous is None:
        return Change(messages=messages, lacks_history=bool(recorded))
    prompts = [each for each in recorded if each.item.source == "prompt"]
    left_out = [each for each in prompts if each.item.turn > previous.item.turn]
    if left_out and all(each.run is not None for each in left_out):
        return Change(messages=messages, rewind=left_out[0].item.turn)
    return Change(messages=messages, lacks_history=bool(left_out))


def _instead_of(origin: Origin, messages: Sequence[ag.UserMessage]) -> Change:
    """Steering cannot be taken back without its turn's prompt, so it is said anew."""
    is_prompt = origin.item.source == "prompt"
    return Change(messages=messages, rewind=origin.item.turn if is_prompt else None)


def _origins(items: Sequence[Item]) -> list[Origin]:
    words = [item for item in items if item.type == "user"]
    return [_origin(item, f"user-{number}") for number, item in enumerate(words)]


def _origin(item: UserItem, name: str) -> Origin:
    match _parse(item.id or ""):
        case [str(run), dict(messages)] if messages:
            return Origin(item, run, messages)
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
