"""The prompt cache, by the API's documented rules.

A prompt is a row of blocks: the tools, the system prompt, and then the messages. An entry is
written only where a marker stands, and stands for everything up to there. Each marker looks for an
entry at its own block and the 19 before it.
"""

import hashlib
import re
from collections import OrderedDict
from dataclasses import dataclass

from msgspec.json import encode

from ._admission import BYTES_PER_TOKEN, Request
from ._rules.request import as_blocks, holds_image, merge_turns, unmarked
from ._script import Json

_LOOKBACK = 20
_MAX_ENTRIES = 100_000
_LIFETIMES = {"5m": 300, "1h": 3600}
_UNMARKABLE = ("thinking", "redacted_thinking")
_TURN_BYTES = len('{"role":"user","content":[]}')

_MINIMUM_TOKENS = (
    (re.compile(r"opus-4-[56]|haiku-4"), 4096),
    (re.compile(r"opus-4-7|mythos-preview|haiku-3|3-5-haiku"), 2048),
    (re.compile(r"opus-4|sonnet-4|sonnet-5(?!-\d(?!\d))"), 1024),
)
_NEWEST_MINIMUM = 512


@dataclass(frozen=True)
class _Entry:
    readable_from: float
    expires_at: float
    lifetime: int


@dataclass
class _Prefix:
    """A prompt up to the end of one block. `ttl` is that of the marker there, if it has one."""

    digest: bytes
    tokens: int
    ttl: str | None


class PromptCache:
    """Owns the entries that earlier requests wrote, by the digest of their prefix."""

    def __init__(self) -> None:
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()

    def account(self, request: Request, *, first_token: float) -> Json:
        """Reads and writes for one request, and gives the input's fields of `usage`.

        What it writes can be read once its response has begun, `first_token` seconds from now.
        """
        minimum = _minimum_tokens(request.body["model"])
        prefixes = _Prompt(request).prefixes if request.tokens >= minimum else []
        marked = [
            index
            for index, prefix in enumerate(prefixes)
            if prefix.ttl and prefix.tokens >= minimum
        ]
        read = self._read(prefixes, marked, request.received)

        cached = read
        written = dict.fromkeys(_LIFETIMES, 0)
        for index in marked:
            prefix = prefixes[index]
            assert prefix.ttl is not None
            self._write(prefix.digest, _LIFETIMES[prefix.ttl], request.received, first_token)
            if prefix.tokens > cached:
                written[prefix.ttl] += prefix.tokens - cached
                cached = prefix.tokens

        usage: Json = {
            "input_tokens": request.tokens - cached,
            "cache_creation_input_tokens": cached - read,
            "cache_read_input_tokens": read,
        }
        if cached > read:
            usage["cache_creation"] = {
                f"ephemeral_{ttl}_input_tokens": tokens for ttl, tokens in written.items()
            }
        return usage

    def _read(self, prefixes: list[_Prefix], marked: list[int], now: float) -> int:
        """The tokens of the longest entry that a marker finds. Reading renews it."""
        for marker in reversed(marked):
            for prefix in reversed(prefixes[max(marker + 1 - _LOOKBACK, 0) : marker + 1]):
                entry = self._entries.get(prefix.digest)
                if entry and entry.readable_from <= now < entry.expires_at:
                    self._write(prefix.digest, entry.lifetime, now, first_token=0)
                    return prefix.tokens
        return 0

    def _write(self, digest: bytes, lifetime: int, now: float, first_token: float) -> None:
        readable_from = now + first_token
        old = self._entries.pop(digest, None)
        if old and now < old.expires_at:
            readable_from = min(readable_from, old.readable_from)
            lifetime = max(lifetime, old.lifetime)
        self._entries[digest] = _Entry(readable_from, now + lifetime, lifetime)
        if len(self._entries) > _MAX_ENTRIES:
            self._entries.popitem(last=False)


def _minimum_tokens(model: str) -> int:
    """The shortest prefix that the API caches for this model."""
    for pattern, tokens in _MINIMUM_TOKENS:
        if pattern.search(model):
            return tokens
    return _NEWEST_MINIMUM


class _Prompt:
    """The prefixes of one request. A setting enters the digest before the level that it voids."""

    def __init__(self, request: Request) -> None:
        self.prefixes: list[_Prefix] = []
        self._digest = hashlib.sha256()
        self._size = 0
        self._max_tokens = request.tokens
        self._last_markable: _Prefix | None = None

        body = request.body
        output_config = body.get("output_config") or {}
        turns = merge_turns(body["messages"])

        self._add_settings(body["model"])
        self._add_blocks(
            [tool for tool in body.get("tools") or () if not tool.get("defer_loading")]
        )
        self._add_settings(body.get("speed") == "fast", output_config.get("format"))
        self._add_blocks(as_blocks(body.get("system")))
        self._add_settings(
            body.get("tool_choice") or {"type": "auto"},
            body.get("thinking"),
            output_config.get("effort"),
            any(holds_image(turn.blocks) for turn in turns),
        )
        for turn in turns:
            self._digest.update(turn.role.encode())
            self._size += _TURN_BYTES
            self._add_blocks(turn.blocks)

        if body.get("cache_control") and self._last_markable:
            self._last_markable.ttl = _ttl([body])

    def _add_settings(self, *settings: object) -> None:
        self._digest.update(encode(settings))

    def _add_blocks(self, blocks: list[Json]) -> None:
        for block in blocks:
            # The order of keys counts within a call's input or a schema, which the model reads.
            data = encode(dict(sorted(unmarked(block).items())))
            self._digest.update(data)
            self._size += len(data)
            is_result = block.get("type") == "tool_result"
            prefix = _Prefix(
                digest=self._digest.digest(),
                tokens=min(self._size // BYTES_PER_TOKEN, self._max_tokens),
                ttl=_ttl([block, *as_blocks(block.get("content"))] if is_result else [block]),
            )
            self.prefixes.append(prefix)
            if block.get("type") not in _UNMARKABLE:
                self._last_markable = prefix


def _ttl(holders: list[Json]) -> str | None:
    """The lifetime of the first marker among these."""
    for holder in holders:
        if holder.get("cache_control"):
            return str(holder["cache_control"].get("ttl", "5m"))
    return None
