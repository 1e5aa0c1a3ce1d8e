"""The commands that others have posted to a held turn."""

from uuid import uuid4

import anyio

from .. import StoreError
from ..stores._turn_store import Posting, StoredTurn, TurnLease, TurnStore
from . import _commands
from ._commands import Cancel, Command


class Mailbox:
    """Owns the commands that the holder has read, until the stored journal has their effect.

    Commands are numbered from 1, and each is read once. A failover can lose commands, whose numbers
    then go to new ones. So after a reconnection all are read again, and told apart by their ids.

    Attributes:
        unhandled: The commands that were read, and whose effect may not be stored, in order.
        handled: Commands up to this number may be removed.
    """

    def __init__(self, turns: TurnStore, lease: TurnLease, row: StoredTurn) -> None:
        self.unhandled = _commands.decode(row.commands)
        self.handled = row.posted - len(self.unhandled)
        self._last_read = row.posted
        self._known = {command.id for command in self.unhandled}
        self._reconnections = turns.reconnections
        self._turns = turns
        self._lease = lease
        self._key = row.key
        self._has_mail = anyio.Event()

    @property
    def is_in_doubt(self) -> bool:
        """Whether the numbers that were read may have gone to other commands since."""
        return self._last_read > 0 and self._reconnections != self._turns.reconnections

    def notify(self, number: int) -> None:
        """The command with this number is stored. It may have been read already."""
        if number > self._last_read or self.is_in_doubt:
            self._has_mail.set()

    async def wait(self) -> None:
        """Wait for word of a command that is not yet read."""
        await self._has_mail.wait()
        self._has_mail = anyio.Event()

    async def fetch(self) -> list[Command]:
        """Read the commands that are new, and return them."""
        reconnections = self._turns.reconnections
        starts_over = self.is_in_doubt
        row = await self._lease.read(commands_after=0 if starts_over else self._last_read)
        new = _commands.decode(row.commands)
        if starts_over:
            new = [command for command in new if command.id not in self._known]
            self.handled = 0
        elif row.posted < self._last_read:
            raise StoreError(f"The store has lost commands of conversation {self._lease.id!r}.")
        self._reconnections = reconnections
        self._last_read = row.posted
        self._known.update(command.id for command in new)
        self.unhandled += new
        return new

    async def post_cancel(self) -> None:
        """Store the holder's own cancel as a command, so that later decisions are refused."""
        await self._turns.post(Posting(self._key, _commands.encode(Cancel(uuid4().hex))))
        await self.fetch()

    def mark_handled(self) -> None:
        """The stored journal has the effect of every command that was read."""
        self.handled = self._last_read
        self.unhandled = []
