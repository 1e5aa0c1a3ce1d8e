"""What a store needs from a database. docs/format.md describes the tables."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from .._conversation.entries import VERSION


class Head(NamedTuple):
    """Where a journal ends: its number of entries, and the CRC-32 of them all."""

    length: int = 0
    checksum: int = 0


class Append(NamedTuple):
    id: bytes
    before: Head
    after: Head
    lines: bytes


class Database(Protocol):
    """One connection, and one holder of leases. Its methods block, and are called from one thread.

    A method that takes a list commits it as one, and answers in the same order. No id is in a list twice.
    """

    def connect(self) -> None:
        """Make the tables if there are none. Refuse, without writing, anything but this version's format."""

    def claim(self, ids: list[bytes]) -> Sequence[Head | float]:
        """Take each lease that no other holder has, and renew. For the rest, say when that holder expires."""

    def append(self, appends: list[Append]) -> Sequence[bool]:
        """Move each journal from `before` to `after`, if its lease is ours. To repeat an append is harmless."""

    def release(self, ids: list[bytes]) -> None:
        """Give up those leases that are ours, and forget the conversations among them that are empty."""

    def delete(self, ids: list[bytes]) -> Sequence[bool]:
        """Remove each conversation, unless another holder has taken its lease."""

    def renew(self) -> None:
        """Extend all our leases."""

    def read(self, id: bytes) -> tuple[Head, bytes]:
        """A journal's head and all its lines, from one snapshot. As one row, since each row costs a turn at the GIL."""

    def select(
        self, low: bytes, high: bytes, limit: int, offset: int
    ) -> Sequence[tuple[bytes, float, int]]:
        """Id, time of the last append and length of the conversations in a range of ids, latest first."""

    def close(self) -> None:
        """Give up all leases, and disconnect."""


def check_version(version: object) -> None:
    if version != VERSION:
        raise ValueError(
            f"it has format version {version}, and this fanloop reads version {VERSION}"
        )
