"""Runs model middleware around a request, and lets nobody see a reply that it has not passed."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import astuple, replace
from typing import Any, TypeVar

import msgspec

from .._journal.content import Block, Message, plain
from .._middleware import through
from .._parts import RunParts
from .._usage import Usage
from .encode import EncodedHistory, EncodedSettings
from .reply import ModelReply, check_reply
from .request import Purpose, Request


class ModelRequest(msgspec.Struct, frozen=True):
    """What is about to be sent. Change it with `replace`, never in place.

    Attributes:
        params: The request's other fields, such as `max_tokens`.
        purpose: `summary` for a request that makes room in the context window.
    """

    model: str
    system: str | Sequence[Block] | None
    tools: Sequence[dict[str, Any]]
    params: Mapping[str, Any]
    messages: Sequence[Message]
    purpose: Purpose
    run_id: str
    round: int
    deps: Any

    def replace(self, **changes: Any) -> "ModelRequest":
        """A copy with some fields changed. The change holds for this request only."""
        return msgspec.structs.replace(self, **changes)


ModelNext = Callable[[ModelRequest], Awaitable[ModelReply]]
ModelMiddleware = Callable[[ModelRequest, ModelNext], Awaitable[ModelReply]]
Middleware = TypeVar("Middleware", bound=ModelMiddleware)


def passes_replies(middleware: Middleware) -> Middleware:
    """Declare that a model middleware does not judge replies, as one that logs or routes does not.

    If all of an agent's model middleware says so, replies are shown as they stream, and `read_only`
    calls start early. A callable object can have the attribute `passes_replies = True` instead.
    """
    middleware.passes_replies = True  # type: ignore[attr-defined]
    return middleware


def judges_replies(middleware: Sequence[ModelMiddleware]) -> bool:
    return not all(getattr(each, "passes_replies", False) for each in middleware)


async def ask_through(
    middleware: Sequence[ModelMiddleware],
    ask: Callable[[Request], Awaitable[ModelReply]],
    request: Request,
    parts: RunParts,
    charge: Callable[[str, Usage], Awaitable[None]],
) -> ModelReply:
    """The reply that the middleware passes. The preview ends up showing that one, and no other.

    Args:
        charge: Is given a model and its usage, if the middleware has had a reply from elsewhere.
    """
    preview = request.preview
    view = _view_of(request, parts)
    sent: list[ModelReply] = []

    async def innermost(changed: ModelRequest) -> ModelReply:
        await preview.discard("middleware asked again")
        sent.append(await ask(_with_changes(request, view, changed)))
        return sent[-1]

    try:
        reply = await through(middleware, innermost, view)
        if not isinstance(reply, ModelReply):
            raise TypeError(
                "Model middleware must return a ModelReply, as `await next(request)` does, "
                f"not {reply!r}."
            )
        streamed = sent[-1] if sent else None
        if reply is not streamed:
            reply = reply.replace(content=plain(reply.content))
            check_reply(reply)
            if (usage := _uncharged(reply, sent)).total_tokens:
                await charge(reply.model or request.model, usage)
    except Exception:
        preview.drop("middleware rejected the reply")
        raise

    was_shown = preview.is_live and streamed is not None and reply.text == streamed.text
    if request.purpose == "reply" and not was_shown:
        preview.retract("middleware replaced the reply")
        preview.reveal(reply)
    return reply


def _view_of(request: Request, parts: RunParts) -> ModelRequest:
    settings = request.settings
    params = settings.params
    if request.max_tokens is not None:
        params = {**params, "max_tokens": request.max_tokens}
    return ModelRequest(
        model=request.model,
        system=settings.system,
        tools=settings.tools,
        params=params,
        messages=tuple(request.history.messages),
        purpose=request.purpose,
        run_id=parts.emitter.run_id,
        round=parts.emitter.round,
        deps=parts.deps,
    )


def _with_changes(request: Request, view: ModelRequest, changed: ModelRequest) -> Request:
    """The request as middleware has changed its view. Only what differs is encoded again."""
    if not (
        changed.system is view.system
        and changed.tools is view.tools
        and changed.params is view.params
    ):
        settings = EncodedSettings(changed.system, changed.tools, changed.params)
        request = request.replace(settings=settings, max_tokens=None)
    if changed.messages is not view.messages:
        request = request.replace(history=EncodedHistory(changed.messages, request.history.edition))
    return request.replace(model=changed.model)


def _uncharged(reply: ModelReply, sent: list[ModelReply]) -> Usage:
    """The part of a reply's usage that does not come from the requests which `next` has made."""
    if not isinstance(reply.usage, Usage):
        raise TypeError(f"A ModelReply's usage is a fanloop.Usage, not {reply.usage!r}.")
    charged = sum((each.usage for each in sent), Usage())
    if reply.usage in [charged, *(each.usage for each in sent)]:
        return Usage()
    if any(reply.model == each.model for each in sent):  # it was made from one of those
        return Usage(*(max(count, 0) for count in astuple(reply.usage - charged)))
    return replace(reply.usage, requests=max(reply.usage.requests, 1))
