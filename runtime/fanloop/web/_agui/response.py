"""A turn as an AG-UI run."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Unpack

from ag_ui import core as ag
from starlette.exceptions import HTTPException
from starlette.requests import Request

from ... import Agent, Event, PendingCall
from ..._journal.entries import Entry, Input
from ..._journal.transcript import read_transcript
from ...lowlevel import held_questions
from ...runs import RunsLike, TurnSnapshot
from ...runs._cursors import parse_cursor
from ...runs._reconcile import last_replies
from ...runs._snapshot import snapshot_of
from ...transcript import Item
from .._feed import Submission
from .._owned import ConversationSource
from .._response import Deps, Options, RunResponse
from .._show import View
from .attachments import STATE, latest
from .ending import Ending
from .frames import encode
from .messages import history
from .prompts import origins
from .request import ACCEPTABLE, Acceptable, Policy, Reading
from .translator import Events, Translator, ignored, state_snapshot


class AGUIResponse(RunResponse):
    """Serves a turn to an AG-UI front end.

    With a `Runs` a disconnect only detaches, and a request with nothing new attaches again. With an
    `Agent` the response owns the run, which a disconnect cancels.

    A side effect, which keeps a list of messages from rewinding its turn, is any call that has
    started and is not `read_only`, a sub-agent's and the API's own included, or any `external`
    call. A message whose `metadata.fanloop.replaces` names another rewinds even so, and the model
    is told of the side effects that remain. A retry of that request does not repeat them. If the
    old message is already gone, the new one is only added.

    Catching up leaves a failed or cancelled turn as it is. Only a response that owns its run
    resumes the last turn, unless the list is empty or repeats an earlier request.

    Context and state that have changed reach the model with a new message or a decision, and are
    otherwise ignored, as system and developer messages always are. The client sees the arguments of
    a call to its own tool once the call waits for it, and never those of another call of that name.
    The client's tools are stored with the turn, and may change with each message or answer.

    An approval's `editedArgs` replaces all the arguments. A stream that is cut, or that a shutdown
    ends, has no last event. What `fanloop.omitted` reports is the end of a tool result, a `CUSTOM`
    event, or a state with one string of about 10 MiB. The conversation itself keeps everything.

    Args:
        agent: An `Agent`, or either kind of `Runs`.
        request: The body of the HTTP request.
        conversation: The server's own history of the thread. For a `Runs`, its id. For an agent,
            one in memory or an async context manager that gives one, such as `store.open(id)`.
        browser_tools: The `external` tools whose calls the browser sees and answers.
        state_tools: The tools whose result is the new shared state.
        accept: Which of the client's `tools`, `context` and `state` reach the model.
        remove_omitted: A list that leaves out later turns takes them back, unless they have had
            side effects. That suits a front end which has each thread open in one place only.
            It removes no turn that did not come by AG-UI, and none if no message is known.
        options: `show`, `by` and the other keywords of `SSEResponse`.
    """

    _reading: Reading
    _translator: Translator
    _ending: Ending
    _at_first: TurnSnapshot  # the conversation as the request found it

    def __init__(
        self,
        agent: Agent[Deps, Any] | RunsLike,
        request: ag.RunAgentInput,
        *,
        conversation: ConversationSource | str,
        browser_tools: Collection[str] = (),
        state_tools: Collection[str] = (),
        accept: Collection[Acceptable] = (),
        remove_omitted: bool = False,
        **options: Unpack[Options[Deps]],
    ) -> None:
        super().__init__(agent, conversation, takes_answers=False, **options)
        if not isinstance(request, ag.RunAgentInput):
            raise TypeError(
                "request takes a RunAgentInput: use RunAgentInput.model_validate_json(body)."
            )
        self._request = request
        self._policy = Policy(
            accept=accept,
            browser_tools=browser_tools,
            state_tools=state_tools,
            server_tools=_tool_names(agent) if accept and isinstance(agent, Agent) else None,
            remove_omitted=remove_omitted,
            show=self._show,
        )
        _check_policy(self._policy, agent)
        self._owes_history = False
        self._entries_read = 0  # the journal's position when the request came
        self._seen_until = 0  # an event from before this position repeats what the client has
        self._left_open: list[PendingCall] = []  # held questions that the request does not answer
        self._is_interrupted = False

    async def _submission(self, request: Request) -> Submission | None:
        conversation = await self._feed.read()
        reading = Reading(self._request, conversation, self._policy)
        self._reading = reading
        self._entries_read = conversation.turn.position
        self._translator = Translator(self._request.messages, self._policy.state_tools)
        self._ending = Ending(self._request, reading.browser_tools)
        self._at_first = snapshot_of(conversation, reading.items)
        self._show = replace(
            self._show, results=_with(self._show.results, self._policy.state_tools)
        )
        self._reveal(self._policy.browser_tools)
        self._reveal(reading.browser_tools.own_calls)

        submission = reading.submission
        self._owes_history = reading.lacks_history
        if submission.prompt is not None:
            return submission
        if submission.decisions:
            decided = {decision.call_id for decision in submission.decisions}
            self._left_open = [c for c in held_questions(conversation) if c.id not in decided]
            self._seen_until = last_replies(conversation.turn.journal.entries).get((), -1) + 1
            return submission
        self._owes_history = True  # a client with nothing new may have missed anything
        if self._owns_run and self._request.messages and not reading.is_repeated:
            return submission  # a resume
        # A client that only connects must not restart a turn that was cancelled or has failed.
        return submission if conversation.status == "unfinished" else None

    def _opening(self) -> bytes:
        started = ag.RunStartedEvent(
            thread_id=self._request.thread_id,
            run_id=self._request.run_id,
            protocol_version=ag.PROTOCOL_VERSION,
        )
        events = [started.model_dump(by_alias=True)]
        if self._reading.ignored:
            events.append(ignored(self._reading.ignored))
        # No event of the run reports these results.
        questions = [call.id for call in self._at_first.pending if call.kind == "question"]
        for decision in self._reading.submission.decisions:
            if decision.kind == "deny" and decision.call_id not in questions:
                events.append(self._translator.result(decision.call_id, "denied", content=None))
        return encode(events)

    async def _encode(self, event: Event | TurnSnapshot, cursor: str | None) -> bytes:
        if self._is_interrupted:
            return b""
        frames = await self._frames(event, cursor)
        asked = self._left_open
        self._left_open = []
        if event.type == "calls_pending" or event.type == "turn_snapshot":
            asked += [call for call in event.pending if call.kind == "question"]
        if asked and self._has_events and not self._owns_run:
            frames += await self._interrupt_if_held(asked)
        return frames

    async def _interrupt_if_held(self, asked: list[PendingCall]) -> bytes:
        """A tool that keeps its run never pauses it, and a client answers only a run that is over.

        The events may be a replay, so the conversation says whether a question is still open.
        """
        conversation = await self._feed.read()
        if not any(call in asked for call in held_questions(conversation)):
            return b""
        self._is_interrupted = True
        self._feed.stop()
        self._reveal_pending(conversation.pending)
        pending = self._show.snapshot(conversation)["pending"]
        self._ending.interrupt(pending)
        pause = {"type": "run_paused", "run_id": self._request.run_id, "seq": "pause"}
        return encode(self._translator.translate(pause | {"pending": pending}))

    async def _frames(self, event: Event | TurnSnapshot, cursor: str | None) -> bytes:
        if event.type == "run_paused" or event.type == "calls_pending":
            self._reveal_pending(event.pending)
        view = self._show.view(event)
        if view is None:
            return b""
        self._ending.follow(view)
        if event.type == "turn_snapshot":
            return encode(self._restate(view["items"], event.items))
        frames = b""
        if self._owes_history or self._seen_until:
            frames = await self._history_before(cursor)
        return frames + encode(self._translator.translate(view))

    async def _history_before(self, cursor: str | None) -> bytes:
        """The history up to the first event, if the client lacks it or the events repeat it."""
        position = self._entries_read if cursor is None else parse_cursor(cursor).stamp
        if not self._owes_history and position >= self._seen_until:
            self._seen_until = 0
            return b""
        conversation = await self._feed.read()
        entries = conversation.turn.journal.entries
        if cursor is None or not position:  # the event has no stamp, but is of the last turn
            position = max(position, _last_prompt(entries))
        items = conversation.transcript()
        earlier = _without_later_replies(items, read_transcript(entries[:position]))
        return encode(self._restate(self._show.transcript(earlier), items))

    async def _closing(self) -> bytes:
        frames = b""
        if not self._has_events:
            frames = await self._encode(self._at_first, None)
        elif self._feed.is_spent:
            conversation = await self._feed.read()
            frames = await self._encode(snapshot_of(conversation, conversation.transcript()), None)
        if self._ending.status == "unfinished":
            return frames  # the turn goes on elsewhere, so the protocol has no ending for it
        events = list(self._translator.end_step())
        if self._translator.unanswered and not frames:  # a snapshot has had every result
            with suppress(HTTPException):  # it is logged, and the ending matters more
                events += self._translator.settle(self._show.transcript(await self._transcript()))
        events.append(self._ending.event().model_dump(by_alias=True))
        return frames + encode(events)

    def _reveal_pending(self, pending: Sequence[PendingCall]) -> None:
        self._reading.browser_tools.notice(pending)
        answers = self._reading.browser_tools.answers
        own = [c.id for c in pending if answers(id=c.id, name=c.name, kind=c.kind)]
        self._reveal(own)

    def _reveal(self, tools_or_call_ids: Collection[str]) -> None:
        """The browser sees the calls that it answers, whatever `show` says."""
        self._show = replace(
            self._show,
            arguments=_with(self._show.arguments, tools_or_call_ids),
            results=_with(self._show.results, tools_or_call_ids),
        )

    async def _transcript(self) -> list[Item]:
        conversation = await self._feed.read()
        return conversation.transcript()

    def _restate(self, shown: list[View], items: Sequence[Item]) -> Events:
        self._owes_history = False
        self._seen_until = 0
        yield from self._translator.restate(history(shown, origins(items)))
        state = latest(items, STATE, self._policy.state_tools)
        if state is not None and self._reading.submission.prompt is None:
            yield state_snapshot(state)


def _last_prompt(entries: Sequence[Entry]) -> int:
    prompts = (
        index
        for index, entry in enumerate(entries)
        if isinstance(entry, Input) and entry.source == "prompt"
    )
    return max(prompts, default=0)


def _without_later_replies(items: Sequence[Item], earlier: Sequence[Item]) -> list[Item]:
    """`items` without the replies that the transcript `earlier` lacks, and without their calls."""
    replies_left = sum(item.type == "reply" for item in earlier)
    kept = []
    for item in items:
        if item.type == "reply":
            replies_left -= 1
        if replies_left >= 0 or item.type == "user":
            kept.append(item)
    return kept


def _with(setting: bool | Collection[str], tools: Collection[str]) -> bool | Collection[str]:
    return True if setting is True else {*(setting or ()), *tools}


def _tool_names(agent: Agent[Any, Any]) -> set[str]:
    on_the_server = [each for each in agent.definitions if isinstance(each, Mapping)]
    return {tool.name for tool in agent.tools} | {str(each.get("name")) for each in on_the_server}


def _check_policy(policy: Policy, agent: Agent[Any, Any] | RunsLike) -> None:
    if not set(policy.accept) <= set(ACCEPTABLE):
        raise ValueError(f"accept takes a list of some of {ACCEPTABLE}.")
    if isinstance(policy.browser_tools, str) or isinstance(policy.state_tools, str):
        raise ValueError("browser_tools and state_tools take a list of names.")
    if not (isinstance(agent, Agent) and (policy.browser_tools or policy.state_tools)):
        return
    external = {tool.name for tool in agent.tools if tool.external}
    if not external.issuperset(policy.browser_tools):
        raise ValueError(
            f"browser_tools takes a list of the agent's external tools: {sorted(external)}."
        )
    if unknown := set(policy.state_tools) - {tool.name for tool in agent.tools}:
        raise ValueError(f"state_tools names {sorted(unknown)}, which the agent does not have.")
