"""How large a request is, and which parts of it the prompt cache may have."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence

from msgspec import Struct
from msgspec.json import encode

from .._journal.content import Block, Message

BYTES_PER_TOKEN = 4
_TOKENS_PER_FILE = 1600  # about what an image costs, however many bytes it has
LEAST_WORTH_CACHING = 1024  # tokens; a shorter prefix costs too little to wait or to ask for


class Footprint(Struct, frozen=True):
    """Estimates in tokens, and times by the event loop's clock.

    Attributes:
        total: All the request's input.
        cached: The part that the conversation's last request left in the cache, until
            `cached_until`.
        shared: The sizes of the prefixes that other conversations may have too, by their keys.
        lifetime: Seconds for which this request's entries will last.
        has_replies: The model has answered in this conversation before.
    """

    total: int = 0
    cached: int = 0
    cached_until: float = 0
    shared: Mapping[Hashable, int] = {}
    lifetime: float = 0
    has_replies: bool = False

    @property
    def is_worth_keeping(self) -> bool:
        """Whether it has much in the cache that no other conversation keeps there."""
        return self.cached - max(self.shared.values(), default=0) >= LEAST_WORTH_CACHING


def estimate_tokens(messages: Sequence[Message]) -> int:
    tokens = 0
    for message in messages:
        if message["role"] == "assistant":  # it holds no files, so its blocks need no look
            tokens += len(encode(message["content"])) // BYTES_PER_TOKEN
        else:
            tokens += _tokens(message["content"])
    return tokens


def shared_opening(message: Message, *, is_marked_at_end: bool) -> tuple[Hashable, int] | None:
    """The key and the size of a first message, as far as its first marker for the cache."""
    blocks = message["content"]
    if not isinstance(blocks, str):
        marked = [index for index, block in enumerate(blocks) if block.get("cache_control")]
        is_marked_at_end = is_marked_at_end or bool(marked)
        blocks = blocks[: marked[0] + 1] if marked else blocks
    tokens = _tokens(blocks)
    if not is_marked_at_end or tokens < LEAST_WORTH_CACHING:
        return None
    return hashlib.blake2b(encode(blocks), digest_size=16).digest(), tokens


def _tokens(content: str | Sequence[Block]) -> int:
    if isinstance(content, str):
        return len(content.encode(errors="replace")) // BYTES_PER_TOKEN
    tokens = 0
    for block in content:
        kind = block["type"]
        if kind == "tool_result":
            tokens += _tokens(block.get("content") or "") + 20  # for its id
        elif kind in ("image", "document") and (block.get("source") or {}).get("type") == "base64":
            tokens += _TOKENS_PER_FILE
        else:
            tokens += len(encode(block)) // BYTES_PER_TOKEN
    return tokens
