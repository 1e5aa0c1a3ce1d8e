"""A run's line to the model: middleware, then retries and fallback, around single attempts."""

from collections.abc import Awaitable, Callable, Sequence
from time import perf_counter
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import anyio

from .._conversation.content import Block, plain
from .._errors import ModelUnavailable
from .._middleware import through
from .._scope import Scope
from .._settings import Retry
from ..events import ReplyDiscarded, RequestFinished, RequestStarted, TextDelta, ThinkingDelta
from .client import Line, SdkLine, default_line
from .failures import Transient
from .reply import ModelReply, ReplyBuilder, check_reply
from .request import History, ModelRequest, Setup
from .retry import Gate, Tries
from .stream import Attempt

ModelNext = Callable[[ModelRequest], Awaitable[ModelReply]]
ModelMiddleware = Callable[[ModelRequest, ModelNext], Awaitable[ModelReply]]


class EarlyStart(Protocol):
    def offer(self, block: Block) -> None:
        """A call's input is whole, though its reply may yet be discarded."""

    async def discard(self) -> None:
        """The reply was discarded, with all that it offered."""


class Model:
    def __init__(
        self,
        scope: Scope,
        client: Any,
        setup: Setup,
        retry: Retry,
        middleware: Sequence[ModelMiddleware],
    ) -> None:
        self.container_id: str | None = None
        self.attempt: Attempt | None = None  # the one whose deltas the consumer has seen
        self._scope, self._setup, self._retry, self._middleware = scope, setup, retry, middleware
        self._line: Line | None = SdkLine(client) if client else None
        self._traced = any(
            getattr(observer, "traces_requests", False) for observer in scope.observers
        )
        self._fallen_back = 0

    async def ask(
        self, request: ModelRequest, history: History | None, early: EarlyStart | None
    ) -> ModelReply:
        """Get one whole reply. `history` is the encoding of `request.messages`, where one is kept."""
        self.attempt = None
        if not self._middleware:
            return await self._retrying(request, history, early)

        shown = request.replace(messages=tuple(request.messages))
        streamed: ModelReply | None = None

        async def innermost(request: ModelRequest) -> ModelReply:
            nonlocal streamed
            self.discard("middleware asked again")
            # No early start: middleware may yet reject the reply.
            streamed = await self._retrying(
                request, history if request.messages is shown.messages else None, None
            )
            return streamed

        try:
            reply = await through(self._middleware, innermost, shown)
            if not isinstance(reply, ModelReply):
                raise TypeError(
                    f"Model middleware must return a ModelReply, as `await next(request)` does, not {reply!r}."
                )
        except Exception:
            self.discard("middleware rejected the reply")
            raise
        if reply is not streamed:
            reply = reply.replace(content=plain(reply.content))
            check_reply(reply)
            if request.purpose == "reply" and (streamed is None or reply.text != streamed.text):
                self.discard("middleware replaced the reply")
                if reply.text:
                    self._show("text", reply.text)
        return reply

    def discard(self, reason: str) -> None:
        """Withdraw the deltas that the consumer has seen, if any."""
        if self.attempt and self.attempt.builder.blocks:
            self._scope.emit(ReplyDiscarded(*self._scope.stamp(), reason, None))
        self.attempt = None

    def _show(self, kind: str, text: str) -> None:
        self._scope.emit(
            (TextDelta if kind == "text" else ThinkingDelta)(*self._scope.stamp(), text)
        )

    async def _retrying(
        self, request: ModelRequest, history: History | None, early: EarlyStart | None
    ) -> ModelReply:
        scope, retry, setup, shown = (
            self._scope,
            self._retry,
            self._setup,
            request.purpose == "reply",
        )
        line = self._line = self._line or await default_line(
            scope.shared, scope.backend.is_asyncio, self._traced
        )
        if not (
            request.system is setup.system
            and request.tools is setup.tools
            and request.params is setup.params
        ):
            setup = Setup(request.system, request.tools, request.params)
        history = history or History(request.messages)
        history.update()
        tries = None
        while True:
            model, *fallbacks = [request.model, *retry.fallback_models][self._fallen_back :]
            tries = tries or Tries(retry, self._gate(line.client, model), bool(fallbacks))
            try:
                async with tries:
                    return await self._attempt(
                        line, setup, history, model, tries.failures + 1, shown, early
                    )
            except Transient as failure:
                delay = tries.failed(failure)
                if tries.spent and not fallbacks:
                    self.discard(failure.reason)
                    raise ModelUnavailable(
                        f"{model} gave no reply (attempts: {tries.failures}): {failure}"
                    ) from failure
                if tries.spent:
                    self._fallen_back, tries, delay = self._fallen_back + 1, None, 0
                self.attempt = None
                scope.emit(ReplyDiscarded(*scope.stamp(), failure.reason, delay))
            if early:
                await early.discard()
            await anyio.sleep(delay)

    def _gate(self, client: object, model: str) -> Gate:
        values = self._scope.shared.values
        by_client = values.get("gates") or values.setdefault("gates", WeakKeyDictionary())
        gates: dict[str, Gate] = by_client.setdefault(client, {})
        return gates.get(model) or gates.setdefault(model, Gate(self._scope.backend.now))

    async def _attempt(
        self,
        line: Line,
        setup: Setup,
        history: History,
        model: str,
        number: int,
        shown: bool,
        early: EarlyStart | None,
    ) -> ModelReply:
        scope = self._scope
        builder = ReplyBuilder(
            scope.limits, self._show if shown else None, early.offer if early else None
        )
        attempt = Attempt(scope, builder)
        self.attempt = attempt if shown else None
        began, stop_reason, error_name = perf_counter(), None, None
        scope.emit(RequestStarted(*scope.stamp(), model, number))
        try:
            container_id = self.container_id if shown else None
            sending = line.send(
                setup.body(model, history, container_id), setup.betas, self._traced, number == 1
            )
            reply = await attempt.run(sending)
            stop_reason = reply.stop_reason
        except BaseException as error:
            error_name = error.reason if isinstance(error, Transient) else type(error).__name__
            raise
        finally:
            served_by, reply_id = (
                str(builder.message.get("model") or model),
                builder.message.get("id"),
            )
            # Only a fallback on the server changes the price: a gateway may name the model as it likes.
            fell_back = any(each.block["type"] == "fallback" for each in builder.blocks)
            scope.spend(served_by if fell_back else model, usage := builder.counted, builder.usage)
            took = perf_counter() - began
            scope.emit(
                RequestFinished(
                    *scope.stamp(), served_by, reply_id, stop_reason, usage, took, error_name
                )
            )
        return reply
