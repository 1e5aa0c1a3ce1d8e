"""The questions that a tool asks in mid-call, with `Context.ask`."""

from collections.abc import Callable
from functools import lru_cache
from time import time
from typing import Any

import anyio
import pydantic
from msgspec.json import encode

from .._errors import ToolError
from .._event_loop import Flag
from .._journal.content import encodable
from .._journal.entries import Answered, Waiting, deadline
from .._settings import require_at_least
from .environment import Environment

_WITHDRAWN = "The question was withdrawn."


class Unanswered(BaseException):
    """Unwinds a tool that will run again with the answer. `except Exception` lets it pass."""


class Questions:
    """Owns the questions of one attempt at a call.

    A tool that may run again is unwound at a new question, and its next attempt finds the answer in
    the journal. Any other tool stays where it is until the answer comes.

    Args:
        on_wait: Is told when a tool that stays begins to wait, and when it ends.

    Attributes:
        unanswered: The question at which the tool was unwound.
    """

    def __init__(
        self,
        environment: Environment,
        call_id: str,
        *,
        unwinds: bool,
        on_wait: Callable[[bool], None],
    ) -> None:
        self.unanswered: Waiting | None = None
        self._environment = environment
        self._call_id = call_id
        self._unwinds = unwinds
        self._on_wait = on_wait
        call = environment.turn.journal.calls.get(call_id)  # an early call is not there yet
        self._unused = list(call.answers) if call else []
        self._one_at_a_time = anyio.Lock()
        self._decided: Flag | None = None
        self._is_closed = False

    async def ask(self, question: str, type: Any, expires_after: float | None) -> Any:
        if not isinstance(question, str):
            raise TypeError(f"A question is a str, not {question.__class__.__name__}.")
        require_at_least(0, expires_after=expires_after)
        adapter = _adapter_for(type)
        while True:
            answer = await self._answer_to(encodable(question), adapter, expires_after)
            if answer.refusal is not None:
                raise ToolError(answer.refusal) from (TimeoutError() if answer.expired else None)
            try:
                return adapter.validate_json(encode(answer.value))
            except pydantic.ValidationError:
                continue  # a validator demands more than the schema says, so it is asked again

    def notice_decisions(self) -> None:
        if self._decided and not self._is_waiting:
            self._decided.set()

    def close(self) -> None:
        """The attempt has ended. A task that the tool has left behind gets no answer."""
        self._withdraw()
        self._is_closed = True
        if self._decided:
            self._decided.set()

    async def _answer_to(
        self, question: str, adapter: pydantic.TypeAdapter[Any], expires_after: float | None
    ) -> Answered:
        for index, (asked, answer) in enumerate(self._unused):
            if asked == question:
                del self._unused[index]
                return answer
        async with self._one_at_a_time:
            if self._is_closed:
                raise ToolError(_WITHDRAWN)
            now = time()
            waiting = Waiting(
                id=self._call_id,
                kind="question",
                at=now,
                info=question,
                expires_at=deadline(now, expires_after),
                schema=adapter.json_schema(),
            )
            if self._unwinds:
                self.unanswered = self.unanswered or waiting
                raise Unanswered
            return await self._stay_for(waiting)

    async def _stay_for(self, waiting: Waiting) -> Answered:
        turn = self._environment.turn
        self._decided = self._environment.loop.flag()
        turn.append(waiting)
        self._on_wait(True)
        try:
            await self._decided.wait()
        finally:
            self._withdraw()  # the tool may have been cancelled, or have stopped waiting by itself
            self._decided = None
            if not self._is_closed:
                self._on_wait(False)
        if self._is_closed:
            raise ToolError(_WITHDRAWN)
        _, answer = turn.journal.calls[self._call_id].answers[-1]
        await turn.flush()  # the tool acts on an answer only once that is durable
        return answer

    def _withdraw(self) -> None:
        if self._decided and not self._is_closed and self._is_waiting:
            self._environment.turn.append(Answered(self._call_id, refusal=_WITHDRAWN, at=time()))

    @property
    def _is_waiting(self) -> bool:
        return self._environment.turn.journal.calls[self._call_id].wait is not None


def _adapter_for(type: Any) -> pydantic.TypeAdapter[Any]:
    """Cached, since a tool that runs again asks all of its earlier questions again."""
    try:
        hash(type)
    except TypeError:  # such as `Annotated` with a list
        return pydantic.TypeAdapter(type)
    return _cached_adapter(type, repr(type))


@lru_cache(maxsize=256)
def _cached_adapter(type: Any, spelling: str) -> pydantic.TypeAdapter[Any]:
    """`spelling` is for the cache: `A | B` equals `B | A`, but a tie goes to the first."""
    return pydantic.TypeAdapter(type)
