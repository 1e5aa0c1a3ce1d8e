"""How the command ends: one exit code for each ending, and one line that explains it."""

import re
from typing import IO, Any

import click

import fanloop

from ._text import one_line

BUG = 1
BAD_INPUT = 2
PAUSED = 3
MISMATCH = 14
SOME_FAILED = 15
CHECK_FAILED = 16
CHECK_UNSETTLED = 17
SIGNALLED = 128  # plus the signal's number, as shells report it
READER_GONE = SIGNALLED + 13  # SIGPIPE, which Windows does not define
ERROR_CODES: dict[type[Exception], int] = {
    fanloop.LimitReached: 4,
    fanloop.Refused: 5,
    fanloop.ReplyCutOff: 6,
    fanloop.ContextOverflow: 7,
    fanloop.ModelUnavailable: 8,
    fanloop.RequestRejected: 9,
    fanloop.InvalidOutput: 10,
    fanloop.UnexpectedStop: 11,
    fanloop.StoreError: 12,
    fanloop.ConversationBusy: 13,
}
# An error may quote a DSN that was given in the wrong place.
_PASSWORD = re.compile(r"(?<=://)\S*:\S*(?=@)|(?<=password=)('[^']*'|\S+)")


def code_of(error: Exception) -> int:
    """The exit code for an error. One that has none of its own counts as a bug."""
    return next((code for kind, code in ERROR_CODES.items() if isinstance(error, kind)), BUG)


class Exit(click.ClickException):
    """Ends the command with this code, and the message as one safe line on stderr."""

    def __init__(self, message: str, code: int = BAD_INPUT) -> None:
        super().__init__(message)
        self.exit_code = code  # type: ignore[misc]

    def show(self, file: IO[Any] | None = None) -> None:
        """Click calls this just before it exits."""
        message = _PASSWORD.sub("***", self.message)
        click.echo(f"fanloop: {one_line(message, limit=10_000)}", err=True)
