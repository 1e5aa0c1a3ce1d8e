"""Runs model middleware around a request, and lets nobody see a reply that it has not passed."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import astuple, replace
from typing import TypeVar

from .._journal.content import plain
from .._middleware import through
from .._usage import Usage
from .preview import Preview
from .reply import ModelReply, check_reply
from .request import ModelRequest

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
    send: ModelNext,
    charge: Callable[[str, Usage], Awaitable[None]],
    request: ModelRequest,
    preview: Preview,
) -> ModelReply:
    """The reply that the middleware passes. `preview` ends up showing that one, and no other.

    Args:
        charge: Is given a model and its usage, if the middleware has had a reply from elsewhere.
    """
    sent: list[ModelReply] = []

    async def innermost(request: ModelRequest) -> ModelReply:
        await preview.discard("middleware asked again")
        sent.append(await send(request))
        return sent[-1]

    try:
        reply = await through(middleware, innermost, request)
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
