"""Counts what a run spends, and holds its turn to the budget."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from .._errors import LimitReached
from .._journal.entries import Spent, Worked
from .._settings import Budget
from .._usage import NO_USAGE
from .turn import Turn


class Payer(NamedTuple):
    """The parent run's ledger, and the call inside which a sub-agent runs."""

    ledger: "Ledger"
    call_id: str


class Ledger:
    """Owns the totals of one run. Those of its turn are in the journal, and so outlast the run.

    Attributes:
        usd: `None` once tokens have been used that have no known price.
        payer: It is charged too, and its budget holds too. It is unset when the parent's call ends.
    """

    def __init__(
        self, budget: Budget, turn: Turn, payer: Payer | None, now: Callable[[], float]
    ) -> None:
        self.usage = NO_USAGE
        self.usd: float | None = 0.0
        self.payer = payer
        self._budget = budget
        self._turn = turn
        self._now = now
        self._clocked_at = now()

    @property
    def needs_prices(self) -> bool:
        """Whether a money budget covers this run, so that an unknown price is an error."""
        return self._budget.usd is not None or bool(self.payer and self.payer.ledger.needs_prices)

    def charge(self, spent: Spent) -> None:
        """Record one request, here and in the runs above."""
        self.usage += spent.usage
        if spent.usd is None and spent.usage.total_tokens:
            self.usd = None
        elif self.usd is not None:
            self.usd += spent.usd or 0
        self._turn.append(spent)
        if self.payer:
            self.payer.ledger.charge(replace(spent, call_id=self.payer.call_id))

    def check(self) -> None:
        """Raise `LimitReached` if the tokens or the money of this turn, or one above, are gone."""
        budget = self._budget
        used = self._turn.journal.allowance
        if budget.tokens is not None and used.tokens >= budget.tokens:
            message = f"Used {used.tokens} tokens of Budget(tokens={budget.tokens})."
            raise LimitReached(message, "tokens")
        if budget.usd is not None and used.usd >= budget.usd:
            raise LimitReached(f"Used ${used.usd:.4f} of Budget(usd={budget.usd}).", "usd")
        if self.payer:
            self.payer.ledger.check()

    @property
    def is_spent(self) -> bool:
        """Whether `check` raises."""
        try:
            self.check()
        except LimitReached:
            return True
        return False

    @property
    def seconds_left(self) -> float | None:
        """Of the turn's time budget, when the time was last recorded."""
        if self._budget.seconds is None:
            return None
        return self._budget.seconds - self._turn.journal.allowance.seconds

    def record_time(self) -> None:
        """Charge the time since the last call, if there is a time budget to charge it to."""
        if self._budget.seconds is not None:
            now = self._now()
            self._turn.append(Worked(round(now - self._clocked_at, 6)))
            self._clocked_at = now
