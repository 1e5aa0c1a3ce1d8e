"""How code that holds a turn follows and controls the runs that other code starts on it."""

from typing import Protocol

from .._journal.content import Prompt
from ..events import Event
from .decisions import Decision

DEFAULT_GRACE = 20  # seconds for running side effects to finish, when a run has to stop
# An engine accepts a decision in one process, and delivers it to the run in another. So a run that
# has a supervisor ends a wait this long after its deadline, and takes decisions until then.
DELIVERY_SECONDS = 0.5


class Controls(Protocol):
    """The methods of `Run` that act on it."""

    def send(self, text: Prompt, *, id: str | None = None) -> None: ...
    def decide(self, *decisions: Decision) -> None: ...
    def cancel(self) -> None: ...
    def suspend(self, grace: float) -> None: ...


class Supervisor(Protocol):
    """Hears of every run on a turn.

    Attributes:
        priority, tenant: The turn's. They replace its agent's, unless they are 0 and `None`.
    """

    priority: int
    tenant: str | None

    def on_run(self, run: Controls) -> None:
        """A run has been entered, and has done nothing yet."""

    def on_event(self, event: Event) -> None:
        """An event of that run, as its consumer would get it."""

    def will_retry(self, error: BaseException) -> bool:
        """The run has failed. If its turn will be tried again, the journal records no failure."""

    def on_store_failure(self) -> None:
        """A write has failed. Suspend the run, with the grace that its side effects are to get."""
