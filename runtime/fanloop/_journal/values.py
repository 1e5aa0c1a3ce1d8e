"""From what a tool returned to the content of its result, in two steps.

`read_value` takes all of the value. That can be slow, so it is done where the tool ran. `fit` then
cuts the content to the room that is left, which is quick.
"""

import json
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence, Set, Sized, ValuesView
from dataclasses import fields, is_dataclass
from itertools import islice
from typing import Any

import msgspec
import pydantic_core
from pydantic import BaseModel

from .content import (
    Block,
    Content,
    as_blocks,
    calling_code,
    cut,
    encodable,
    is_blank,
    plain,
    storable,
    text_block,
)
from .media import IMAGE_CHARS, IMAGE_SIGNATURE, image_block, left_out, repair_block
from .shapes import check_blocks

ROUND_MEDIA_CHARS = 16_000_000  # keeps a request under Bedrock's 20 MB
_SCALARS = str | int | float | None
_ADVICE = "Return text, numbers, lists, dicts, models or dataclasses."
_ABOUT_ENCODING = re.compile("surrogate|utf-8", re.IGNORECASE)
_MAX_ITEMS = 1_000_000  # an endless iterator must not take all the memory

# Required fields with their types, and optional ones. Anything else is the tool's data, however
# much like a block it looks.
_RESULT_BLOCKS: dict[str, tuple[dict[str, type], set[str]]] = {
    "text": ({"text": str}, {"citations"}),
    "image": ({"source": dict}, {"transformations"}),
    "document": ({"source": dict}, {"citations", "context", "title"}),
    "search_result": ({"content": list, "source": str, "title": str}, {"citations"}),
    "browser_state": ({"tabs": list}, {"state_changes"}),
    "tool_reference": ({"tool_name": str}, set()),
}


class UnreadableValue(ValueError):
    """A value has no form that holds all its data. The message names types only, never data."""


class Room(msgspec.Struct, frozen=True, gc=False):
    """Characters of text, and of files as base64."""

    text: int
    media: int = ROUND_MEDIA_CHARS


def read_iterators(value: Any) -> Any:
    """`value` with lists in place of its iterators and lazy iterables, such as a query.

    Reading one may block or raise, may work only once, and may work only on the tool's thread.
    """
    if not _holds_iterator(value):
        return value
    try:
        return _with_lists(value)
    except RecursionError:
        raise UnreadableValue("It holds itself, or is nested too deeply.") from None


def is_slow_to_read(value: Any) -> bool:
    """Whether `read_value` may block, or has a file to encode or check."""
    if isinstance(value, _SCALARS):
        return False
    items = value if isinstance(value, list | tuple) else [value]
    has_files = any(
        isinstance(item, bytes | bytearray)
        or hasattr(item, "__array__")
        or (_is_block(item) and item["type"] in ("image", "document"))
        for item in items[:100]
    )
    return has_files or _holds_iterator(value)


def _holds_iterator(value: Any) -> bool:
    """msgspec walks a large value far faster than Python does. If it cannot, assume the worst."""

    def refuse_iterators(item: object) -> None:
        if _is_lazy(item):
            raise TypeError

    if isinstance(value, _SCALARS | bytes):
        return False
    try:
        msgspec.json.encode(value, enc_hook=refuse_iterators)
    except (TypeError, ValueError, RecursionError):
        return True
    return False


def _is_lazy(value: object) -> bool:
    """Whether a value is a source of rows, and has no other form.

    A container is none: to iterate a graph, or an element of a page, would give only a part of it.
    """
    if isinstance(value, Iterator):
        return True
    if not isinstance(value, Iterable) or isinstance(value, Container | BaseModel):
        return False
    has_own_form = any(hasattr(type(value), name) for name in ("to_csv", "tolist", "keys"))
    return not (has_own_form or is_dataclass(value) or isinstance(value, msgspec.Struct))


def _rows_of(value: Iterable[Any]) -> list[Any]:
    rows = list(islice(value, _MAX_ITEMS + 1))
    if len(rows) > _MAX_ITEMS:
        raise UnreadableValue(f"It has more than {_MAX_ITEMS:,} items. Return fewer.")
    return rows


def _with_lists(value: Any) -> Any:
    if _is_lazy(value):
        value = _rows_of(value)
    if not _holds_iterator(value):
        return value
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, dict):
        return {key: _with_lists(item) for key, item in value.items()}
    return [_with_lists(item) for item in value] if isinstance(value, list | tuple) else value


def read_value(value: Any, image_chars: int = IMAGE_CHARS) -> Content:
    """All of a value, as text or as blocks that the API accepts. Raises `UnreadableValue`.

    Its iterators must have been read by `read_iterators`.
    """
    if isinstance(value, bytes | bytearray):
        return _from_bytes(bytes(value), image_chars)
    if isinstance(value, str):
        return value
    items = value if isinstance(value, list | tuple) else [value]
    all_blocks = all(isinstance(item, str) or _is_block(item) for item in items)
    if not (all_blocks and any(map(_is_block, items))):
        return _to_json(value)
    blocks = []
    try:
        given = as_blocks(items, "A block")
        check_blocks(given)  # or the journal could not be read back
    except ValueError as error:
        raise UnreadableValue(str(error)) from error
    for block in given:
        block.pop("cache_control", None)
        if problem := repair_block(block, image_chars):
            blocks.append(left_out(block, problem))
        elif not is_blank(block):
            blocks.append(block)
    return blocks


def allowed_for(call: Block, content: Content, *, is_error: bool) -> Content:
    """`content`, with a note in place of each block that this call's result may not hold."""
    if isinstance(content, str) or not (is_error or calling_code(call)):
        return content
    where = "an error result" if is_error else "the result of a call from code execution"
    return [
        block if block["type"] == "text" else left_out(block, f"is not allowed in {where}")
        for block in content
    ]


def fit(content: Content, room: Room) -> tuple[Content, Room]:
    """`content` cut to `room`, and how much of the room it takes."""
    if isinstance(content, str):
        text = encodable(cut(content, room.text))
        if not text.strip():
            text = json.dumps(text)  # the API refuses blank text
        return text, Room(min(len(content), room.text), 0)

    kept: list[Block] = []
    text_used = 0
    media_used = 0
    missing = 0
    for block in content:
        if block["type"] in ("image", "document") and block["source"]["type"] == "base64":
            size = len(block["source"]["data"])
            if size <= room.media - media_used:
                kept.append(block)
                media_used += size
                continue
            block = left_out(block, f"is {size:,} bytes, more than this round has room for")
        left = room.text - text_used
        is_text = block["type"] == "text"
        size = len(block["text"] if is_text else pydantic_core.to_json(block))
        if is_text and left:
            kept.append(text_block(cut(block["text"], left)))
            text_used += min(size, left)
        elif size <= left:
            kept.append(block)
            text_used += size
        else:
            missing += size
    if missing:
        kept.append(text_block(f"[cut: blocks of {missing:,} characters are missing]"))
    return kept or '""', Room(text_used, media_used)


def as_data(value: Any, name: str) -> Any:
    """A value as JSON data that can be stored. Raises `UnreadableValue`, which `name` begins."""
    try:
        return storable(_through_json(value), name)
    except ValueError as error:
        raise UnreadableValue(str(error)) from error


def json_data(value: Any) -> Any:
    """Any value as JSON data, for an event."""
    try:
        return plain(_through_json(value))
    except Exception:
        return f"<{type(value).__name__}>"


def _through_json(value: Any) -> Any:
    return json.loads(_to_json(read_iterators(value)), parse_constant=str)


def _is_block(value: Any) -> bool:
    kind = value.get("type") if isinstance(value, dict) else None
    if not isinstance(kind, str) or kind not in _RESULT_BLOCKS:
        return False
    required, optional = _RESULT_BLOCKS[kind]
    if not value.keys() <= {"type", "cache_control", *required, *optional}:
        return False
    return all(isinstance(value.get(name), expected) for name, expected in required.items())


def _from_bytes(data: bytes, image_chars: int) -> Content:
    if IMAGE_SIGNATURE.match(data):
        return [image_block(data, image_chars)]
    try:
        return data.decode()
    except UnicodeDecodeError:
        return f"{len(data)} bytes, as base64: {msgspec.to_builtins(data)}"


def _to_json(value: Any) -> str:
    def nested_data(item: Any) -> Any:
        return pydantic_core.to_jsonable_python(item, bytes_mode="base64", fallback=_data_of)

    try:
        try:
            return pydantic_core.to_json(value, fallback=_data_of).decode()
        except pydantic_core.PydanticSerializationError as error:
            # Only a lone surrogate, or bytes that are not text, are worth a second pass. After any
            # other error, that would find an iterator used up, and take it for an empty one.
            if not _ABOUT_ENCODING.search(str(error)):
                raise
        return json.dumps(value, default=nested_data)
    except Exception as error:
        if isinstance(cause := error.__cause__ or error, UnreadableValue):
            raise cause from None
        raise UnreadableValue(f"It cannot be written as JSON. {_ADVICE}") from error


def _data_of(value: Any) -> Any:
    """The data of an object that JSON has no form for. Its display form may be only a part."""
    kind = type(value)
    if hasattr(kind, "to_csv"):  # a table, whose labels `tolist` would lose
        return value.to_csv()
    if hasattr(kind, "tolist"):
        return value.tolist()
    if hasattr(kind, "keys") and hasattr(kind, "__getitem__"):
        return {key: value[key] for key in value.keys()}  # noqa: SIM118 (a database row iterates values)
    if isinstance(value, Sequence | Set | Mapping | ValuesView):
        return list(value)
    if _is_lazy(value):  # inside a model, where `read_iterators` does not look
        return _rows_of(value)
    if not isinstance(value, Iterable | Sized):
        text = str(value)
        has_own_text = any("__str__" in vars(base) for base in kind.__mro__[:-1])
        is_sentinel = kind is object  # it has no data to lose
        if has_own_text or is_sentinel or not (text.startswith("<") or "..." in text):
            return text
    raise UnreadableValue(f"A value of type {kind.__name__} has no JSON form. {_ADVICE}")
