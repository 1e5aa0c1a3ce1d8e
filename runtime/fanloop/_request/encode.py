"""Encodes requests: the settings once for each agent, and each message once.

Cache markers move from request to request, so they are spliced into the encoded bytes.

A client of the SDK may encode the body again. So that a cache sees the same bytes by every way,
fields have one order, and floats are spelled as the SDK spells them.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from msgspec.json import encode

from .._journal.content import Block, Message, calling_code, text_block, without
from .._journal.late_results import WAIT_TOOL
from .footprint import BYTES_PER_TOKEN

_MAX_MARKERS = 4
_PIECE_BYTES = 2**17
INLINE_TOOLS_BETA = "inline-tools-2026-09-15"
EPHEMERAL = {"type": "ephemeral"}
# What changes from request to request goes last. Fields that are not named here have place 0.
_PLACES = {
    "model": -1,
    "system": 1,
    "tools": 2,
    "max_tokens": 3,
    "stream": 4,
    "messages": 5,
    "container": 6,
}
_EXPONENT = re.compile(rb"e-?\d+[,}\]]")
_STRING_OR_FLOAT = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"|(\d+[.e][-\d.e]+)')


class EncodedSettings:
    """Owns the bytes of all that stays the same from round to round. It never changes.

    Attributes:
        fingerprint: A hash of the system prompt and the tools, to which the API binds thinking.
        adds_markers: fanloop marks the messages for the cache.
        caches_setup: There is a marker at the system prompt or the tools.
        cache_lifetime: The seconds for which the entry for the messages lasts.
        setup_tokens: About how many the system prompt and the tools have.
        free_markers: How many cache markers are left for the messages.
    """

    def __init__(
        self,
        system: str | Sequence[Block] | None,
        tools: Sequence[dict[str, Any]],
        params: Mapping[str, Any],
    ) -> None:
        self.system = system
        self.tools = tools
        self.params = params
        fields = {key: value for key, value in params.items() if value is not None}
        self.betas: Sequence[str] = fields.pop("betas", ())
        self._max_tokens = fields.pop("max_tokens", None)
        fields.pop("stream", None)
        self._container = fields.pop("container", None)
        self._top_level_marker = params.get("cache_control")
        self.adds_markers = self._top_level_marker is not None or "cache_control" not in params

        blocks = [text_block(system)] if isinstance(system, str) else list(system or ())
        taken = bool(self._top_level_marker) + _count_markers([*blocks, *tools])
        self.free_markers = _MAX_MARKERS - taken
        if self.free_markers < 0:
            raise ValueError(
                f"The API allows {_MAX_MARKERS} cache_control markers; "
                "system, tools and params have more."
            )
        by_name = sorted(_unmarked(tools), key=lambda tool: str(tool.get("name")))
        setup = encode([_unmarked(blocks), by_name])
        self.fingerprint = hashlib.blake2b(setup, digest_size=8).hexdigest()
        deferred = sum(len(encode(tool)) for tool in tools if tool.get("defer_loading"))
        self.setup_tokens = max(len(setup) - deferred, 0) // BYTES_PER_TOKEN
        self.caches_setup = taken > bool(self._top_level_marker) or (
            self.adds_markers and not taken
        )
        marker = self._top_level_marker
        self.cache_lifetime = (
            3600 if isinstance(marker, dict) and marker.get("ttl") == "1h" else 300
        )

        self._head = _encode_head(fields, system, tools)
        self._marked_head = self._head
        # A marker after the system prompt and the tools lets conversations share that entry.
        if self.adds_markers and not taken:
            loaded = [tool for tool in tools if not tool.get("defer_loading")]
            if blocks:
                self._marked_head = _encode_head(fields, _marking(blocks, blocks[-1]), tools)
            elif loaded:
                self._marked_head = _encode_head(fields, None, _marking(tools, loaded[-1]))

    def with_params(self, **changes: Any) -> "EncodedSettings":
        return EncodedSettings(self.system, self.tools, {**self.params, **changes})

    def with_tools(self, tools: Sequence[dict[str, Any]]) -> "EncodedSettings":
        return EncodedSettings(self.system, tools, self.params)

    @property
    def with_inline_tools(self) -> "EncodedSettings":
        """For a request whose messages may change its tools."""
        return self if INLINE_TOOLS_BETA in self.betas else self._with_inline_tools_beta

    @cached_property
    def _with_inline_tools_beta(self) -> "EncodedSettings":
        return self.with_params(betas=[*self.betas, INLINE_TOOLS_BETA])

    @cached_property
    def without_wait(self) -> "EncodedSettings":
        """For a model that has no async tools."""
        return self.with_tools(tuple(tool for tool in self.tools if tool is not WAIT_TOOL))

    def body(
        self,
        model: str,
        history: "EncodedHistory",
        *,
        container_id: str | None,
        max_tokens: int | None,
        is_streamed: bool,
        is_reused: bool,
    ) -> list[bytes]:
        """The JSON of a `Request` with these fields, in pieces. `history` must be up to date."""
        if history.marked:
            history.limit_markers(self.free_markers)
        parts = history.recent.copy()
        if self.adds_markers and is_reused:
            marker = encode(self._top_level_marker or EPHEMERAL)
            for index in self._places_to_mark(history):
                # Before the brackets that close the last block, the content and the message.
                parts[index] = b'%b,"cache_control":%b}]}' % (parts[index][:-3], marker)

        container = self._container
        if container_id and isinstance(container, dict):
            container = {**container, "id": container_id}
        elif container_id:
            container = container_id
        head = self._head if history.marked else self._marked_head
        max_tokens = self._max_tokens if max_tokens is None else max_tokens
        start = [b'{"model":', encode(model), head]
        if max_tokens is not None:
            start += b',"max_tokens":', encode(max_tokens)
        start += b',"stream":', encode(is_streamed), b',"messages":['
        end = b'],"container":%b}' % encode(container) if container else b"]}"
        if not history.sealed:
            return [b"".join([*start, *parts.values(), end])]
        return [b"".join(start), *history.sealed, b"".join([*parts.values(), end])]

    def _places_to_mark(self, history: "EncodedHistory") -> list[int]:
        """The end, and where the last request ended, as the API looks back only 20 blocks."""
        # None goes before the user's last marker, which may have a longer lifetime.
        users_last = max(history.marked, default=0)
        places = [index for index in reversed(history.markable) if index >= users_last]
        if self._top_level_marker:
            places = [index for index in places if index != len(history.messages) - 1]
        return places[: self.free_markers - sum(history.marked.values())]


class EncodedHistory:
    """Owns the bytes of a list of messages that only grows. Each but the first has its comma.

    Attributes:
        sealed: The older messages, joined once into large pieces that are never copied again.
        recent: The others, by index.
        markable: The last two messages that can take a marker of ours.
        marked: How many markers of the user's a message has, by index.
    """

    def __init__(self, messages: Sequence[Message], edition: int = 0) -> None:
        self.messages = messages
        self.edition = edition
        self.sealed: list[bytes] = []
        self.recent: dict[int, bytes] = {}
        self.markable: list[int] = []
        self.marked: dict[int, int] = {}
        self._count = 0
        self._last: Message | None = None

    def update(self) -> None:
        """Encode the messages that are new."""
        if self._count and self.messages[self._count - 1] is not self._last:
            self._count -= 1  # input has joined the last message
            self.marked.pop(self._count, None)
            self.markable = [index for index in self.markable if index != self._count]
        for index in range(self._count, len(self.messages)):
            self._last = self.messages[index]
            blocks = _blocks(self._last)
            self.recent[index] = self._encode(index, blocks)
            if markers := _count_markers(blocks):
                self.marked[index] = markers
            if self._is_markable(index, blocks):
                self.markable = [*self.markable[-1:], index]
        self._count = len(self.messages)
        if sum(map(len, self.recent.values())) > _PIECE_BYTES:
            self._seal()

    def leave_end_unmarked(self) -> None:
        """For a request that reads what the last one has cached, but whose own end nobody will."""
        self.update()
        self.markable = [index for index in self.markable if index != self._count - 1]

    def limit_markers(self, allowed: int) -> None:
        """Drop the user's oldest markers, as a history gathers more than a request may have."""
        while (excess := sum(self.marked.values()) - allowed) > 0:
            index = min(self.marked)
            blocks = list(_blocks(self.messages[index]))
            places = [place for place, block in enumerate(blocks) if block.get("cache_control")]
            kept = max(self.marked.pop(index) - excess, 0)
            for place in places[: len(places) - kept]:
                blocks[place] = without(blocks[place], "cache_control")
            self.recent[index] = self._encode(index, blocks)
            if kept:
                self.marked[index] = kept

    def _seal(self) -> None:
        # A message whose markers may yet change stays apart, and so do those after it.
        unsettled = min([*self.markable, *self.marked, self._count - 1])
        settled = range(next(iter(self.recent)), unsettled)
        if sum(len(self.recent[index]) for index in settled) > _PIECE_BYTES:
            self.sealed.append(b"".join(map(self.recent.pop, settled)))

    def _encode(self, index: int, blocks: Sequence[Block]) -> bytes:
        message = self.messages[index]
        # The content goes last, for a marker to be spliced in at the end.
        fields = without(message, "content") if len(message) > 2 else {"role": message["role"]}
        fields["content"] = blocks
        # The search for floats is slow, so it skips a user's large files and a reply's long texts.
        has_floats = fields["role"] == "assistant" and _has_odd_floats(encode(_data_in(blocks)))
        encoded = _encode_as_the_sdk(fields) if has_floats else encode(fields)
        return (b"," if index else b"") + encoded

    def _is_markable(self, index: int, blocks: Sequence[Block]) -> bool:
        if self.messages[index]["role"] != "user" or not blocks or "cache_control" in blocks[-1]:
            return False
        # Results for calls from code execution never reach the model's context.
        return index == 0 or not any(map(calling_code, _blocks(self.messages[index - 1])))


def in_wire_order(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A request's fields in the order in which they are sent. Their values stay as they are."""
    names = sorted(fields, key=lambda name: (_PLACES.get(name, 0), name))
    return {name: fields[name] for name in names}


def _encode_as_the_sdk(value: object) -> bytes:
    """msgspec differs only in very large and very small floats: `1e16` for `1e+16`, and so on."""
    encoded = encode(value)
    return _STRING_OR_FLOAT.sub(_respell, encoded) if _has_odd_floats(encoded) else encoded


def _has_odd_floats(encoded: bytes) -> bool:
    return b"0.0000" in encoded or _EXPONENT.search(encoded) is not None


def _data_in(blocks: Sequence[Block]) -> list[object]:
    """The parts of a reply that may hold floats: its calls' inputs, and what the server adds."""
    return [
        block.get("input", block) for block in blocks if block["type"] not in ("text", "thinking")
    ]


def _respell(token: re.Match[bytes]) -> bytes:
    return repr(float(token[1])).encode() if token[1] else token[0]


def _encode_head(fields: Mapping[str, Any], system: object, tools: object) -> bytes:
    given = {key: value for key, value in (("system", system), ("tools", tools)) if value}
    members = _encode_as_the_sdk(in_wire_order({**fields, **given}))[1:-1]
    return b"," + members if members else b""


def _marking(blocks: Sequence[Block], chosen: Block) -> list[Block]:
    return [{**block, "cache_control": EPHEMERAL} if block is chosen else block for block in blocks]


def _blocks(message: Message) -> Sequence[Block]:
    content: str | Sequence[Block] = message["content"]
    return [text_block(content)] if isinstance(content, str) else content


def _count_markers(blocks: Sequence[Block]) -> int:
    return len([block for block in blocks if block.get("cache_control")])


def _unmarked(blocks: Sequence[Block]) -> list[Block]:
    return [without(b, "cache_control") if "cache_control" in b else b for b in blocks]
