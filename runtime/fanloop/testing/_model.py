"""The scripted model: admit a request, pick its step, and make the response."""

from __future__ import annotations

import inspect
import itertools
import secrets
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias
from urllib.parse import unquote

import anyio
import msgspec

from . import _server, _wire
from ._admission import BYTES_PER_TOKEN, Refused, Request, read_request, refuse_removed
from ._cache import PromptCache
from ._clock import Clock
from ._playback import Playback
from ._rules import check_request
from ._rules.async_tools import without_async_tools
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
    the prompt cache, message threads, and which files are gone. Any number of clients and agents
    can share one.

    Args:
        steps: One for each request, in order: a string, a block, a list of them, a `Reply`, a
            `Failure`, a `Fault`, a recorded body as bytes or a list of bytes, or a function from
            the request body to a step.
        respond: A function, sync or async, from the request body to a step. It answers once
            `steps` are used up.
        context_window: Refuse a request of more tokens than this, at four bytes a token.
        max_concurrent: Answer 429 while this many responses are open.
        retry_after: The seconds that such a 429 asks for.
        record: False keeps `requests`, `headers` and `rejected` empty, for long runs.
        strict: False skips `check_request`, and keeps no prompt cache.
        async_tools: False answers 400 to the `wait` tool. "ignored" drops that tool and each
            result's `status`, as a gateway may, so that the first late result is refused.
        threads: False answers `thread_unsupported_request` to a request for a message thread.

    Attributes:
        requests: The body of each accepted request.
        headers: Their headers, with names in lower case.
        rejected: Why each other request was refused. A refused request uses no step.
        open_responses: How many responses have neither ended nor been closed by their client.
    """

    def __init__(
        self,
        *steps: Step,
        respond: Respond | None = None,
        context_window: int | None = None,
        max_concurrent: int | None = None,
        retry_after: float = 1,
        record: bool = True,
        strict: bool = True,
        async_tools: bool | Literal["ignored"] = True,
        threads: bool = True,
    ) -> None:
        if async_tools not in (True, False, "ignored"):
            raise ValueError(f"async_tools must be True, False or 'ignored', not {async_tools!r}")
        self.requests: list[Json] = []
        self.headers: list[dict[str, str]] = []
        self.rejected: list[str] = []
        self.open_responses = 0
        self._steps = deque(step if callable(step) else _normalize(step) for step in steps)
        self._script_length = len(steps)
        self._respond = respond
        self._context_window = context_window
        self._max_concurrent = max_concurrent
        self._retry_after = retry_after
        self._record = record
        self._strict = strict
        self._async_tools = async_tools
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
        `serve()` it opens connections, so use it in `async with`.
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
        """Let so much time pass at once for the prompt cache and threads, so that they expire."""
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
        self._admit(request)
        if self._record:
            self.requests.append(request.sent)
            self.headers.append(headers)
        step = await self._next_step(request.body)
        if isinstance(step, Failure):
            return step

        if not request.body.get("stream"):
            encoding = _wire.Encoding.JSON
        elif request.platform == "bedrock":
            encoding = _wire.Encoding.AWS_EVENTS
        else:
            encoding = _wire.Encoding.SSE
        if not isinstance(step, Reply):
            return _wire.raw_response(step, encoding)
        with _blaming_the_script():
            return self._reply(step, request, encoding)

    def _admit(self, request: Request) -> None:
        """Raises `Refused` for a request that must use no step."""
        if self._strict:
            try:
                check_request(
                    request.body,
                    platform=request.platform,
                    betas=request.betas,
                    async_tools=bool(self._async_tools),
                    paused=self._continues_a_pause(request.body),
                )
            except ValueError as error:
                raise Refused(Failure(400, message=str(error))) from None
        if self._removed:
            refuse_removed(request.body, self._removed)
        window = self._context_window
        if window is not None and request.tokens > window:
            message = f"prompt is too long: {request.tokens} tokens > {window} maximum"
            raise Refused(Failure(400, message=message))
        if not self._steps and self._respond is None:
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

    def _reply(self, reply: Reply, request: Request, encoding: _wire.Encoding) -> Response:
        content = self._content(reply, request.body)
        tokens = 1 + len(msgspec.json.encode(content)) // BYTES_PER_TOKEN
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
            "usage": {**self._input_usage(reply, request), "output_tokens": tokens, **reply.usage},
        }

        def keep_thread() -> None:
            self._threads.keep(request, message, tokens=tokens, now=self._clock.now())

        response = _wire.reply_response(reply, message, encoding)
        return replace(response, on_complete=keep_thread) if "thread" in request.body else response

    def _input_usage(self, reply: Reply, request: Request) -> Json:
        """The counts of input. If the script gives one of them, none is put down to the cache."""
        if self._strict:
            usage = self._cache.account(request, first_token=reply.first_token)
            if _INPUT_COUNTS.isdisjoint(reply.usage):
                return usage
        return {
            "input_tokens": request.tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": 0,
        }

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
