"""The Messages API's blocks and messages, which fanloop keeps as the dicts that they are."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, TypeAlias

import pydantic_core
from pydantic import BaseModel

Block: TypeAlias = dict[str, Any]
Message: TypeAlias = dict[str, Any]
Content: TypeAlias = str | list[Block]
Prompt: TypeAlias = str | Sequence[str | Mapping[str, Any]]

THINKING = ("thinking", "redacted_thinking", "connector_text")
SERVER_CALLS = ("server_tool_use", "mcp_tool_use")

_ORDINARY = frozenset({"text", "tool_use", *THINKING})
_type_of = itemgetter("type")
_MAX_DIGITS = 4299  # Python converts 4,300 characters between text and integer, a sign included
_TOO_LARGE = 10**_MAX_DIGITS
_MAX_DEPTH = 200  # well within what can be encoded and decoded on a stack that is in use


def text_block(text: str) -> Block:
    return {"type": "text", "text": text}


def user_message(blocks: list[Block]) -> Message:
    return {"role": "user", "content": blocks}


def reply_text(blocks: Iterable[Block]) -> str:
    """A reply's text as it was streamed: its text blocks, with nothing between them."""
    return "".join([block["text"] for block in blocks if block["type"] == "text"])


def content_text(content: str | Sequence[Mapping[str, Any]]) -> str:
    """A result's content as plain text, a line for each block. An image reads `[image]`."""
    if isinstance(content, str):
        return content
    return "\n".join(str(block.get("text", f"[{block['type']}]")) for block in content)


def citations_of(blocks: Iterable[Block]) -> list[dict[str, Any]]:
    return [
        citation
        for block in blocks
        if block["type"] == "text"
        for citation in block.get("citations") or ()
    ]


def reports_error(server_result: Block) -> bool:
    """Whether the block that holds the result of a server's call says that it failed."""
    content = server_result.get("content")
    is_error = isinstance(content, dict) and str(content.get("type")).endswith("_error")
    return is_error or bool(server_result.get("is_error"))


def is_blank(block: Block) -> bool:
    return block["type"] == "text" and not (block.get("text") or "").strip()


def means_another_pass(block: Block) -> bool:
    """Whether the server read the input again after this block, and so counted it again."""
    return "tool_use_id" in block or block["type"] in ("fallback", "compaction")


def of_the_server(reply: Iterable[Block]) -> list[Block]:
    """The blocks that may tell of the server's own work, such as its calls."""
    return [block for block in reply if block["type"] not in _ORDINARY]


def has_calls(blocks: Iterable[Block]) -> bool:
    """Whether a reply calls a tool of ours. The server's calls do not count."""
    return "tool_use" in map(_type_of, blocks)


def ids_of_calls(blocks: Iterable[Block]) -> list[str]:
    return [block["id"] for block in blocks if block["type"] == "tool_use"]


def is_result(block: Block) -> bool:
    return bool(block["type"] == "tool_result")


def calling_code(call: Block) -> str | None:
    """The id of the code execution that made this call, or `None` if the model made it itself."""
    caller: dict[str, str] = call.get("caller") or {}
    return caller.get("tool_id")


def without(block: Block, field: str) -> Block:
    return {key: value for key, value in block.items() if key != field}


def cut(text: str, chars: int) -> str:
    """At most `chars` of `text`, and a marker. Both ends stay, since a log's verdict comes last."""
    if len(text) <= chars:
        return text
    tail = chars // 5
    marker = f"\n[cut: {len(text) - chars:,} of {len(text):,} characters are missing here]\n"
    return text[: chars - tail] + marker + text[len(text) - tail :]


def encodable(text: str) -> str:
    """Spell out lone surrogates, which UTF-8 cannot carry."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def plain(value: Any) -> Any:
    """A copy of some content as JSON data, with the SDK's objects as the dicts they came from."""
    if isinstance(value, str):
        return encodable(value)
    if isinstance(value, Mapping):
        return {encodable(str(key)): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | Iterator):
        return [plain(item) for item in value]
    if isinstance(value, BaseModel):
        fields = value.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False)
        return plain(fields)
    if isinstance(value, int) and abs(value) >= _TOO_LARGE:
        raise ValueError(f"An integer has more than {_MAX_DIGITS:,} digits. Give it as a string.")
    try:
        data = pydantic_core.to_jsonable_python(value)
    except UnicodeDecodeError:
        raise ValueError("JSON cannot hold raw bytes. Give a file's data as base64.") from None
    return data if type(data) is type(value) else plain(data)


def storable(value: Any, name: str, depth: int = _MAX_DEPTH) -> Any:
    """`plain`, for content that will be stored and read back. `name` begins an error's text."""
    try:
        data = plain(value)
        if not is_deeper_than([data], depth + 1):
            return data
    except RecursionError:
        pass
    raise ValueError(f"{name} is nested more than {depth} levels deep.")


def as_blocks(content: Any, name: str = "The content", depth: int = _MAX_DEPTH) -> list[Any]:
    """A `storable` copy of text, a block, or a list of either, as a list of blocks."""
    if isinstance(content, str):
        return [text_block(encodable(content))]
    items = storable(content, name, depth)
    if not isinstance(items, list):
        items = [items]
    return [text_block(item) if isinstance(item, str) else item for item in items]


def is_deeper_than(value: dict[str, Any] | list[Any], depth: int) -> bool:
    """Whether JSON data nests more than `depth` objects and lists. It does not recurse."""
    level = [value]
    for _ in range(depth):
        level = [
            child
            for node in level
            for child in (node.values() if isinstance(node, dict) else node)
            if isinstance(child, dict | list)
        ]
        if not level:
            return False
    return True
