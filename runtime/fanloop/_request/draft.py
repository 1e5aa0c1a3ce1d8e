"""A history with changes that the journal gets only if they turn out to help."""

from msgspec import Struct

from .._journal.content import text_block
from .._journal.entries import Input, Restart, Revision
from .._journal.history import History

_CONTAINER_IS_GONE = "[Your code execution container is gone, with its files. This one is new.]"


class Draft(Struct, frozen=True):
    """With no `changes`, its `history` is the journal's own. Otherwise it is a copy."""

    history: History
    changes: tuple[Restart | Revision | Input, ...] = ()

    @property
    def has_container(self) -> bool:
        return not any(isinstance(c, Revision) and c.reason == "container" for c in self.changes)

    def then(self, change: Restart | Revision) -> "Draft":
        history = self.history.draft()
        changes = (*self.changes, change)
        if isinstance(change, Restart):
            history.restart(change)
            return Draft(history, changes)
        history.revise(change)
        if change.reason != "container":
            return Draft(history, changes)
        note = Input([text_block(_CONTAINER_IS_GONE)], "runtime")
        history.add_input(note.content)
        return Draft(history, (*changes, note))
