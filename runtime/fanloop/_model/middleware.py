"""Runs model middleware around a request, and lets nobody see a reply that it has not passed."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from .._journal.content import plain
from .._middleware import through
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
    middleware: Sequence[ModelMiddleware], send: ModelNext, request: ModelRequest, preview: Preview
) -> ModelReply:
    """The reply that the middleware passes. `preview` ends up showing that one, and no other."""
    streamed: ModelReply | None = None

    async def innermost(request: ModelRequest) -> ModelReply:
        nonlocal streamed
        await preview.discard("middleware asked again")
        streamed = await send(request)
        return streamed

    try:
        reply = await through(middleware, innermost, request)
        if not isinstance(reply, ModelReply):
            raise TypeError(
                "Model middleware must return a ModelReply, as `await next(request)` does, "
                f"not {reply!r}."
            )
        if reply is not streamed:
            reply = reply.replace(content=plain(reply.content))
            check_reply(reply)
    except Exception:
        preview.drop("middleware rejected the reply")
        raise

    was_shown = preview.is_live and streamed is not None and reply.text == streamed.text
    if request.purpose == "reply" and not was_shown:
        preview.retract("middleware replaced the reply")
        preview.reveal(reply)
    return reply
