"""Tells which request a server's question comes from, and refuses it if that is not certain.

In the protocol of 2026, a question is the result of its request. Before that it is a request of
the server's, which names no origin: streamable HTTP may bring it in the response to its origin,
and otherwise there must be only one request that it can come from.
"""

import contextvars
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from logging import WARNING

from mcp import types

from fanloop.lowlevel import log

from ._questions import Questions, Reply

_UNCERTAIN = "The client cannot tell which of its calls this question is for. Call again."
_NOBODY = "There is nobody to answer a question about this request."


@dataclass(eq=False)
class _Origin:
    """A request. It has no `questions` if the program made it, and not a tool."""

    questions: Questions | None

    @property
    def conversation(self) -> object:
        return self.questions.conversation if self.questions else self


_origin: contextvars.ContextVar[_Origin | None] = contextvars.ContextVar("origin", default=None)


class Origins:
    """Owns the requests of one connection that the server may still be working on.

    Args:
        retire: Replaces the connection, which is the only way to be rid of abandoned requests.
    """

    def __init__(self, server: str, retire: Callable[[], None]) -> None:
        self._server = server
        self._retire = retire
        self._under_way: dict[_Origin, contextvars.Context] = {}
        self._abandoned_by: set[object] = set()  # conversations

    def __len__(self) -> int:
        return len(self._under_way)

    @property
    def is_asking(self) -> bool:
        return any(each.questions and each.questions.is_waiting for each in self._under_way)

    @contextmanager
    def track(self, questions: Questions | None) -> Iterator[None]:
        """Around a request, in the task that sends it."""
        origin = _Origin(questions)
        token = _origin.set(origin)
        self._under_way[origin] = contextvars.copy_context()
        try:
            yield
        finally:
            del self._under_way[origin]
            _origin.reset(token)

    def note_abandoned(self) -> None:
        """The current request gets no result, but the server may go on with it for any time."""
        origin = _origin.get()
        # Two conversations are enough to leave every later question in doubt.
        if origin and len(self._abandoned_by) < 2:
            self._abandoned_by.add(origin.conversation)

    def close_questions(self) -> None:
        for origin in self._under_way:
            if origin.questions:
                origin.questions.close()

    def context_for(self, arrived_in: contextvars.Context | None) -> contextvars.Context | None:
        """The context of a question's origin, judged as it arrives, in which to run `answer`."""
        if arrived_in is not None and _origin in arrived_in:
            return arrived_in
        if len(self._under_way) != 1:
            return None
        [(origin, context)] = self._under_way.items()
        if self._abandoned_by <= {origin.conversation}:
            return context
        self._retire()
        return None

    async def answer(self, context: object, params: types.ElicitRequestParams) -> Reply:
        """The client's `elicitation_callback`."""
        origin = _origin.get()
        if origin and origin.questions:
            return await origin.questions.answer(params)
        reason = _NOBODY if origin else _UNCERTAIN
        log(WARNING, "mcp_question_refused", server=self._server, reason=reason)
        return types.ErrorData(code=types.INVALID_REQUEST, message=reason)
