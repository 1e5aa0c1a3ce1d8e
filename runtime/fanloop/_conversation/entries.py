"""The journal's entries. This is the stored format: docs/format.md describes it, and a change needs a new version."""

from typing import Any, Literal, TypeAlias

from msgspec import Struct

from .._usage import Usage
from .content import Block, Content
from .mend import Message

VERSION = 1


class _Entry(Struct, frozen=True, tag=str.lower, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Input(_Entry, frozen=True):
    content: list[Block]
    source: Literal["prompt", "steering", "runtime"]


class Reply(_Entry, frozen=True):
    """`usage` is all that was spent since the last entry with one. `setup` is a hash of system prompt and tools."""

    content: list[Block]
    stop_reason: str
    usage: Usage
    setup: str
    container: dict[str, Any] | None = None
    problems: dict[str, str] = {}


class Spent(_Entry, frozen=True):
    """Usage that no reply carries: a run's last failed attempts, or its last sub-agents."""

    usage: Usage


class Started(_Entry, frozen=True):
    id: str


class Waiting(_Entry, frozen=True):
    id: str
    kind: Literal["approval", "external"]


class Decision(_Entry, frozen=True):
    id: str
    approved: bool


class Result(_Entry, frozen=True):
    id: str
    content: Content
    is_error: bool = False


class Restart(_Entry, frozen=True):
    """Requests now begin with `messages` in place of the first `replaced`. The rest lose their thinking."""

    reason: Literal["import", "compaction", "setup", "unfinished", "withdrawn"]
    messages: list[Message] = []
    replaced: int = 0


Entry: TypeAlias = Input | Reply | Spent | Started | Waiting | Decision | Result | Restart
