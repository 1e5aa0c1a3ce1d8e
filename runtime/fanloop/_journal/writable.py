"""What each entry does to a journal.

Only `Turn` adds to a conversation's journal. All other code gets it as a `Journal`, and reads it.
"""

from collections.abc import Iterable, Sequence
from typing import Self

from msgspec.json import encode
from msgspec.structs import replace

from .._errors import LimitReached
from .._usage import Usage
from . import entries
from .calls import CallState, Effect, Nesting
from .content import (
    SERVER_CALLS,
    Block,
    Content,
    ids_of_calls,
    is_result,
    of_the_server,
    text_block,
)
from .entries import Entry
from .history import Checkpoint
from .inbox import Blocks, Inbox
from .journal import Journal
from .late_results import as_late
from .repair import has_side_effects, result_block
from .stops import OwnStop, Then, stop_for
from .turns import Allowance, BeforeTurn, TurnRecord


class WritableJournal(Journal):
    """A journal that takes entries."""

    def __init__(self, call_ids: set[str] | None = None) -> None:
        super().__init__(call_ids)
        self._parent: tuple[Self, Nesting] | None = None  # while a sub-agent's call is open
        self._last_request_tokens = 0
        self._rewind_note: Blocks = ()  # goes ahead of the next prompt

    def add(self, entry: Entry) -> None:
        """Append an entry, here and in the journals above. Raises if it does not fit the state."""
        self._apply(entry)
        if self._parent:
            self._pass_up(entry)

    # Sub-agents

    def new_subagent(self) -> Self:
        """An empty journal for `adopt`."""
        return type(self)(self._call_ids)

    def adopt(self, call_id: str, key: str, subagent: Self) -> None:
        """Nest a sub-agent's journal, with the entries that it has so far, in an open call."""
        subagent._parent = (self, Nesting(self.calls[call_id].block, key))
        self._subagents.setdefault(call_id, {})[key] = subagent
        for entry in subagent.entries:
            subagent._pass_up(entry)

    def _pass_up(self, entry: Entry) -> None:
        if self._parent:
            parent, nesting = self._parent
            nested = nesting.wrap(entry)
            parent._entries.append(nested)
            parent._follow_inner_calls(nesting, entry)
            parent._pass_up(nested)

    def _pass_down(self, nested: entries.Nested) -> None:
        if nested.key not in self.subagents_of(nested.id):
            self.adopt(nested.id, nested.key, self.new_subagent())
        self._subagents[nested.id][nested.key]._apply(nested.entry)
        self._follow_inner_calls(Nesting(self.calls[nested.id].block, nested.key), nested.entry)

    def _follow_inner_calls(self, nesting: Nesting, entry: Entry) -> None:
        """Note which sub-agent has each open call, so that a decision need not search them all."""
        _, entry = entries.unnest(entry)
        if isinstance(entry, entries.Reply):
            self._nestings |= dict.fromkeys(ids_of_calls(entry.content), nesting)
        elif isinstance(entry, entries.CallResult):
            self._nestings.pop(entry.id, None)

    # Entries

    def _apply(self, entry: Entry) -> None:
        calls = self._calls
        match entry:
            case entries.CallResult():
                self._close_call(entry)
            case entries.Started():
                state = CallState.STARTED
                calls.move(entry.id, state, is_repeatable=entry.repeatable, interruption=None)
            case entries.Reply():
                self._take_reply(entry)
            case entries.Spent():
                self._count(entry.usage, entry.usd)
                if entry.call_id is None and not entry.refresh:
                    self._history.mark_sent()
                    self._last_request_tokens = 0 if entry.summed else entry.usage.total_tokens
            case entries.Input():
                self._take_input(entry)
            case entries.Nested():
                self._pass_down(entry)
            case entries.Waiting():
                calls.begin_wait(entry)
            case entries.Verdict():
                calls.take_verdict(entry)
            case entries.Answered():
                calls.take_answer(entry)
            case entries.Backgrounded():
                self._has_used_background = True
                calls.answer_as_running(entry.id, entry.content)
            case entries.Suspended():
                calls.change(entry.id, interruption=entry.content)
                if entry.unstarted:
                    calls.requeue(entry.id, is_approved=calls.by_id[entry.id].was_approved)
            case entries.Steering():
                self._inbox.steering += tuple(entry.content)
                self._note_id(entry.id)
            case entries.Delivery():
                self._note_steering(self._inbox.steering)
                self._inbox.deliver()
                self._expect_reply()
            case entries.ServerStarted():
                self._streaming_effects.add(entry.tool)
            case entries.Lost():
                self._streaming_effects.clear()
                self._effects += [Effect({"name": name}, None) for name in entry.tools]
                self._inbox.queued_words += tuple(entry.note)
            case entries.Worked():
                seconds = self._allowance.seconds + entry.seconds
                self._allowance = replace(self._allowance, seconds=seconds)
            case entries.Restart():
                self._restart(entry)
            case entries.Revision():
                self._revise(entry)
            case entries.Rewind():
                self._rewind(entry)
            case entries.Ended():
                self._ending = entry
                self._sleeps = ()
                if entry.error:
                    self._failures += (entry.error,)
            case entries.Resumed():
                if self._ending and self._ending.error == LimitReached.__name__:
                    self._allowance = Allowance()
                self._ending = None
            case entries.Queued():
                self._queued[entry.id] = entry
                self._note_id(entry.id)
            case entries.Slept():
                self._sleeps += (entry,)
            case entries.Selection():
                self._selection = {**self._selection, **entry.choices}
            case entries.ClientTools():
                self._last_client_tools = entry.definitions or self._last_client_tools
                self._client_tools = () if entry.definitions == [] else self._last_client_tools
        self._entries.append(entry)
        if not calls.awaited:
            self._extend_history()

    def _extend_history(self) -> None:
        """No call holds the round up, so its results join the history, and then any input."""
        if self._calls.results:
            self._history.add_results(self._calls.end_round())
        if self._inbox.has_queued and not self._history.server_calls:
            self._inbox.empty_into(self._history)

    def _count(self, usage: Usage, usd: float | None) -> None:
        used = self._allowance
        self._usage += usage
        self._allowance = replace(
            used, tokens=used.tokens + usage.total_tokens, usd=used.usd + (usd or 0)
        )

    # Input

    def _take_input(self, entry: entries.Input) -> None:
        if entry.source == "prompt":
            self._begin_turn(entry.content, self._history.checkpoint())
            self._inbox.queued_words += self._rewind_note
            self._rewind_note = ()
            self._sleeps = ()
            if entry.id is not None:
                self._queued.pop(entry.id, None)
        elif entry.source == "steering":
            self._note_steering(entry.content)
        self._note_id(entry.id)
        self._inbox.queued_words += tuple(entry.content)
        self._expect_reply()

    def _begin_turn(self, prompt: list[Block], history: Checkpoint) -> None:
        before = BeforeTurn(
            history=history,
            effects=len(self._effects),
            rewind_note=self._rewind_note,
            was_answered=self._is_last_reply_final,
            ending=self._ending,
            allowance=self._allowance,
            selection=self._selection,
        )
        self._turns.append(TurnRecord(prompt, before))
        self._client_tools = ()
        self._keeps_unsigned_thinking = True
        self._allowance = Allowance()
        self._ending = None

    def _note_steering(self, words: Sequence[Block]) -> None:
        if self._turns and words:
            turn = self._turns[-1]
            self._turns[-1] = replace(turn, steering=[*turn.steering, *words])

    def _note_id(self, input_id: str | None) -> None:
        if input_id is not None:
            self._input_ids.add(input_id)

    def _expect_reply(self) -> None:
        self._is_last_reply_final = False
        self._last_stop = None

    # Replies and results

    def _take_reply(self, reply: entries.Reply) -> None:
        self._calls.open(reply.content, reply.problems)
        self._call_ids.update(self._calls.awaited)
        self._streaming_effects.clear()
        if reply.usage:
            self._count(reply.usage, None)
        if reply.container:
            self._container_id = reply.container["id"]
        server_blocks = of_the_server(reply.content)
        if server_blocks:
            self._note_server_effects(server_blocks)
        if reply.repeats_tools:
            reply = replace(reply, tools=self._last_declared)
        elif reply.tools is not None:
            self._last_declared = reply.tools
        self._history.add_reply(reply, server_blocks, self._last_request_tokens)
        self._last_request_tokens = 0  # middleware may give the next reply with no request
        self._last_reply = reply.content
        self._last_stop = reply.stop_reason

        then = stop_for(reply.stop_reason).then
        is_final = then is Then.ANSWER or (then is Then.RUN_CALLS and not self._calls.awaited)
        self._is_last_reply_final = is_final and not self._inbox.has_queued
        if reply.stop_reason != OwnStop.INTERRUPTED:
            self._allowance = replace(self._allowance, rounds=self._allowance.rounds + 1)
        if reply.content:
            self._failures = ()
            self._end_outage()
            self._note_reply(() if then is Then.ASK_AGAIN else _called_in(reply.content))

    def _end_outage(self) -> None:
        """The model has replied. If to a sub-agent, that is progress for the turns above too."""
        self._sleeps = ()
        if self._parent:
            self._parent[0]._end_outage()

    def _note_reply(self, called: Iterable[str]) -> None:
        if self._turns:
            turn = self._turns[-1]
            self._turns[-1] = replace(turn, has_reply=True, called=turn.called.union(called))

    def _note_server_effects(self, content: list[Block]) -> None:
        begun = dict(self._history.server_calls)
        for block in content:
            if block["type"] in SERVER_CALLS:
                begun[block["id"]] = block
            elif (call := begun.get(block.get("tool_use_id", ""))) and has_side_effects(call):
                self._effects.append(Effect(call, not block.get("is_error")))

    def _close_call(self, result: entries.CallResult) -> None:
        call = self._calls.by_id[result.id]
        is_unknown = result.failure in ("unknown", "timeout")
        has_effects = call.may_have_run or self._subagents
        if has_effects and result.failure not in ("denied", "not_run"):
            self._effects += self._effects_of(call, None if is_unknown else not result.is_error)
        if result.id in self._subagents:
            for subagent in self._subagents.pop(result.id).values():
                subagent._parent = None  # a run that outlives the call adds nothing more here
        content = _with_edit(result.content, call.block) if call.is_edited else result.content
        block = result_block(call.block, content, result.is_error)
        is_late = self._calls.close(result.id, block)
        if is_late:
            self._inbox.late_results.append(as_late(block))

    # Changes to the history

    def _restart(self, entry: entries.Restart) -> None:
        self._history.restart(entry)
        if entry.reason == "import":
            self._take_import()
        elif entry.reason == "withdrawn":
            # Version 1 had no `Rewind`, and took out a prompt that was turned down this way.
            was_turned_down = self._last_stop in (OwnStop.BLOCKED, OwnStop.TOO_LARGE)
            if was_turned_down and self._turns and not self._turns[-1].has_reply:
                self._turns.pop()

    def _take_import(self) -> None:
        messages = self._history.messages
        for index, message in enumerate(messages):
            content = message["content"]
            if message["role"] == "assistant":
                self._is_last_reply_final = content[-1]["type"] == "text"
                self._call_ids.update(ids_of_calls(content))
                self._note_reply(_called_in(content))
                continue
            if message["role"] == "user" and not is_result(content[0]):
                self._begin_turn(content, self._history.checkpoint(index))
            self._is_last_reply_final = False
        if messages and messages[-1]["role"] == "assistant":
            self._last_reply = messages[-1]["content"]
            if self._history.server_calls:
                self._is_last_reply_final = False
                self._last_stop = "pause_turn"

    def _revise(self, entry: entries.Revision) -> None:
        self._history.revise(entry)
        if entry.reason == "container":
            self._container_id = None
        elif entry.reason == "thinking":
            self._keeps_unsigned_thinking = False

    def _rewind(self, entry: entries.Rewind) -> None:
        if self._calls.by_id:
            raise ValueError("a rewind follows a call that has no result")
        before = self._turns[entry.prompt].before
        del self._turns[entry.prompt :]
        if entry.withdraws:
            withdrawn = self._effects[before.effects :]
            self._effects[before.effects :] = [effect.without_input() for effect in withdrawn]
        self._history.restore(before.history)
        messages = self._history.messages
        self._is_last_reply_final = before.was_answered
        self._last_reply = messages[-1]["content"] if before.was_answered and messages else []
        self._last_stop = None
        self._ending = before.ending
        self._allowance = before.allowance
        self._selection = before.selection
        self._streaming_effects.clear()
        self._inbox = Inbox()
        self._rewind_note = (*before.rewind_note, *entry.note)


def _with_edit(content: Content, call: Block) -> Content:
    """A result that tells the model of the arguments which an approval has given its call."""
    note = f"[The user changed this call's arguments to {encode(call['input']).decode()}]"
    return f"{note}\n{content}" if isinstance(content, str) else [text_block(note), *content]


def _called_in(content: list[Block]) -> list[str]:
    return [
        str(block.get("name"))
        for block in content
        if block["type"] == "tool_use" or block["type"] in SERVER_CALLS
    ]
