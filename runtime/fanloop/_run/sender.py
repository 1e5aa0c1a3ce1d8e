"""Sends one request of a run, through the agent's model middleware."""

from functools import partial
from typing import Literal
from weakref import WeakKeyDictionary

from .._calls.environment import Environment
from .._config import RunConfig
from .._journal.journal import Journal
from .._request.middleware import ask_through
from .._request.model import Exchange, Model
from .._request.reply import ModelReply
from .._request.request import ModelRequest
from .._request.threads import Ask, Thread

_threads: WeakKeyDictionary[Journal, Thread] = WeakKeyDictionary()


class Sender:
    """The one way from a run to its model, for replies and for summaries."""

    def __init__(self, config: RunConfig, environment: Environment, model: Model) -> None:
        self._config = config
        self._emitter = environment.emitter
        self._deps = environment.deps
        self._model = model
        journal = environment.turn.journal
        self._thread = _threads.setdefault(journal, Thread()) if config.uses_threads else None

    @property
    def request_id(self) -> str | None:
        return self._model.request_id

    async def send(self, exchange: Exchange, purpose: Literal["reply", "summary"]) -> ModelReply:
        config = self._config
        ask: Ask = self._model.ask
        if self._thread and purpose == "reply":
            ask = partial(self._thread.ask, ask)
        if not config.model_middleware:
            return await ask(config.model, exchange)
        settings = exchange.settings
        original = ModelRequest(
            model=config.model,
            system=settings.system,
            tools=settings.tools,
            params=settings.params,
            messages=tuple(exchange.history.messages),
            purpose=purpose,
            run_id=self._emitter.run_id,
            round=self._emitter.round,
            deps=self._deps,
        )

        async def send(request: ModelRequest) -> ModelReply:
            return await ask(request.model, exchange.changed_to(request, original))

        charge = self._model.charge_for_middleware
        return await ask_through(config.model_middleware, send, charge, original, exchange.preview)
