"""Asks the model for a summary. One that was cut off is never used: its end may matter most."""

from .._calls.environment import Environment
from .._config import RunConfig
from .._errors import ContextOverflow, RequestRejected
from .._journal.content import Message, has_calls, text_block, user_message
from .._journal.history import History
from .._journal.stops import Then, stop_for
from .._request.encode import EncodedHistory, EncodedSettings
from .._request.model import Exchange
from .._request.preview import Preview
from .._request.reply import ModelReply
from .._turn import replies
from . import compaction
from .sender import Sender

_LEAST_ROOM = 4096  # tokens, thinking included
_MOST_ROOM_ON_A_RETRY = 32_000
_CARRIED_PARAMS = ("metadata", "inference_geo", "service_tier")


class Summariser:
    """Gets one summary, in the cheapest way that works."""

    def __init__(
        self, config: RunConfig, environment: Environment, sender: Sender, *, is_budgeted: bool
    ) -> None:
        self._config = config
        self._emitter = environment.emitter
        self._turn = environment.turn
        self._sender = sender
        self._is_budgeted = is_budgeted

    async def in_place(self, history: History, settings: EncodedSettings) -> str | None:
        """Ask within the conversation itself, so that nearly all of the request is cached.

        Gives `None` if that brings no summary. Nothing but the messages may differ from the last
        request, not even `tool_choice`, or the cache is void.
        """
        is_constrained = self._config.output or self._config.forces_a_call(settings)
        if is_constrained or history.server_calls or history.setup != settings.fingerprint:
            return None
        asking = history.draft()
        asking.add_input([text_block(compaction.IN_PLACE)])
        encoded = EncodedHistory(asking.messages)
        encoded.leave_end_unmarked()
        try:
            reply = await self._send(settings, encoded)
        except (ContextOverflow, RequestRejected):
            return None
        self._turn.extend(replies.tell_of_lost_calls(reply.content))
        return None if has_calls(reply.content) else _summary_in(reply)

    async def of_transcript(self, transcript: str) -> str:
        given = self._config.settings.params
        params = {key: given[key] for key in _CARRIED_PARAMS if key in given}
        room = max(given["max_tokens"], _LEAST_ROOM)
        instructions = compaction.INSTRUCTIONS
        messages: list[Message] = [user_message([text_block(transcript)])]
        for _ in range(self._config.limits.repairs + 1):
            fields = {**params, "max_tokens": room, "cache_control": None}
            settings = EncodedSettings(instructions, (), fields)
            reply = await self._send(settings, EncodedHistory(messages))
            if summary := _summary_in(reply):
                return summary
            stop = stop_for(reply.stop_reason)
            if not stop.keep:
                raise stop.error(f"The model gave no summary ({reply.stop_reason}).")
            room = max(room, min(4 * room, _MOST_ROOM_ON_A_RETRY))
            instructions = f"{compaction.INSTRUCTIONS} Be brief: an earlier summary was too long."
        raise compaction.NoSummary(f"The model gave no whole summary ({reply.stop_reason}).")

    async def _send(self, settings: EncodedSettings, history: EncodedHistory) -> ModelReply:
        exchange = Exchange(
            settings=settings,
            history=history,
            preview=Preview(self._emitter),
            is_reused=True,
            is_budgeted=self._is_budgeted,
        )
        return await self._sender.send(exchange, "summary")


def _summary_in(reply: ModelReply) -> str | None:
    is_whole = stop_for(reply.stop_reason).then is Then.ANSWER
    return reply.text if is_whole and reply.text.strip() else None
