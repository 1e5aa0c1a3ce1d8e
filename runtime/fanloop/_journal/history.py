"""The messages that the next request begins with."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from .content import SERVER_CALLS, Block, Message, means_another_pass, user_message
from .entries import Reply, Restart, Revision
from .late_results import with_late_results, without_orphans
from .repair import with_system_in_place, without_loose_ends
from .tool_changes import system_message, without_tool_changes


class Checkpoint(Struct, frozen=True, gc=False):
    """A history as it once was: the first `length` of `messages`."""

    messages: list[Message]
    length: int
    last_blocks: int  # input may have joined the last message since
    setup: str | None
    declared: list[dict[str, Any]] | None
    tool_changes: tuple[Block, ...] | None


class Measurement(NamedTuple):
    """How many tokens the API counted for a request and its reply: the first `length` messages."""

    tokens: int
    length: int


class History:
    """Owns the list of messages.

    A message is never changed in place. While `edition` stays the same the list only grows, except
    that input may join a last message which was not sent yet. That keeps the prompt cache and the
    model's thinking valid, and lets each message be encoded once.
    """

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._edition = 0
        self._setup: str | None = None
        self._declared: list[dict[str, Any]] | None = None
        self._tool_changes: tuple[Block, ...] | None = None
        self._server_calls: dict[str, Block] = {}
        self._measured: Measurement | None = None
        self._last_was_sent = False
        self._tidy_length = 0  # this many messages are known to have no loose ends

    @property
    def messages(self) -> Sequence[Message]:
        return self._messages

    @property
    def edition(self) -> int:
        return self._edition

    @property
    def setup(self) -> str | None:
        """The hash of the system prompt and the tools that the thinking in it is bound to."""
        return self._setup

    @property
    def declared(self) -> Sequence[dict[str, Any]] | None:
        """The definitions of those tools, if a reply has recorded them."""
        return self._declared

    @property
    def tool_changes(self) -> Sequence[Block] | None:
        """The blocks that amend those tools and are in force. `None` if it has never held any."""
        return self._tool_changes

    @property
    def server_calls(self) -> Mapping[str, Block]:
        """The calls that the server has begun and not finished, by id.

        While there are any, the API takes nothing from the user but results.
        """
        return self._server_calls

    @property
    def measured(self) -> Measurement | None:
        """The latest size that the API's count tells, until the list is rewritten."""
        return self._measured

    @property
    def unanswered(self) -> range:
        """The indices of the messages that follow the last reply."""
        start = len(self._messages)
        while start and self._messages[start - 1]["role"] != "assistant":
            start -= 1
        return range(start, len(self._messages))

    def draft(self) -> "WritableHistory":
        """A copy on which to try a change out."""
        draft = WritableHistory()
        vars(draft).update(
            vars(self), _messages=self._messages.copy(), _server_calls=self._server_calls.copy()
        )
        return draft


class WritableHistory(History):
    """A history as its journal has it, or a draft of one."""

    def mark_sent(self) -> None:
        self._last_was_sent = True

    def add_reply(self, reply: Reply, server_blocks: list[Block], tokens: int) -> None:
        """`server_blocks` are those of its content that are `of_the_server`."""
        content = reply.content
        if reply.tools is not None or reply.setup != self._setup:
            self._declared = reply.tools
        self._setup = reply.setup
        self._last_was_sent = True
        if not content:
            return
        if reply.tool_changes:
            self._messages.append(system_message(reply.tool_changes))
            self._tool_changes = (*(self._tool_changes or ()), *reply.tool_changes)
        self._messages.append({"role": "assistant", "content": content})
        self._follow_server_calls(server_blocks)
        self._measure(server_blocks, tokens)
        if self._tool_changes:
            self._follow_compaction(server_blocks)

    def _follow_compaction(self, reply: list[Block]) -> None:
        """After a summary of the API's own, only the tool changes that it lists are in force."""
        for block in reply:
            if block["type"] == "compaction" and block.get("content"):
                self._tool_changes = tuple(block.get("tool_changes") or ())

    def _measure(self, reply: list[Block], tokens: int) -> None:
        """Take the API's count as the history's size, unless it is a sum over several passes."""
        if not any(map(means_another_pass, reply)):
            if tokens:
                self._measured = Measurement(tokens, len(self._messages))
        elif any(block["type"] == "compaction" for block in reply):
            # The API now ignores all that came before this reply.
            self._measured = Measurement(0, len(self._messages) - 1)

    def add_results(self, results: list[Block]) -> None:
        self._messages.append(user_message(results))
        self._last_was_sent = False

    def add_input(self, blocks: list[Block]) -> None:
        last_role = self._messages[-1]["role"] if self._messages else None
        if last_role == "user" and not self._last_was_sent:
            self._messages[-1] = user_message(self._messages[-1]["content"] + blocks)
        elif last_role == "system":
            self._replace(with_system_in_place([*self._messages, user_message(blocks)]))
        else:
            # What was sent is never edited. The API joins adjacent user messages itself.
            self._messages.append(user_message(blocks))
        self._last_was_sent = False

    def add_late_results(self, late: list[Block]) -> None:
        """Add results to the first message after the last reply, where the API wants them."""
        index = self.unanswered.start
        if index == len(self._messages):
            self.add_results(with_late_results([], late, messages=self._messages))
            return
        blocks = with_late_results(self._messages[index]["content"], late, messages=self._messages)
        if index < len(self._messages) - 1:
            self._replace(self._messages.copy())
        self._messages[index] = user_message(blocks)

    def restart(self, entry: Restart) -> None:
        """Nothing is bound to the old tools after this, so the next request declares its own."""
        if entry.messages or entry.replaced:
            rest = without_orphans(without_loose_ends(self._messages[entry.replaced :]))
            self._replace(entry.messages + rest)
        if self._tool_changes is not None:
            self._replace(without_tool_changes(self._messages))
        if not (entry.messages or entry.replaced):
            self._tidy()
        self._setup = None
        self._declared = None
        self._tool_changes = None
        self._server_calls.clear()
        self._last_was_sent = False
        if entry.reason == "import":
            for message in self._messages[-2:]:
                if message["role"] == "assistant":
                    self._follow_server_calls(message["content"])

    def revise(self, entry: Revision) -> None:
        if not entry.messages:
            return
        is_answered = min(entry.messages) < self.unanswered.start
        revised = self._messages.copy()
        for index, content in sorted(entry.messages.items(), reverse=True):
            if content:
                revised[index] = {**revised[index], "content": content}
            else:
                del revised[index]
        self._replace(revised)
        self._last_was_sent = False
        if is_answered:
            self.restart(Restart("withdrawn"))

    def checkpoint(self, length: int | None = None) -> Checkpoint:
        """Of the first `length` messages, by default all."""
        length = len(self._messages) if length is None else length
        last_blocks = len(self._messages[length - 1]["content"]) if length else 0
        return Checkpoint(
            self._messages, length, last_blocks, self._setup, self._declared, self._tool_changes
        )

    def restore(self, checkpoint: Checkpoint) -> None:
        """Go back to a checkpoint. Any later one is void after this."""
        messages = checkpoint.messages
        del messages[checkpoint.length :]
        if messages and messages[-1]["role"] == "user":
            messages[-1] = user_message(messages[-1]["content"][: checkpoint.last_blocks])
        tidy_length = min(self._tidy_length, len(messages)) if messages is self._messages else 0
        self._replace(messages)
        self._tidy_length = tidy_length
        self._setup = checkpoint.setup
        self._declared = checkpoint.declared
        self._tool_changes = checkpoint.tool_changes
        self._server_calls.clear()
        self._last_was_sent = False

    def _replace(self, messages: list[Message]) -> None:
        self._messages = messages
        self._edition += 1
        self._measured = None
        self._tidy_length = 0

    def _tidy(self) -> None:
        """Drop loose ends. It may be done every turn, so it looks at the new messages only."""
        start = self._tidy_length
        if any(message["role"] == "system" for message in self._messages[max(start - 1, 0) :]):
            start = 0  # where a system message may stand depends on its neighbours
        tidied = without_loose_ends(self._messages[start:])
        if start + len(tidied) == len(self._messages):
            self._messages[start:] = tidied
            self._edition += 1
        else:
            self._replace(self._messages[:start] + tidied)  # checkpoints still index the old list
        self._tidy_length = len(self._messages)

    def _follow_server_calls(self, content: list[Block]) -> None:
        for block in content:
            if block["type"] in SERVER_CALLS:
                self._server_calls[block["id"]] = block
            elif "tool_use_id" in block:
                self._server_calls.pop(block["tool_use_id"], None)
