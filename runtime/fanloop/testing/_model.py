"""The scripted model: admit a request, pick its step, and make the response."""

from __future__ import annotations

import inspect
import itertools
import os
import re
import secrets
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import anyio
import msgspec

from . import _server, _wire
from ._playback import Playback
from ._rules import MAX_BODY_BYTES, check_request, sign
from ._script import Failure, Fault, Json, Reply, Step, Within
from ._wire import Response

if TYPE_CHECKING:
    from anthropic import AsyncAnthropic

_KEY = "scripted-model-needs-no-key"
_BEDROCK = re.compile(r"/model/(.+)/invoke(-with-response-stream)?$")
_VERTEX = re.compile(r"/publishers/anthropic/models/(.+):(?:streamR|r)awPredict$")
_MAX_THREADS = 10_000
_decode = msgspec.json.Decoder(dict[str, Any]).decode


class _Refused(Exception):
    def __init__(self, status: int, message: str, **fields: Any) -> None:
        self.failure = Failure(status, message=message, **fields)


class ScriptedModel:
    """A model that answers from a script, over the Messages API's own protocol.

    Args:
        steps: One for each request, in order: a string, a block, a list of them, a `Reply`, a `Failure`, a `Fault`,
            a recorded body as bytes or a list of bytes, or a function from the request body to a step.
        respond: A function, sync or async, from the request body to a step. It answers once `steps` are used up.
        context_window: Refuse a request of more tokens than this, at four bytes a token.
        max_concurrent: Answer 429 while this many responses are open.
        retry_after: The seconds that such a 429 asks for.
        record: False keeps `requests`, `headers` and `rejected` empty, for long runs.
        strict: False skips `check_request`.

    Attributes:
        requests: The body of each accepted request.
        headers: Their headers, with names in lower case.
        rejected: Why each other request was refused. A refused request uses no step.
        open_responses: How many responses have neither ended nor been closed by their client.
    """

    def __init__(
        self,
        *steps: Step,
        respond: Callable[[Json], Step | Awaitable[Step]] | None = None,
        context_window: int | None = None,
        max_concurrent: int | None = None,
        retry_after: float = 1,
        record: bool = True,
        strict: bool = True,
    ) -> None:
        self.requests: list[Json] = []
        self.headers: list[dict[str, str]] = []
        self.rejected: list[str] = []
        self.open_responses = 0
        self._steps = deque(step if callable(step) else _settle(step) for step in steps)
        self._length = len(steps)
        self._respond = respond
        self._context_window = context_window
        self._max_concurrent = max_concurrent
        self._retry_after = retry_after
        self._record = record
        self._strict = strict
        # A conversation may move from one model to another, and its call ids must stay unique.
        self._ids = map(f"{secrets.token_hex(4)}{{:04}}".format, itertools.count(1))
        self._threads: OrderedDict[str, tuple[Json, int]] = OrderedDict()

    def client(self, url: str | None = None, **sdk_options: Any) -> AsyncAnthropic:
        """An SDK client with a dummy key, which ignores the environment's `ANTHROPIC_*` and proxy settings.

        Without `url` it reaches this model in process, and needs no closing. With the `url` from `serve()` it opens
        connections, so use it in `async with`.
        """
        import anthropic
        import httpx2

        from ._transport import Transport

        if "http_client" not in sdk_options:
            limits = httpx2.Limits(max_connections=None)
            # Loopback is plain HTTP, and loading certificates would block the event loop.
            transport = (
                httpx2.AsyncHTTPTransport(verify=False, limits=limits)
                if url
                else Transport(self._handle)
            )
            sdk_options["http_client"] = anthropic.DefaultAsyncHttpxClient(
                transport=transport, trust_env=False
            )
        # The SDK adds these headers whatever it is given, and they may hold a gateway's credentials.
        ambient = [
            line.partition(":")[0].strip()
            for line in os.getenv("ANTHROPIC_CUSTOM_HEADERS", "").splitlines()
        ]
        masks = {
            name: f"Bearer {_KEY}" if name.lower() == "authorization" else anthropic.omit
            for name in ambient
        }
        sdk_options["default_headers"] = {**masks, **(sdk_options.get("default_headers") or {})}
        defaults: Json = {
            "api_key": _KEY,
            "base_url": url or "http://scripted.invalid",
            "open_telemetry": {},
        }
        return anthropic.AsyncAnthropic(**{**defaults, **sdk_options})

    def serve(self, port: int = 0) -> AbstractAsyncContextManager[str]:
        """Listen on a loopback port, by default a free one, and give its URL. Leaving drops every connection."""
        return _server.serve(self._handle, port)

    async def _handle(self, target: str, headers: dict[str, str], data: bytes) -> Playback:
        start = anyio.current_time()
        try:
            if self._max_concurrent is not None and self.open_responses >= self._max_concurrent:
                raise _Refused(429, "Too many concurrent requests", retry_after=self._retry_after)
            self.open_responses += 1
            try:
                response = await self._answer(unquote(target.partition("?")[0]), headers, data)
            except BaseException:
                self._close_response()
                raise
        except _Refused as refused:
            if self._record:
                self.rejected.append(str(refused.failure.message))
            return Playback(_wire.error_response(refused.failure), start, lambda: None)
        response.headers.setdefault("request-id", f"req_{next(self._ids)}")
        return Playback(response, start, self._close_response)

    def _close_response(self) -> None:
        self.open_responses -= 1

    async def _answer(self, path: str, headers: dict[str, str], data: bytes) -> Response:
        if path.endswith("/v1/messages/count_tokens"):
            return _wire.json_response({"input_tokens": len(data) // 4})
        sent = _parse(data)
        body, tokens = self._join_thread(_as_direct(path, sent), len(data) // 4)
        self._admit(body, tokens)
        if self._record:
            self.requests.append(sent)
            self.headers.append(headers)
        step = await self._next_step(body)
        if isinstance(step, Failure):
            return _wire.error_response(step)

        frame, content_type = _wire.sse, "text/event-stream; charset=utf-8"
        if not body.get("stream"):
            content_type = "application/json"
        elif _BEDROCK.search(path):
            frame, content_type = _wire.aws_frame, "application/vnd.amazon.eventstream"
        if not isinstance(step, Reply):
            return Response(200, {"content-type": content_type}, [(0.0, piece) for piece in step])
        message = self._message(step, body, tokens)
        pieces = (
            _wire.stream(step, message, frame) if body.get("stream") else _wire.whole(step, message)
        )
        return Response(
            200, {"content-type": content_type}, pieces, step.delta_delay or Response.ping_interval
        )

    def _join_thread(self, body: Json, tokens: int) -> tuple[Json, int]:
        """The whole request, for one that continues a message thread and so holds only what is new."""
        previous = (body.get("thread") or {}).get("previous_message_id")
        if previous is None:
            return body, tokens
        if previous not in self._threads:
            raise _Refused(
                404,
                f"{previous} is unknown, or was already continued",
                error_code="thread_not_found",
            )
        held, held_tokens = self._threads.pop(previous)
        return {
            **held,
            **body,
            "messages": held["messages"] + body["messages"],
        }, held_tokens + tokens

    def _admit(self, body: Json, tokens: int) -> None:
        if self._strict:
            try:
                check_request(body)
            except ValueError as error:
                raise _Refused(400, str(error)) from None
        if self._context_window is not None and tokens > self._context_window:
            raise _Refused(
                400, f"prompt is too long: {tokens} tokens > {self._context_window} maximum"
            )
        if not self._steps and self._respond is None:
            raise _Refused(
                400, f"The script has run out: no step is left for request {self._length + 1}"
            )

    async def _next_step(self, body: Json) -> Reply | Failure | list[bytes | Fault]:
        step: Any = self._steps.popleft() if self._steps else self._respond
        try:
            while callable(step):
                step = step(body)
                if inspect.isawaitable(step):
                    step = await step
            return _settle(step)
        except Exception as error:
            # Raised through the transport, it would look like a broken connection and be retried.
            raise _Refused(400, f"The script raised {error!r}") from error

    def _message(self, reply: Reply, body: Json, tokens: int) -> Json:
        parts = [part.block if isinstance(part, Within) else part for part in reply.parts]
        content = [dict(part) for part in parts if isinstance(part, dict)]
        for block in content:
            if block["type"] in _wire.CALL_TYPES and "id" not in block:
                block["id"] = (
                    f"{'toolu' if block['type'] == 'tool_use' else 'srvtoolu'}_{next(self._ids)}"
                )
            elif block["type"] == "thinking" and "signature" not in block:
                block["signature"] = sign(body, content, block["thinking"])
        has_calls = any(block["type"] == "tool_use" for block in content)
        id, output_tokens = f"msg_{next(self._ids)}", 1 + len(msgspec.json.encode(content)) // 4
        if body.get("thread"):
            held: Json = {key: body[key] for key in ("system", "tools") if key in body}
            held["messages"] = [*body["messages"], {"role": "assistant", "content": content}]
            self._threads[id] = held, tokens + output_tokens
            if len(self._threads) > _MAX_THREADS:
                self._threads.popitem(last=False)
        return {
            "id": id,
            "type": "message",
            "role": "assistant",
            "model": body.get("model"),
            "content": content,
            "stop_reason": reply.stop_reason or ("tool_use" if has_calls else "end_turn"),
            "stop_sequence": None,
            "stop_details": reply.stop_details,
            "container": reply.container,
            "usage": {
                "input_tokens": tokens,
                "cache_creation_input_tokens": 0,
                "cache_read_input_tokens": 0,
                "output_tokens": output_tokens,
                **reply.usage,
            },
        }


def _settle(step: Any) -> Reply | Failure | list[bytes | Fault]:
    """A step as one of three things: a reply, an HTTP error, or the pieces of a raw body."""
    if isinstance(step, Reply | Failure):
        return step
    parts = list(step) if isinstance(step, list | tuple) else [step]
    return (
        parts if parts and all(isinstance(part, bytes | Fault) for part in parts) else Reply(*parts)
    )


def _parse(data: bytes) -> Json:
    if len(data) > MAX_BODY_BYTES:
        raise _Refused(413, "Request exceeds the maximum size of 32 MB")
    try:
        return _decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise _Refused(400, f"The request body is not valid JSON: {error}") from None


def _as_direct(path: str, body: Json) -> Json:
    """The body as the direct API would get it. Bedrock and Vertex move some fields into the path."""
    if match := _BEDROCK.search(path):
        if "cache_control" in body:
            raise _Refused(400, "cache_control: Extra inputs are not permitted")
        return {**body, "model": match[1], "stream": bool(match[2])}
    if match := _VERTEX.search(path):
        return {**body, "model": match[1]}
    if not path.endswith("/v1/messages"):
        raise _Refused(404, f"The scripted model does not serve {path}")
    return body
