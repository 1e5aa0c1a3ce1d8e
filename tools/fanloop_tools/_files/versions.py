"""Knows which version of each file a conversation has read, so that a write loses no change."""

import hashlib
import threading
from collections import OrderedDict
from dataclasses import dataclass, field, replace
from pathlib import Path

from fanloop import Context

_MAX_FILES = 1000


def version_of(data: bytes) -> str:
    """A name for this content. A file's size and times can stay the same when it changes."""
    return hashlib.sha256(data).hexdigest()[:16]


@dataclass(frozen=True)
class _Known:
    """The version of a file that the model last met.

    Attributes:
        unread_from: Set while the model catches up with somebody else's change, which may be
            anywhere in the file: the first line that it has not yet read again.
        shown_after: The reply whose read has brought the model up to date, if one did.
    """

    version: str
    unread_from: int | None = None
    shown_after: int | None = field(default=None, compare=False)


class KnownVersions:
    """What one conversation knows of the files that it used most recently. Safe in any thread.

    Forgetting a file is safe: it must then be read again before it is replaced.
    """

    def __init__(self) -> None:
        self._files: OrderedDict[Path, _Known] = OrderedDict()
        self._lock = threading.Lock()

    @classmethod
    def of(cls, ctx: Context | None) -> "KnownVersions":
        """The conversation's record, for all its file tools. A direct call's is empty."""
        if ctx is None:
            return cls()
        known: KnownVersions = ctx.memory.setdefault(__name__, cls())
        return known

    def is_current(self, file: Path, version: str) -> bool:
        """Whether the model has caught up with this version of the file."""
        with self._lock:
            return self._files.get(file) == _Known(version)

    def note_read(
        self, file: Path, version: str, start_line: int, next_line: int | None, *, reply: int | None
    ) -> None:
        """The model was shown the lines from `start_line` up to `next_line`, or to the end."""
        with self._lock:
            if self._files.get(file) == _Known(version):
                self._files.move_to_end(file)
                return
            known = self._files.get(file, _Known(version))
            unread_from = known.unread_from if known.version == version else 1
            if unread_from is not None and start_line <= unread_from:
                unread_from = None if next_line is None else max(unread_from, next_line)
            self._keep(file, _Known(version, unread_from, shown_after=reply))

    def note_write(self, file: Path, version: str) -> None:
        """The model wrote all of the file."""
        with self._lock:
            self._keep(file, _Known(version))

    def note_edit(self, file: Path, *, before: str, after: str) -> None:
        """The model changed a piece. That tells it nothing of what others have changed."""
        with self._lock:
            known = self._files.get(file)
            if known and known.version == before:
                self._keep(file, replace(known, version=after))

    def forget(self, file: Path) -> bool:
        """Drop a file that is gone, and say whether it was known."""
        with self._lock:
            return self._files.pop(file, None) is not None

    def check_replaceable(
        self, file: Path, version: str, *, claimed: str, reply: int | None
    ) -> None:
        """Raise `ValueError`, with what the model should do, unless it knows this version.

        It knows the version that it has read here, or that its call names as `claimed`.
        """
        if claimed == version:
            return
        with self._lock:
            known = self._files.get(file)
        if known is None:
            raise ValueError("it exists, and may hold what you have not seen. Read it first")
        unread_from = known.unread_from if known.version == version else 1
        if unread_from is not None:
            raise ValueError(
                f"it has changed since you read it. Read it again, from line {unread_from} to its "
                "end, and keep that change in what you write"
            )
        if reply is not None and known.shown_after == reply:
            raise ValueError(
                "you read it in this same reply, so you had not seen it yet. Write it again, and "
                "keep what should stay"
            )

    def _keep(self, file: Path, known: _Known) -> None:
        self._files[file] = known
        self._files.move_to_end(file)
        if len(self._files) > _MAX_FILES:
            self._files.popitem(last=False)
