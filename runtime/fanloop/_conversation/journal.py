"""An append-only list of entries, and the state that derives from it. No await, no clock, no I/O.

- `messages` is sendable whenever no call is open, and only grows, unless a restart lies between.
- An approval, an external tool and a crash are one case: an open call.
- Input waits in a queue until the API allows it: after a round's results, and not inside a server call.
"""

from dataclasses import dataclass
from typing import Any, Literal

from .._usage import Usage
from .content import Block, text_block
from .entries import Decision, Entry, Input, Reply, Restart, Result, Spent, Started, Waiting
from .mend import (
    SERVER_CALLS,
    UNKNOWN_OUTCOME,
    Message,
    mend_reply,
    result_block,
    without_files,
    without_loose_ends,
)
from .stops import stop_for


@dataclass(slots=True)
class OpenCall:
    block: Block
    problem: str | None
    started: bool = False
    approved: bool = False
    waiting: Literal["approval", "external"] | None = None


class Journal:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.messages: list[Message] = []
        self.usage = Usage()
        self.open: dict[str, OpenCall] = {}
        self.call_ids: set[str] = set()
        self.reply: list[Block] = []  # the last one's content
        self.setup: str | None = None
        self.container: dict[str, Any] | None = None
        self.answered = False
        self._mid_turn = False
        self._stop_reason = ""  # of the last reply, until more input comes
        self._results: dict[str, Block] = {}
        self._queued: list[Block] = []
        self._server_calls: set[str] = set()
        self._last_was_sent = False

    def add(self, entry: Entry) -> None:
        match entry:
            case Result():
                call = self.open.pop(entry.id)
                self._results[entry.id] = result_block(call.block, entry.content, entry.is_error)
                if not self.open:
                    self.messages.append({"role": "user", "content": list(self._results.values())})
                    self._results, self._last_was_sent = {}, False
            case Started():
                self.open[entry.id].started = True
            case Reply():
                self._apply_reply(entry)
            case Input():
                self._queued += entry.content
                self.answered, self._stop_reason = False, ""
            case Spent():
                self.usage += entry.usage
                self._last_was_sent = True
            case Waiting():
                self.open[entry.id].waiting = entry.kind
            case Decision():
                call = self.open[entry.id]
                call.waiting, call.approved = None, entry.approved
            case Restart():
                self._apply_restart(entry)
        self.entries.append(entry)
        if self._queued and not self.open and not self._server_calls:
            self._deliver()

    def _apply_reply(self, reply: Reply) -> None:
        if self.open:
            raise ValueError("a reply follows a call that has no result")
        self.usage += reply.usage
        self.setup, self.container = reply.setup, reply.container or self.container
        self.reply, self._stop_reason, self._last_was_sent = reply.content, reply.stop_reason, True
        if reply.content:
            self.messages.append({"role": "assistant", "content": reply.content})
        for block in reply.content:
            if block["type"] == "tool_use":
                self.open[block["id"]] = OpenCall(block, reply.problems.get(block["id"]))
                # Holds the result's place, so that results come out in call order.
                self._results[block["id"]] = block
            elif block["type"] in SERVER_CALLS:
                self._server_calls.add(block["id"])
            elif "tool_use_id" in block:
                self._server_calls.discard(block["tool_use_id"])
        self.call_ids.update(self.open)
        stop = stop_for(reply.stop_reason)
        self.answered = not self._queued and (
            stop.then == "answer" or (stop.then == "calls" and not self.open)
        )
        self._mid_turn = stop.then == "continue" or (stop.then == "calls" and bool(self.open))

    def _apply_restart(self, restart: Restart) -> None:
        self.messages = restart.messages + without_loose_ends(self.messages[restart.replaced :])
        self.setup, self._last_was_sent = None, False
        self._server_calls.clear()
        self.call_ids.update(
            b["id"] for m in restart.messages for b in m["content"] if b["type"] == "tool_use"
        )
        if (
            restart.reason == "import"
            and self.messages
            and self.messages[-1]["role"] == "assistant"
        ):
            self.answered, self.reply = True, self.messages[-1]["content"]

    def _deliver(self) -> None:
        # A message that was sent is never edited. The API joins adjacent user messages itself.
        joins = self.messages and self.messages[-1]["role"] == "user" and not self._last_was_sent
        before = self.messages.pop()["content"] if joins else []
        self.messages.append({"role": "user", "content": before + self._queued})
        self._queued, self._last_was_sent = [], False

    def add_prompt(self, content: list[Block]) -> None:
        """A new prompt closes whatever the last turn left open."""
        for call_id, call in list(self.open.items()):
            if call.waiting == "approval":
                self.add(Decision(call_id, False))
            denied = "Not run: the user sent a new message instead."
            self.add(Result(call_id, UNKNOWN_OUTCOME if call.started else denied, True))
        if self._server_calls:
            self.add(Restart("unfinished"))
        if self._stop_reason in ("too_large", "rejected", "blocked"):
            self._withdraw()
        self.add(Input(content, "prompt"))

    def add_note(self, text: str) -> None:
        """Tell the model something on the runtime's behalf, at once."""
        if self._server_calls:
            self.add(Restart("unfinished"))
        self.add(Input([text_block(text)], "runtime"))

    def add_reply(
        self,
        content: list[Block],
        stop_reason: str,
        usage: Usage,
        setup: str,
        container: dict[str, Any] | None = None,
    ) -> None:
        stop = stop_for(stop_reason)
        content, problems = mend_reply(content if stop.keep else [], self.call_ids, stop.mid_turn)
        self.add(Reply(content, stop_reason, usage, setup, container, problems))
        if stop.then != "calls":
            for call_id in list(self.open):
                self.add(
                    Result(
                        call_id,
                        f"Not run: {stop.why}. Call it again if needed, with less input.",
                        True,
                    )
                )
        if self._server_calls and not self._mid_turn:
            self.add(Restart("unfinished"))

    def _withdraw(self) -> None:
        """Take out what the API or a guardrail turned down, which would otherwise fail every later request too."""
        kept = self.messages
        if self._stop_reason == "rejected":
            last = without_files(kept[-1])
            kept = [*kept[:-1], last] if last != kept[-1] else list(map(without_files, kept))
        elif kept[-1]["role"] == "user":
            results = [block for block in kept[-1]["content"] if block["type"] == "tool_result"]
            kept = [*kept[:-1], {"role": "user", "content": results}]
        if kept != self.messages:
            self.add(Restart("withdrawn", without_loose_ends(kept), len(self.messages)))

    def prepare_request(self, setup: str) -> None:
        """Add what the history needs before it can be sent under `setup`."""
        if self.setup not in (None, setup):
            self.add(Restart("setup"))
        # Some models refuse a history that ends with their own words, unless they paused there.
        if self.messages[-1]["role"] == "assistant" and (not self._mid_turn or self.setup is None):
            self.add_note(
                "You were interrupted. Carry on with the task, and give your answer in full."
            )
