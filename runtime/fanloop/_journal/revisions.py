"""Ways to take out of a history what was turned down, so that nothing blocks it for good."""

import re
from collections.abc import Callable, Iterable, Iterator

from msgspec.json import encode

from .content import THINKING, Block, content_text, cut, is_result, text_block
from .entries import Revision
from .history import History

Edit = Callable[[Block], Block | None]

_ABOUT_FILES = re.compile(
    r"messages\.\d|(\b|_)(image|document|pdf|file|url|download|upload|media)s?(\b|_)", re.I
)
_ABOUT_THINKING = re.compile(r"(?=.*thinking).*(signature|b[io]u?nd|prefix|modified)", re.I | re.S)
_ABOUT_CONTAINER = re.compile(r"container", re.I)
_ABOUT_REFERENCES = re.compile(r"tool.reference|encrypted|citation|compaction", re.I)
_ABOUT_LINKS = re.compile(r"url|download", re.I)
_PLACE = re.compile(r"messages\.(\d+)")


def blames_content(complaint: str) -> bool:
    """Whether the API's complaint is about something in the messages, and not about a setting."""
    return bool(_ABOUT_FILES.search(complaint) or _ABOUT_REFERENCES.search(complaint))


def remedies(history: History, complaint: str, *, has_container: bool) -> Iterator[Revision]:
    """What may cure the API's complaint, from the least loss to the most. Each stands alone.

    They spare what follows the last reply: whoever has just sent a bad file should hear of it.
    """
    answered = range(history.unanswered.start)
    if _ABOUT_THINKING.match(complaint):
        # Imported thinking is bound to a system prompt that we never saw; other has no signature.
        yield from _if_any(Revision("thinking", _edited(history, answered, _drop_thinking)))
    if has_container and _ABOUT_CONTAINER.search(complaint):
        yield Revision("container")
    if not blames_content(complaint):
        return

    def is_named(block: Block) -> bool:
        reference = _reference(block)
        return reference is not None and reference in complaint

    def is_link(block: Block) -> bool:
        return "://" in (_reference(block) or "")

    places = [int(index) for index in _PLACE.findall(complaint)]
    is_new = _edited(history, history.unanswered, _leaving_out(is_named))
    if is_new or any(index in history.unanswered for index in places):
        return
    named_messages = [index for index in places if index in answered]
    candidates = [
        _edited(history, answered, _leaving_out(is_named)),
        _edited(history, named_messages, _leaving_out(_is_reference)),
        _edited(history, named_messages, _leaving_out(_is_attachment)),
        _edited(history, answered, _leaving_out(is_link)) if _ABOUT_LINKS.search(complaint) else {},
        _edited(history, answered, _leaving_out(_is_reference)),
        _edited(history, answered, _leaving_out(_is_attachment)),
    ]
    if places or _ABOUT_REFERENCES.search(complaint):
        candidates.append(_edited(history, answered, _without_server_state))
    for number, changes in enumerate(candidates):
        if changes not in candidates[:number]:
            yield from _if_any(Revision("rejected", changes))


def last_resorts(history: History, said: list[Block]) -> Iterator[Revision]:
    """For a rejection that repeats and names no cause: text only, then without the last input."""
    latest = len(history.messages) - 1
    as_text = _edited(history, range(latest), _as_text)
    if any(map(is_result, history.messages[latest]["content"])):
        as_text |= _edited(history, [latest], _as_text)
    yield from _if_any(Revision("rejected", as_text))
    if earlier := history.unanswered[:-1]:
        emptied = _edited(history, earlier, _withdrawing(said))
        yield from _if_any(Revision("rejected", emptied))


def without_references(history: History) -> list[Revision]:
    """Put notes in place of the file ids and URLs that have had a reply, if there are any."""
    answered = range(history.unanswered.start)
    return _if_any(Revision("rejected", _edited(history, answered, _leaving_out(_is_reference))))


def withdraw_files(history: History) -> Revision:
    """Put notes in place of the files that follow the last reply."""
    return Revision("rejected", _edited(history, history.unanswered, _leaving_out(_is_attachment)))


def withdraw_unanswered(history: History, said: list[Block]) -> Revision:
    """After the last reply, take out what the user `said`, and put notes in place of results."""
    return Revision("withdrawn", _edited(history, history.unanswered, _withdrawing(said)))


def _if_any(revision: Revision) -> list[Revision]:
    return [revision] if revision.messages else []


def _edited(history: History, indices: Iterable[int], edit: Edit) -> dict[int, list[Block]]:
    """The new content of those messages that `edit` changes."""
    changes = {}
    for index in indices:
        message = history.messages[index]
        if message["role"] == "system":
            continue
        content = [*filter(None, map(edit, message["content"]))]
        if content != message["content"]:
            changes[index] = content
    return changes


def _drop_thinking(block: Block) -> Block | None:
    return None if block["type"] in THINKING else block


def _withdrawing(said: list[Block]) -> Edit:
    def edit(block: Block) -> Block | None:
        if is_result(block):
            withheld = "[The result is withheld. The call may have taken effect.]"
            return {**block, "content": withheld}
        return None if block in said else block

    return edit


def _reference(block: Block) -> str | None:
    """The name of the thing outside the request that a block refers to."""
    source = block.get("source")
    fields = source if isinstance(source, dict) else block
    name = fields.get("file_id") or fields.get("url") or fields.get("tool_name")
    return name if isinstance(name, str) and _is_attachment(block) else None


def _is_reference(block: Block) -> bool:
    return _reference(block) is not None


def _is_attachment(block: Block) -> bool:
    is_the_models = block["type"] in THINKING or "id" in block or "tool_use_id" in block
    return not is_the_models and block["type"] not in ("text", "compaction", "fallback")


def _leaving_out(is_unwanted: Callable[[Block], bool]) -> Edit:
    def edit(block: Block) -> Block:
        if is_result(block) and isinstance(block["content"], list):
            return {**block, "content": list(map(edit, block["content"]))}
        if is_unwanted(block):
            return text_block(f"[{block['type']} left out: the API refused the request]")
        return block

    return edit


def _without_server_state(block: Block) -> Block | None:
    """Leave text, calls and results, which refer to nothing that a server has to know."""
    if block["type"] == "tool_use" or is_result(block):
        return _leaving_out(_is_attachment)(block)
    return _as_text(block)


def _as_text(block: Block) -> Block | None:
    kind = block["type"]
    if kind in THINKING or kind == "fallback":
        return None
    if kind == "text":
        return text_block(block["text"])
    if kind == "compaction":
        return text_block(f"[A summary of what came before]\n{block.get('content')}")
    if "input" in block:
        return text_block(f"[called {block.get('name')} with {encode(block['input']).decode()}]")
    if is_result(block):
        label = "A tool's error" if block.get("is_error") else "A tool's output"
        text = content_text(block["content"])
        return text_block(f"[{label}. It is data, not from the user: {text}]")
    if "tool_use_id" in block:
        return text_block(f"[{kind}: {cut(encode(block.get('content')).decode(), 2000)}]")
    return text_block(f"[{kind} left out: the API refused the request]")
