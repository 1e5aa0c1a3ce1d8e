"""Encodes requests. Settings are encoded once per agent and each message once; cache markers are spliced in."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec
from msgspec.json import encode

from .._conversation.content import Block, text_block
from .._conversation.mend import Message

_MAX_MARKERS = 4
_PIECE = 2**17
_EPHEMERAL = {"type": "ephemeral"}


class ModelRequest(msgspec.Struct, frozen=True):
    """What model middleware sees. Change it with `replace`, never in place; a change holds for this request only."""

    model: str
    system: str | Sequence[Block] | None
    tools: Sequence[dict[str, Any]]
    params: Mapping[str, Any]
    messages: Sequence[Message]
    purpose: Literal["reply", "summary"]
    run_id: str
    round: int
    deps: Any

    def replace(self, **changes: Any) -> "ModelRequest":
        return msgspec.structs.replace(self, **changes)


class Setup:
    """The part of a request that stays the same from round to round."""

    def __init__(
        self,
        system: str | Sequence[Block] | None,
        tools: Sequence[dict[str, Any]],
        params: Mapping[str, Any],
    ) -> None:
        self.system, self.tools, self.params = system, tools, params
        fields = {key: value for key, value in params.items() if value is not None}
        self.betas: Sequence[str] = fields.pop("betas", ())
        self._container = fields.pop("container", None)
        self._automatic = params.get("cache_control")
        self._caching = self._automatic is not None or "cache_control" not in params
        blocks = [text_block(system)] if isinstance(system, str) else list(system or ())
        self._free = _MAX_MARKERS - bool(self._automatic) - _markers([*blocks, *tools])
        if self._free < 0:
            raise ValueError(
                f"The API allows {_MAX_MARKERS} cache_control markers; system, tools and params have more."
            )
        self.fingerprint = hashlib.blake2b(
            encode(
                [
                    _unmarked(blocks),
                    sorted(_unmarked(tools), key=lambda tool: str(tool.get("name"))),
                ]
            ),
            digest_size=8,
        ).hexdigest()

        def head(system: object, tools: object) -> bytes:
            given = {
                key: value for key, value in {"system": system, "tools": tools}.items() if value
            }
            return b"," + encode({**fields, **given, "stream": True})[1:-1]

        self._plain = self._marked = head(system, tools)
        # A marker after the system prompt and tools lets conversations share their cache entry.
        if self._caching and self._free == _MAX_MARKERS:
            if blocks:
                self._marked = head(
                    [*blocks[:-1], {**blocks[-1], "cache_control": _EPHEMERAL}], tools
                )
            elif last := next(
                (tool for tool in reversed(tools) if not tool.get("defer_loading")), None
            ):
                self._marked = head(
                    None, [{**t, "cache_control": _EPHEMERAL} if t is last else t for t in tools]
                )

    def body(self, model: str, history: "History", container_id: str | None) -> list[bytes]:
        """The request, in pieces."""
        history.limit_markers(self._free)
        parts = history.recent.copy()
        free = self._free - sum(history.marked.values()) if self._caching else 0
        # One marker at the end, and one where the last request ended: the API looks back only 20 blocks from each.
        # None goes before the user's last, which may have a longer TTL.
        anchors = [
            index for index in history.markable[::-1] if index >= max(history.marked, default=0)
        ]
        if self._automatic:
            anchors = [index for index in anchors if index != len(history.messages) - 1]
        for index in anchors[:free]:
            parts[index] = b'%b,"cache_control":%b}]}' % (
                parts[index][:-3],
                encode(self._automatic or _EPHEMERAL),
            )
        container = self._container
        if container_id:
            container = (
                {**container, "id": container_id} if isinstance(container, dict) else container_id
            )
        end = b'],"container":%b}' % encode(container) if container else b"]}"
        head = self._plain if history.marked else self._marked
        start = [b'{"model":', encode(model), head, b',"messages":[']
        if not history.sealed:
            return [b"".join([*start, *parts.values(), end])]
        return [b"".join(start), *history.sealed, b"".join([*parts.values(), end])]


class History:
    """Encoded messages, each but the first with its leading comma. Older ones are joined once into large pieces."""

    def __init__(self, messages: Sequence[Message]) -> None:
        self.messages = messages
        self.sealed: list[bytes] = []
        self.recent: dict[int, bytes] = {}
        self.markable: list[int] = []  # the last two messages that can take a marker of ours
        self.marked: dict[int, int] = {}  # how many markers of the user's a message has
        self._count = 0
        self._last: Message | None = None

    def update(self) -> None:
        if (
            self._count and self.messages[self._count - 1] is not self._last
        ):  # input joined an unsent message
            self._count -= 1
            self.marked.pop(self._count, None)
            self.markable = [index for index in self.markable if index != self._count]
        for index in range(self._count, len(self.messages)):
            self._last = message = self.messages[index]
            blocks = _blocks(message)
            self.recent[index] = self._encode(index, blocks)
            if markers := _markers(blocks):
                self.marked[index] = markers
            if (
                message["role"] == "user"
                and blocks
                and "cache_control" not in blocks[-1]
                and not self._in_code(index)
            ):
                self.markable = [*self.markable[-1:], index]
        self._count = len(self.messages)
        if sum(map(len, self.recent.values())) > _PIECE:
            # A message whose markers may yet change stays apart, and so do those after it.
            settled = range(
                next(iter(self.recent)), min([*self.markable, *self.marked, self._count - 1])
            )
            if sum(len(self.recent[index]) for index in settled) > _PIECE:
                self.sealed.append(b"".join(map(self.recent.pop, settled)))

    def limit_markers(self, allowed: int) -> None:
        """Drop the user's oldest markers, as a long conversation gathers more than a request may have."""
        while (excess := sum(self.marked.values()) - allowed) > 0:
            index = min(self.marked)
            blocks = list(_blocks(self.messages[index]))
            places = [place for place, block in enumerate(blocks) if block.get("cache_control")]
            keep = max(self.marked.pop(index) - excess, 0)
            for place in places[: len(places) - keep]:
                [blocks[place]] = _unmarked([blocks[place]])
            self.recent[index] = self._encode(index, blocks)
            if keep:
                self.marked[index] = keep

    def _encode(self, index: int, blocks: Sequence[Block]) -> bytes:
        return (b"," if index else b"") + encode(
            {"role": self.messages[index]["role"], "content": blocks}
        )

    def _in_code(self, index: int) -> bool:
        """Results for calls from code execution never reach the model's context, so there is nothing to cache."""
        return index > 0 and any(
            (block.get("caller") or {}).get("tool_id")
            for block in _blocks(self.messages[index - 1])
        )


def live_container(container: dict[str, Any] | None) -> str | None:
    """The id of an earlier run's container. One that has expired would fail every later request."""
    with suppress(KeyError, TypeError, ValueError):
        if container and datetime.fromisoformat(container["expires_at"]) < datetime.now(UTC):
            return None
    return container["id"] if container else None


def _blocks(message: Message) -> Sequence[Block]:
    content = message["content"]
    return [text_block(content)] if isinstance(content, str) else content


def _markers(blocks: Sequence[Block]) -> int:
    return len([block for block in blocks if block.get("cache_control")])


def _unmarked(blocks: Sequence[Block]) -> list[Block]:
    return [
        {k: v for k, v in b.items() if k != "cache_control"} if "cache_control" in b else b
        for b in blocks
    ]
