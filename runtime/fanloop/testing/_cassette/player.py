"""Answers runs from a tape, strictly, and with no client or connection."""

from collections import defaultdict, deque
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import anyio
from anyio.lowlevel import checkpoint

from ..._calls.execution import current_execution
from ..._config import RunConfig
from ..._errors import ToolError
from ..._journal.content import content_text
from ..._request.failures import status_failure
from ..._request.request import Request
from ..._request.transports.protocol import Receiver
from ..._tools.context import Call, ToolMiddleware, ToolNext
from .._script import Failure, Json
from .difference import describe, nearest
from .tape import Exchange, HttpError, Tape, comparable, enclosing_call_id, key_of

RunTools: TypeAlias = Literal["all", "read_only", "none"]

_ADVICE = "If the change is meant, record the cassette again."


class CassetteMismatch(AssertionError):
    """The runs in a cassette's block have not done what was recorded. The message says where."""


class Player:
    """The `Transport` of one block's runs. It owns which exchanges they have used.

    Attributes:
        mismatch: The first one. A sub-agent's would be lost as a failed call, so each later
            request raises it again, and so does the end of the block.
    """

    address = "the cassette"
    connection_limit = None

    def __init__(self, tape: Tape, *, name: str, paced: bool, run_tools: RunTools) -> None:
        self.account = self
        self.mismatch: CassetteMismatch | None = None
        self._tape = tape
        self._name = name
        self._paced = paced
        self._run_tools = run_tools
        self._unused = set(range(len(tape.exchanges)))
        # The indexes of equal requests, in order. Used ones are dropped when they reach the front.
        self._by_key: dict[bytes, deque[int]] = defaultdict(deque)
        self._by_key_and_call: dict[tuple[bytes, str | None], deque[int]] = defaultdict(deque)
        # The clock decides how often a request is tried at a rate limit, so any count will do.
        self._rate_limited: dict[bytes, Exchange] = {}  # the requests that have met one
        for index, key in enumerate(tape.keys):
            self._by_key[key].append(index)
            self._by_key_and_call[key, tape.exchanges[index].call_id].append(index)

    def __call__(self, config: RunConfig) -> RunConfig:
        """The settings of a run that is replayed."""
        toolbox = config.toolbox
        if self._run_tools != "all":
            # Outermost, since the recorded result has been through the agent's own middleware.
            outermost: ToolMiddleware = self._run_or_replay
            toolbox = replace(toolbox, middleware=(outermost, *toolbox.middleware))
        return replace(config, client=self, toolbox=toolbox)

    def check_complete(self) -> None:
        """Raise `CassetteMismatch` unless the runs have made exactly the recorded requests."""
        if self.mismatch:
            raise self.mismatch
        exchanges = self._tape.exchanges
        keys = self._tape.keys
        # A call that is replayed starts none of its sub-agents.
        missed = [
            index + 1
            for index in sorted(self._unused)
            if (self._run_tools == "all" or exchanges[index].call_id is None)
            and not (exchanges[index].is_rate_limited and keys[index] in self._rate_limited)
        ]
        if missed:
            raise CassetteMismatch(
                f"{len(missed)} of the {len(exchanges)} requests in {self._name} did not come, "
                f"from number {missed[0]} on. {_ADVICE}"
            )

    async def send(self, request: Request, receiver: Receiver) -> None:
        began = anyio.current_time()
        exchange = self._take(comparable(request))
        if exchange.error:
            receiver.begin(exchange.error.status, {})
            raise _as_exception(exchange.error)
        if self._paced and exchange.chunks:
            # Requests that share a cold prefix wait for this moment, as they did when recorded.
            await anyio.sleep_until(began + exchange.chunks[0][0])
        receiver.begin(200, {"request-id": exchange.request_id} if exchange.request_id else {})
        for seconds, text in exchange.chunks:
            await (anyio.sleep_until(began + seconds) if self._paced else checkpoint())
            if receiver.feed(text.encode()):
                await receiver.room()
        if exchange.stalls:
            await anyio.sleep_forever()
        receiver.feed(b"", is_last=True)

    def _take(self, request: Json) -> Exchange:
        if self.mismatch:
            raise self.mismatch
        key = key_of(request)
        # Sub-agents with the same task may come in any order, and each must get its own replies.
        for equal in (self._by_key_and_call[key, enclosing_call_id()], self._by_key[key]):
            while equal:
                index = equal.popleft()
                if index in self._unused:
                    self._unused.remove(index)
                    exchange = self._tape.exchanges[index]
                    if exchange.is_rate_limited:
                        self._rate_limited[key] = exchange
                    return exchange
        if key in self._rate_limited:
            return self._rate_limited[key]
        raise self._fail(self._explain(request))

    def _explain(self, request: Json) -> str:
        if not self._unused:
            count = len(self._tape.exchanges)
            return f"A request has come after all {count} that {self._name} holds."
        requests = {index: self._tape.exchanges[index].request for index in sorted(self._unused)}
        index = nearest(request, requests)
        return (
            f"A request is not in {self._name}. It is nearest to number {index + 1}:\n"
            f"{describe(recorded=requests[index], now=request)}"
        )

    def _fail(self, explanation: str) -> CassetteMismatch:
        self.mismatch = self.mismatch or CassetteMismatch(f"{explanation}\n{_ADVICE}")
        return self.mismatch

    async def _run_or_replay(self, call: Call, next: ToolNext) -> Any:
        execution = current_execution.get()
        assert execution and execution.tool
        tool = execution.tool
        if tool.is_subagent or (tool.read_only and self._run_tools == "read_only"):
            return await next(call)
        record = self._tape.calls.get(call.id)
        if record is None:
            raise self._fail(f"{self._name} has no result for the call {call.id} of {call.name}.")
        await anyio.sleep(record.seconds if self._paced else 0)
        if record.is_error:
            raise ToolError(content_text(record.content))
        return record.content


def _as_exception(error: HttpError) -> Exception:
    failure = Failure(
        error.status,
        message=error.message,
        error_code=error.error_code,
        details={"paths": list(error.paths)},
    )
    headers = {"x-should-retry": "true" if error.is_transient else "false"}
    if error.retry_after:
        headers["retry-after"] = str(error.retry_after)
    return status_failure(error.status, headers, failure.body)
