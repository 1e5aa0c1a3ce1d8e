"""The changes of the latest turns, kept in a file so that another process can take them back."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from .versions import Step, Version

_MAX_TURNS = 50
_MAX_BYTES = 512 * 2**20


@dataclass
class TurnChanges:
    """What is known of one turn.

    Attributes:
        is_recording: A step has begun, and has not been added yet.
        gap: Why some of its changes are not in `steps`.
    """

    steps: list[Step] = field(default_factory=list)
    unwatched: list[str] = field(default_factory=list)
    is_recording: bool = False
    gap: str | None = None

    def versions(self) -> Iterator[Version]:
        """Those that have a copy."""
        changes = (change for step in self.steps for change in step.values())
        return (version for change in changes for version in change if version and version.blob)


class History:
    """Owns the turns' changes and their file. Making it and `save` block.

    Attributes:
        turns: By their names, the oldest first.
    """

    def __init__(self, file: Path) -> None:
        self._file = file
        try:
            # msgspec's own JSON refuses the surrogates that stand for odd bytes in a file's name.
            self.turns = msgspec.convert(json.loads(file.read_bytes()), dict[str, TurnChanges])
        except (FileNotFoundError, ValueError):  # the second after a power cut
            self.turns = {}
        for turn in self.turns.values():
            if turn.is_recording:
                turn.gap = "The program was killed while a tool ran."
                turn.is_recording = False

    def sizes(self) -> dict[str, int]:
        """Of the contents that the turns need, by their ids."""
        return {each.blob: each.size for turn in self.turns.values() for each in turn.versions()}

    def save(self) -> None:
        """Drop what is over the bounds, and write the rest."""
        for name in list(self.turns)[:-_MAX_TURNS]:
            del self.turns[name]
        for turn in self.turns.values():
            if sum(self.sizes().values()) <= _MAX_BYTES:
                break
            turn.steps.clear()
            turn.gap = "The copies were dropped to save space."
        draft = self._file.with_suffix(".tmp")
        draft.write_text(json.dumps(self.turns, default=vars))
        draft.replace(self._file)
