"""The scripted model: admit a request, pick its step, and make the response."""

from __future__ import annotations

import inspect
import itertools
import secrets
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias
from urllib.parse import unquote

import anyio
import msgspec

from . import _server, _wire
from ._admission import BYTES_PER_TOKEN, Refused, Request, read_request, refuse_removed
from ._cache import Lookup, PromptCache
from ._clock import Clock
from ._limits import Charge, Meter, RateLimits
from ._playback import Playback
from ._rules import check_request
from ._rules.async_tools import without_async_tools
from ._rules.request import RuleBroken
from ._rules.signatures import sign
from ._script import Failure, Fault, Json, Reply, Respond, Step, Within
from ._threads import Threads
from ._wire import Response

if TYPE_CHECKING:
    from anthropic import AsyncAnthropic

_RawBody: TypeAlias = list[bytes | Fault]

_INPUT_COUNTS = frozenset(
    {"input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"}
)


class ScriptedModel:
    """A model that answers from a script, over the Messages API's own protocol.

    It owns the steps that are left, the record of requests, and what the real server would hold:
    the rate limits, the prompt cache, message threads, and which files are gone. Any number of
    clients and agents can share one.

    It also answers `count_tokens`, and requests that do not stream. If a step's function raises, a
    400 names the exception.

    The prompt cache follows these rules:

    - An entry is written where a marker stands, and a top-level `cache_control` marks the last
      block. A marker finds an entry at its own position or at one of the 19 before it. Each block
      is a position, but a run of calls or of results is only one, except on Bedrock and Vertex.
    - A prefix needs 512 tokens to be cached, or up to 4,096 on older models.
    - An entry can be read from its response's first token on. It lasts for its TTL from the start
      of the last request that wrote it or read through it.
    - Another model or a change to `tools` voids everything. A tool change in a message voids
      nothing, unless it is the first definition and `tools` has no loaded tool.
    - Another `speed` or output format, or a change to web search, web fetch or citations, voids the
      system prompt and the messages.
    - Another `tool_choice`, `thinking`, effort, task budget, `context_management` or set of betas,
      or a first image, voids the messages.

    A message thread lasts five minutes. `respond` sees its whole history, while `requests` has only
    what was sent. A request on a thread can get these errors:

    - 404 `thread_not_found`, if the reply is unknown, expired or incomplete, or was a refusal, a
      fallback or a cut call, or if the request brings the first image.
    - 400 `thread_already_continued` or `thread_continue_in_flight`, if another request has
      continued the reply or is doing so. One that failed does not count.
    - 400 `thread_fingerprint_mismatch`, if a field such as `model` or `tool_choice` has changed.
    - 400 `thread_unsupported_request`, if the request edits its context.
    - 400 with no code, if a request that continues has `system` or `tools`, if the beta is missing,
      or if the request uses compaction, Bedrock or Vertex.

    Args:
        steps: One for each request, in order: a string, a block, a list of them, a `Reply`, a
            `Failure`, a `Fault`, a recorded body as bytes or a list of bytes, or a function from
            the request body to a step.
        respond: A function, sync or async, from the request body to a step. It answers once
            `steps` are used up.
        rate_limits: Meter each model, with the API's headers and its 429s.
        prefill: A function from a request's uncached input tokens to seconds, which are added to
            its reply's `first_token`.
        context_window: Refuse a request of more tokens than this, at four bytes a token.
        max_concurrent: Answer 429 while this many responses are open.
        retry_after: The seconds that such a 429 asks for.
        record: False keeps the lists below empty, for long runs.
        strict: False skips `check_request`, and keeps no prompt cache.
        async_tools: False answers 400 to the `wait` tool. "ignored" drops that tool and each
            result's `status`, as a gateway may, so that the first late result is refused.
        tool_changes: False answers 400 to `tool_addition` and `tool_removal`, and to their beta.
        threads: False answers `thread_unsupported_request` to a request for a message thread.

    Attributes:
        requests: The body of each accepted request.
        headers: Their headers, with names in lower case.
        refreshes: The body of each request that only kept the cache warm, and used no step. It has
            `max_tokens: 0`, or `max_tokens: 1` and no stream.
        rejected: Why each other request was refused. A refused request uses no step.
        totals: How many `requests`, `refreshes` and `rejected` there were, recorded or not, and the
            sum of each count of tokens in the replies' `usage`.
        open_responses: How many responses have neither ended nor been closed by their client.
    """

    def __init__(
        self,
        *steps: Step,
        respond: Respond | None = None,
        rate_limits: RateLimits | None = None,
        prefill: Callable[[int], float] | None = None,
        context_window: int | None = None,
        max_concurrent: int | None = None,
        retry_after: float = 1,
        record: bool = True,
        strict: bool = True,
        async_tools: bool | Literal["ignored"] = True,
        tool_changes: bool = True,
        threads: bool = True,
    ) -> None:
        if async_tools not in (True, False, "ignored"):
            raise ValueError(f"async_tools must be True, False or 'ignored', not {async_tools!r}")
        self.requests: list[Json] = []
        self.headers: list[dict[str, str]] = []
        self.refreshes: list[Json] = []
        self.rejected: list[str] = []
        self.totals: Counter[str] = Counter()
        self.open_responses = 0
        self._steps = deque(step if callable(step) else _normalize(step) for step in steps)
        self._script_length = len(steps)
        self._respond = respond
        self._rate_limits = rate_limits
        self._meters: dict[str, Meter] = {}
        self._prefill = prefill
        self._context_window = context_window
        self._max_concurrent = max_concurrent
        self._retry_after = retry_after
        self._record = record
        self._strict = strict
        self._async_tools = async_tools
        self._tool_changes = tool_changes
        self._clock = Clock()
        self._cache = PromptCache()
        self._threads = Threads(supported=threads)
        self._removed: dict[str, Failure | None] = {}
        self._paused_texts: set[str] = set()
        # A conversation may move from one model to another, and its call ids must stay unique.
        self._id_prefix = secrets.token_hex(4)
        self._id_numbers = itertools.count(1)

    def client(self, url: str | None = None, **sdk_options: Any) -> AsyncAnthropic:
        """An SDK client with a dummy key, which ignores `ANTHROPIC_*` and proxy settings.

        Without `url` it reaches this model in process, and needs no closing. With the `url` from
        `serve()` it opens connections, so use it in `async with`. `sdk_options` go to
        `AsyncAnthropic`.
        """
        from ._client import make_client  # The SDK is slow to import, and `serve` needs none of it.

        return make_client(self._handle, url, sdk_options)

    def serve(self, port: int = 0) -> AbstractAsyncContextManager[str]:
        """Listen on a loopback port, by default a free one, and give its URL.

        Leaving the block, by cancellation too, drops every connection.
        """
        return _server.serve(self._handle, port)

    def remove(self, reference: str, failure: Failure | None = None) -> None:
        """From now on, refuse each request that refers to this file id, URL or container id.

        Args:
            reference: What is gone.
            failure: The answer to such a request. By default it is a 404, or for a URL a 400 with
                the code `media_download_failed`.
        """
        self._removed[reference] = failure

    def advance(self, seconds: float) -> None:
        """Let so much time pass at once for the rate limits, the prompt cache and threads."""
        self._clock.advance(seconds)

    def _new_id(self, kind: str) -> str:
        return f"{kind}_{self._id_prefix}{next(self._id_numbers):04}"

    async def _handle(self, target: str, headers: dict[str, str], data: bytes) -> Playback:
        start = anyio.current_time()
        request_id = self._new_id("req")
        if self._max_concurrent is not None and self.open_responses >= self._max_concurrent:
            busy = Failure(
                429, message="Too many concurrent requests", retry_after=self._retry_after
            )
            return self._refuse(busy, request_id)

        with ExitStack() as until_closed:
            self.open_responses += 1
            until_closed.callback(self._close_response)
            try:
                path = unquote(target.partition("?")[0])
                answer = await self._answer(path, headers, data, until_closed)
            except Refused as refused:
                return self._refuse(refused.failure, request_id)
            if isinstance(answer, Failure):
                answer = _wire.error_response(answer, request_id)
            answer.headers.setdefault("request-id", request_id)
            return Playback(answer, start=start, on_close=until_closed.pop_all().close)

    def _refuse(self, failure: Failure, request_id: str) -> Playback:
        self.totals["rejected"] += 1
        if self._record:
            self.rejected.append(failure.body["error"]["message"])
        return Playback(_wire.error_response(failure, request_id), start=anyio.current_time())

    def _close_response(self) -> None:
        self.open_responses -= 1

    async def _answer(
        self, path: str, headers: dict[str, str], data: bytes, until_closed: ExitStack
    ) -> Response | Failure:
        if path.endswith("/v1/messages/count_tokens"):
            return _wire.json_response({"input_tokens": len(data) // BYTES_PER_TOKEN})
        request = read_request(path, headers, data, received=self._clock.now())
        try:
            request = until_closed.enter_context(self._threads.join(request))
            if self._async_tools == "ignored":
                request = replace(request, body=without_async_tools(request.body))
        except (KeyError, TypeError, AttributeError) as error:
            raise Refused(Failure(400, message=f"The request is malformed: {error!r}")) from None
        self._check(request)
        lookup = self._cache.look_up(request) if self._strict else None
        charge = self._charge(request, lookup)
        if charge:
            until_closed.callback(lambda: charge.close(self._clock.now()))
        self._note(request, headers)

        step = (
            _refresh_reply(request) if request.is_refresh else await self._next_step(request.body)
        )
        if isinstance(step, Failure):
            if charge:
                charge.settle(input=0, output=0, start=request.received, end=request.received)
            return step
        if isinstance(step, Reply):
            with _blaming_the_script():
                response = self._reply(step, request, lookup, charge)
        else:
            response = _wire.raw_response(step, _encoding(request))
        if charge:
            first_byte, _ = response.pieces[0]
            sent_at = max(self._clock.now(), request.received + first_byte)
            response.headers.update(charge.headers(sent_at=sent_at))
        return response

    def _charge(self, request: Request, lookup: Lookup | None) -> Charge | None:
        """Raises `Refused` for a request over the rate limits."""
        if self._rate_limits is None:
            return None
        model = str(request.body.get("model"))
        if model not in self._meters:
            self._meters[model] = Meter(self._rate_limits, model, request.received)
        cached = lookup.usage["cache_read_input_tokens"] if lookup else 0
        return self._meters[model].admit(
            uncached=request.tokens - cached,
            cached=cached,
            max_tokens=request.body.get("max_tokens", 0),
            now=request.received,
        )

    def _note(self, request: Request, headers: dict[str, str]) -> None:
        self.totals["refreshes" if request.is_refresh else "requests"] += 1
        if self._record and request.is_refresh:
            self.refreshes.append(request.sent)
        elif self._record:
            self.requests.append(request.sent)
            self.headers.append(headers)

    def _check(self, request: Request) -> None:
        """Raises `Refused` for a request that must use no step."""
        if self._strict:
            try:
                check_request(
                    request.body,
                    platform=request.platform,
                    betas=request.betas,
                    async_tools=bool(self._async_tools),
                    tool_changes=self._tool_changes,
                    paused=self._continues_a_pause(request.body),
                )
            except ValueError as error:
                code = error.code if isinstance(error, RuleBroken) else None
                raise Refused(Failure(400, message=str(error), error_code=code)) from None
        if self._removed:
            refuse_removed(request.body, self._removed)
        window = self._context_window
        if window is not None and request.tokens > window:
            message = f"prompt is too long: {request.tokens} tokens > {window} maximum"
            raise Refused(Failure(400, message=message))
        if not (self._steps or self._respond or request.is_refresh):
            number = self._script_length + 1
            message = f"The script has run out: no step is left for request {number}"
            raise Refused(Failure(400, message=message))

    def _continues_a_pause(self, body: Json) -> bool:
        match body.get("messages"):
            case [*_, {"role": "assistant", "content": list(blocks)}]:
                return _text_of(blocks) in self._paused_texts
        return False

    async def _next_step(self, body: Json) -> Reply | Failure | _RawBody:
        step: Any = self._steps.popleft() if self._steps else self._respond
        with _blaming_the_script():
            while callable(step):
                step = step(body)
                if inspect.isawaitable(step):
                    step = await step
            return _normalize(step)

    def _reply(
        self, reply: Reply, request: Request, lookup: Lookup | None, charge: Charge | None
    ) -> Response:
        content = self._content(reply, request.body)
        tokens = 1 + len(msgspec.json.encode(content)) // BYTES_PER_TOKEN
        usage = {**_input_usage(reply, request, lookup), "output_tokens": tokens, **reply.usage}
        has_calls = any(block["type"] == "tool_use" for block in content)
        if reply.stop_reason in ("pause_turn", "compaction"):
            self._paused_texts.add(_text_of(content))
        message = {
            "id": self._new_id("msg"),
            "type": "message",
            "role": "assistant",
            "model": reply.model or request.body.get("model"),
            "content": content,
            "stop_reason": reply.stop_reason or ("tool_use" if has_calls else "end_turn"),
            "stop_sequence": None,
            "stop_details": reply.stop_details,
            "container": reply.container,
            "usage": usage,
        }

        def keep_thread() -> None:
            self._threads.keep(request, message, tokens=tokens, now=self._clock.now())

        uncached = (usage["input_tokens"] or 0) + (usage["cache_creation_input_tokens"] or 0)
        first_token = reply.first_token + (self._prefill(uncached) if self._prefill else 0)
        response = _wire.reply_response(reply, message, _encoding(request), first_token)

        begins = request.received + first_token
        self._add_to_totals(usage)
        if lookup:
            self._cache.commit(lookup, received=request.received, begins=begins)
        if charge:
            duration, _ = response.pieces[-1]
            ends = request.received + duration
            charge.settle(input=uncached, output=usage["output_tokens"], start=begins, end=ends)
        return replace(response, on_complete=keep_thread) if "thread" in request.body else response

    def _add_to_totals(self, usage: Json) -> None:
        for name, count in (usage | (usage.get("cache_creation") or {})).items():
            if name.endswith("_tokens") and isinstance(count, int):
                self.totals[name] += count

    def _content(self, reply: Reply, body: Json) -> list[Json]:
        """Copies of the reply's blocks, with the ids and signatures that the script left out."""
        parts = [part.block if isinstance(part, Within) else part for part in reply.parts]
        content = [dict(part) for part in parts if isinstance(part, dict)]
        for block in content:
            if block["type"] in _wire.CALL_TYPES and "id" not in block:
                block["id"] = self._new_id("toolu" if block["type"] == "tool_use" else "srvtoolu")
            elif block["type"] == "thinking" and "signature" not in block:
                block["signature"] = sign(body, content, block["thinking"])
        return content


def _refresh_reply(request: Request) -> Reply:
    tokens = request.body["max_tokens"]
    return Reply(*["I"] * tokens, stop_reason="max_tokens", usage={"output_tokens": tokens})


def _encoding(request: Request) -> _wire.Encoding:
    if not request.body.get("stream"):
        return _wire.Encoding.JSON
    return _wire.Encoding.AWS_EVENTS if request.platform == "bedrock" else _wire.Encoding.SSE


def _input_usage(reply: Reply, request: Request, lookup: Lookup | None) -> Json:
    """The counts of input. If the script gives one of them, none is put down to the cache."""
    if lookup and _INPUT_COUNTS.isdisjoint(reply.usage):
        return lookup.usage
    return {
        "input_tokens": request.tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": 0,
    }


@contextmanager
def _blaming_the_script() -> Iterator[None]:
    """Raised through the transport, an error would look like a broken connection and be retried."""
    try:
        yield
    except Exception as error:
        raise Refused(Failure(400, message=f"The script raised {error!r}")) from error


def _text_of(blocks: list[Any]) -> str:
    """What a reply is known by when it comes back, as a client may have dropped blank blocks."""
    texts = [str(block.get("text", "")) for block in blocks if isinstance(block, dict)]
    return "".join(texts).strip()


def _normalize(step: Any) -> Reply | Failure | _RawBody:
    """A step as one of three things: a reply, an HTTP error, or the pieces of a raw body."""
    if isinstance(step, Reply | Failure):
        return step
    parts = list(step) if isinstance(step, list | tuple) else [step]
    if parts and all(isinstance(part, bytes | Fault) for part in parts):
        return parts
    return Reply(*parts)
