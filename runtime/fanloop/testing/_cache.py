"""The prompt cache, by the API's documented rules.

A prompt is a row of blocks: the tools, the system prompt, and then the messages. An entry is
written only where a marker stands, and stands for everything up to there. Each marker looks for an
entry at its own position and the 19 before it. A position is a block or, on the Claude API, a run
of calls or of results.
"""

import hashlib
import re
from collections import OrderedDict
from dataclasses import dataclass

from msgspec.json import encode

from ._admission import BYTES_PER_TOKEN, Request
from ._rules.request import as_blocks, holds_image, merge_turns, unmarked
from ._rules.tool_changes import defines_tools
from ._script import Json

_LOOKBACK = 20
_MAX_ENTRIES = 100_000
_LIFETIMES = {"5m": 300, "1h": 3600}
_UNMARKABLE = ("thinking", "redacted_thinking")
_RUNS = ("tool_use", "tool_result")
_WEB_TOOLS = ("web_search_", "web_fetch_")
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
    position: int
    ttl: str | None


@dataclass(frozen=True)
class Lookup:
    """What the cache held for a request when it came.

    Attributes:
        usage: The input's fields of the reply's `usage`.
        read: Each prefix up to the longest that was found.
        marked: The prefixes that end in a marker, and are long enough to be cached.
    """

    usage: Json
    read: list[_Prefix]
    marked: list[_Prefix]


class PromptCache:
    """Owns the entries that earlier requests wrote, by the digest of their prefix."""

    def __init__(self) -> None:
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()

    def look_up(self, request: Request) -> Lookup:
        """Changes nothing, since the request may yet be refused or fail."""
        minimum = _minimum_tokens(request.body["model"])
        prefixes = _Prompt(request).prefixes if request.tokens >= minimum else []
        markers = [
            index
            for index, prefix in enumerate(prefixes)
            if prefix.ttl and prefix.tokens >= minimum
        ]
        found = prefixes[: self._blocks_found(prefixes, markers, request.received)]
        marked = [prefixes[index] for index in markers]

        read = found[-1].tokens if found else 0
        cached = read
        written = dict.fromkeys(_LIFETIMES, 0)
        for prefix in marked:
            if prefix.ttl and prefix.tokens > cached:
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
        return Lookup(usage, found, marked)

    def commit(self, lookup: Lookup, *, received: float, begins: float) -> None:
        """Renews each entry along what was read, and writes one at each marker.

        Lifetimes run from when the request was `received`. A new entry can be read once the
        response `begins`.
        """
        for prefix in lookup.read:
            entry = self._entries.get(prefix.digest)
            if entry and received < entry.expires_at:
                self._write(prefix.digest, entry.lifetime, received, begins)
        for prefix in lookup.marked:
            assert prefix.ttl is not None
            self._write(prefix.digest, _LIFETIMES[prefix.ttl], received, begins)

    def _blocks_found(self, prefixes: list[_Prefix], markers: list[int], now: float) -> int:
        """How many blocks the longest entry has that a marker finds."""
        for marker in reversed(markers):
            for index in range(marker, -1, -1):
                if prefixes[marker].position - prefixes[index].position >= _LOOKBACK:
                    break
                entry = self._entries.get(prefixes[index].digest)
                if entry and entry.readable_from <= now < entry.expires_at:
                    return index + 1
        return 0

    def _write(self, digest: bytes, lifetime: int, received: float, begins: float) -> None:
        entry = _Entry(begins, received + lifetime, lifetime)
        old = self._entries.pop(digest, None)
        if old and received < old.expires_at:
            entry = _Entry(
                readable_from=min(begins, old.readable_from),
                expires_at=max(entry.expires_at, old.expires_at),
                lifetime=max(lifetime, old.lifetime),
            )
        self._entries[digest] = entry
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
        self._position = 0
        self._runs = _RUNS if request.platform == "anthropic" else ()
        self._max_tokens = request.tokens
        self._last_markable: _Prefix | None = None

        body = request.body
        output_config = body.get("output_config") or {}
        turns = merge_turns(body["messages"])
        tools = [tool for tool in body.get("tools") or () if not tool.get("defer_loading")]

        # Beside no loaded tool, one that a message defines changes how the prompt begins.
        self._add_settings(body["model"], not tools and defines_tools(turns))
        self._add_blocks([tool for tool in tools if not _is_web_tool(tool)])
        self._add_blocks([tool for tool in tools if _is_web_tool(tool)])
        self._add_settings(
            body.get("speed") == "fast",
            output_config.get("format"),
            any(_enables_citations(turn.blocks) for turn in turns),
        )
        self._add_blocks(as_blocks(body.get("system")))
        self._add_settings(
            {"type": "auto", "disable_parallel_tool_use": False} | (body.get("tool_choice") or {}),
            body.get("thinking"),
            output_config.get("effort"),
            output_config.get("task_budget"),
            body.get("context_management"),
            sorted(request.betas),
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
        previous_kind = None
        for block in blocks:
            kind = block.get("type")
            if kind != previous_kind or kind not in self._runs:
                self._position += 1
            previous_kind = kind
            # The order of keys counts within a call's input or a schema, which the model reads.
            data = encode(dict(sorted(unmarked(block).items())))
            self._digest.update(data)
            self._size += len(data)
            is_result = kind == "tool_result"
            prefix = _Prefix(
                digest=self._digest.digest(),
                tokens=min(self._size // BYTES_PER_TOKEN, self._max_tokens),
                position=self._position,
                ttl=_ttl([block, *as_blocks(block.get("content"))] if is_result else [block]),
            )
            self.prefixes.append(prefix)
            if kind not in _UNMARKABLE:
                self._last_markable = prefix


def _is_web_tool(tool: Json) -> bool:
    """The API describes such a tool in the system prompt, and so after all the others."""
    return str(tool.get("type")).startswith(_WEB_TOOLS)


def _enables_citations(blocks: list[Json]) -> bool:
    for block in blocks:
        match block:
            case {"citations": {"enabled": True}}:
                return True
            case {"type": "tool_result", "content": list(parts)} if _enables_citations(parts):
                return True
    return False


def _ttl(holders: list[Json]) -> str | None:
    """The lifetime of the first marker among these."""
    for holder in holders:
        if holder.get("cache_control"):
            return str(holder["cache_control"].get("ttl", "5m"))
    return None
