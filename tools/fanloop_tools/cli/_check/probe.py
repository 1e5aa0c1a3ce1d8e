"""Makes a check's runs, and keeps what they show."""

import asyncio
from dataclasses import dataclass
from typing import Any, NamedTuple

import anyio

from fanloop import (
    Agent,
    Conversation,
    Event,
    Limits,
    ModelNext,
    ModelReply,
    ModelRequest,
    ModelUnavailable,
    RequestRejected,
    Retry,
    Usage,
    passes_replies,
)
from fanloop.events import RequestFinished

from .allowance import Allowance, worst_case

BUSY_STATUSES = (429, 529)  # they say nothing about a feature

_MAX_TOKENS = 800  # the answers are a few words, but the newer models think first by default
_RETRY_DELAYS = (0.5, 2)
_LONGEST_DELAY = 10
_REFRESH_DUE = 271  # seconds after the request that the refresh repeats


class SkippingLoop(asyncio.SelectorEventLoop):
    """An event loop whose clock can be put forward, so that a check need not wait for a timer."""

    _skipped = 0.0

    def time(self) -> float:
        return super().time() + self._skipped

    def skip_to(self, when: float) -> None:
        self._skipped += max(when - self.time(), 0)


class Exchange(NamedTuple):
    """A request that had its reply."""

    request: ModelRequest
    reply: ModelReply


class Refresh(NamedTuple):
    """What became of a refresh of the cache. `error` is `None` if it was answered."""

    usage: Usage
    error: str | None

    @property
    def was_too_busy(self) -> bool:
        return any(self.error == f"HTTP {status}" for status in BUSY_STATUSES)


@dataclass(frozen=True, kw_only=True)
class Target:
    """What all the probes of a check share. `timeout` is the seconds for one reply."""

    client: Any
    model: str
    timeout: float
    allowance: Allowance


class Probe:
    """Owns the evidence from the runs that try one feature, and charges them to the allowance.

    Attributes:
        exchanges, attempts, rejections: In order. A rejection that a run got past is there too.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.exchanges: list[Exchange] = []
        self.attempts: list[RequestFinished] = []
        self.rejections: list[RequestRejected] = []
        self._worst = Usage()  # of the latest request
        self._sent_at = 0.0
        self._replied = anyio.Event()

    @property
    def last(self) -> Exchange:
        return self.exchanges[-1]

    @property
    def has_timed_out(self) -> bool:
        return any("timeout passed" in (each.error or "") for each in self.attempts[-1:])

    def agent(self, *, repairs: int = 0, **settings: Any) -> Agent[None, Any]:
        """An agent on the target, with any further `settings`."""
        target = self.target

        @passes_replies
        async def guard(request: ModelRequest, next: ModelNext) -> ModelReply:
            return await self._ask(request, next, on_thread=settings.get("thread", False))

        limits = Limits(
            idle_timeout=target.timeout,
            reply_timeout=target.timeout,
            repairs=repairs,
            compactions=0,
        )
        return Agent(
            target.model,
            client=target.client,
            max_rounds=5,
            tool_timeout=None,
            limits=limits,
            retry=Retry(attempts=1),  # `_ask` retries, since each attempt must fit the allowance
            model_middleware=[guard],
            observers=[self._observe],
            **{"max_tokens": _MAX_TOKENS, **settings},
        )

    async def next_reply(self) -> None:
        """Wait until one more request has had its reply."""
        await self._replied.wait()

    async def refresh(self, conversation: Conversation) -> Refresh | None:
        """Skip to the moment at which a run that is being held up refreshes the cache.

        The server's rate limits do not skip along, so a refresh may be turned away. The run then
        sends it again, and this waits for that. Gives `None` if it sends no refresh.
        """
        allowance = self.target.allowance
        allowance.require(self._worst)
        position = conversation.charges()[-1].position
        loop = asyncio.get_running_loop()
        assert isinstance(loop, SkippingLoop)
        loop.skip_to(self._sent_at + _REFRESH_DUE)
        refresh = None
        with anyio.move_on_after(self.target.timeout + 1):
            while refresh is None or refresh.was_too_busy:
                await anyio.sleep(0.02)  # a refresh that fails has no event
                for charge in conversation.charges(after=position):
                    allowance.charge(charge.usage, charge.error, self._worst)
                    refresh = Refresh(charge.usage, charge.error)
                    position = charge.position
        return refresh

    async def _ask(self, request: ModelRequest, next: ModelNext, *, on_thread: bool) -> ModelReply:
        self._worst = worst_case(request)
        delays = list(_RETRY_DELAYS)
        while True:
            # A server that ignores `thread` answers once without the history, and once with it.
            self.target.allowance.require(self._worst + self._worst if on_thread else self._worst)
            try:
                reply = await next(request)
            except RequestRejected as error:
                self.rejections.append(error)
                raise
            except ModelUnavailable as error:
                if not delays or self.has_timed_out or _has_never_answered(error):
                    raise
                await anyio.sleep(max(delays.pop(0), min(error.retry_after or 0, _LONGEST_DELAY)))
            else:
                self.exchanges.append(Exchange(request, reply))
                self._replied.set()
                self._replied = anyio.Event()
                return reply

    def _observe(self, event: Event) -> None:
        if event.type == "request_started":
            self._sent_at = anyio.current_time()
        elif event.type == "request_finished":
            self.attempts.append(event)
            self.target.allowance.charge(event.usage, event.error, self._worst)


def _has_never_answered(error: ModelUnavailable) -> bool:
    return "has never answered" in str(error)
