"""Asks the model for a summary. One that was cut off is never used: its end may matter most."""

from .._errors import ContextOverflow, RequestRejected
from .._journal.content import Message, has_calls, text_block, user_message
from .._journal.history import History
from .._journal.stops import Then, stop_for
from .._parts import RunParts
from .._turn import replies
from . import compaction
from .encode import EncodedHistory, EncodedSettings
from .model import Model
from .preview import Preview
from .reply import ModelReply
from .request import Request

_LEAST_ROOM = 4096  # tokens, thinking included
_MOST_ROOM_ON_A_RETRY = 32_000
_CARRIED_PARAMS = ("metadata", "inference_geo", "service_tier")


class Summariser:
    """Gets one summary, to make room for `request`, in the cheapest way that works."""

    def __init__(self, parts: RunParts, model: Model, request: Request) -> None:
        self._parts = parts
        self._model = model
        self._request = request

    async def in_place(self, history: History) -> str | None:
        """Ask within the conversation itself, so that nearly all of the request is cached.

        Gives `None` if that brings no summary. Nothing but the messages may differ from the last
        request, not even `tool_choice`, or the cache is void.
        """
        if history.server_calls or history.setup != self._request.settings.fingerprint:
            return None
        asking = history.draft()
        asking.add_input([text_block(compaction.IN_PLACE)])
        encoded = EncodedHistory(asking.messages, asking.edition)
        encoded.leave_end_unmarked()
        settings = self._model.as_cached(self._request.settings)
        try:
            reply = await self._ask(self._request.replace(settings=settings, history=encoded))
        except (ContextOverflow, RequestRejected):
            return None
        self._parts.turn.extend(replies.tell_of_lost_calls(reply.content))
        return None if has_calls(reply.content) else _summary_in(reply)

    async def of_transcript(self, transcript: str) -> str:
        given = self._request.settings.params
        params = {key: given[key] for key in _CARRIED_PARAMS if key in given}
        room = max(given["max_tokens"], _LEAST_ROOM)
        instructions = compaction.INSTRUCTIONS
        messages: list[Message] = [user_message([text_block(transcript)])]
        for _ in range(self._parts.limits.repairs + 1):
            request = self._request.replace(
                settings=EncodedSettings(instructions, (), {**params, "cache_control": None}),
                history=EncodedHistory(messages),
                max_tokens=room,
            )
            reply = await self._ask(request)
            if summary := _summary_in(reply):
                return summary
            stop = stop_for(reply.stop_reason)
            if not stop.keep:
                raise stop.error(f"The model gave no summary ({reply.stop_reason}).")
            room = max(room, min(4 * room, _MOST_ROOM_ON_A_RETRY))
            instructions = f"{compaction.INSTRUCTIONS} Be brief: an earlier summary was too long."
        raise compaction.NoSummary(f"The model gave no whole summary ({reply.stop_reason}).")

    async def _ask(self, request: Request) -> ModelReply:
        unseen = Preview(self._parts.emitter)
        request = request.replace(purpose="summary", preview=unseen, is_reused=True)
        return await self._model.ask(request)


def _summary_in(reply: ModelReply) -> str | None:
    is_whole = stop_for(reply.stop_reason).then is Then.ANSWER
    return reply.text if is_whole and reply.text.strip() else None
