"""The messages that the next request begins with."""

import copy
from typing import NamedTuple

from .content import SERVER_CALLS, Block, Message, user_message
from .entries import Restart, Revision
from .late_results import with_late_results, without_orphans
from .repair import with_system_in_place, without_loose_ends


class Checkpoint(NamedTuple):
    """A history as it once was: the first `length` of `messages`."""

    messages: list[Message]
    length: int
    last_blocks: int  # input may have joined the last message since
    setup: str | None


class Measurement(NamedTuple):
    """How many tokens the API counted for a request and its reply: the first `length` messages."""

    tokens: int
    length: int


class History:
    """Owns the list of messages.

    A message is never changed in place. While `edition` stays the same the list only grows, except
    that input may join a last message which was not sent yet. That keeps the prompt cache and the
    model's thinking valid, and lets each message be encoded once.

    Attributes:
        setup: The hash of the system prompt and tools that the thinking in it is bound to.
        measured: The size of the latest request and reply that the API's count tells, until the
            list is rewritten.
        server_calls: Calls that the server has begun and not finished, by id. While there are any,
            the API takes nothing from the user but results.
    """

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.edition = 0
        self.setup: str | None = None
        self.server_calls: dict[str, Block] = {}
        self._last_was_sent = False
        self.measured: Measurement | None = None
        self._tidy_length = 0  # this many messages are known to have no loose ends

    def draft(self) -> "History":
        """A copy on which to try a change out."""
        draft = copy.copy(self)
        draft.messages = self.messages.copy()
        draft.server_calls = self.server_calls.copy()
        return draft

    @property
    def unanswered(self) -> range:
        """The indices of the messages that follow the last reply."""
        start = len(self.messages)
        while start and self.messages[start - 1]["role"] != "assistant":
            start -= 1
        return range(start, len(self.messages))

    def mark_sent(self) -> None:
        self._last_was_sent = True

    def add_reply(self, content: list[Block], setup: str, tokens: int) -> None:
        self.setup = setup
        self._last_was_sent = True
        if content:
            self.messages.append({"role": "assistant", "content": content})
            self._follow_server_calls(content)
            self._measure(content, tokens)

    def _measure(self, reply: list[Block], tokens: int) -> None:
        """Take the API's count as the history's size, unless it is a sum over several passes."""
        if any(block["type"] == "compaction" for block in reply):
            # The API now ignores all that came before this reply.
            self.measured = Measurement(0, len(self.messages) - 1)
        elif tokens and not any(map(_means_another_pass, reply)):
            self.measured = Measurement(tokens, len(self.messages))

    def add_results(self, results: list[Block]) -> None:
        self.messages.append(user_message(results))
        self._last_was_sent = False

    def add_input(self, blocks: list[Block]) -> None:
        last_role = self.messages[-1]["role"] if self.messages else None
        if last_role == "user" and not self._last_was_sent:
            self.messages[-1] = user_message(self.messages[-1]["content"] + blocks)
        elif last_role == "system":
            self._replace(with_system_in_place([*self.messages, user_message(blocks)]))
        else:
            # What was sent is never edited. The API joins adjacent user messages itself.
            self.messages.append(user_message(blocks))
        self._last_was_sent = False

    def add_late_results(self, late: list[Block]) -> None:
        """They join the first message after the last reply, as results come before all else."""
        index = self.unanswered.start
        if index == len(self.messages):
            self.add_results(with_late_results([], late, messages=self.messages))
            return
        blocks = with_late_results(self.messages[index]["content"], late, messages=self.messages)
        if index < len(self.messages) - 1:
            self._replace(self.messages.copy())
        self.messages[index] = user_message(blocks)

    def restart(self, entry: Restart) -> None:
        if entry.messages or entry.replaced:
            rest = without_orphans(without_loose_ends(self.messages[entry.replaced :]))
            self._replace(entry.messages + rest)
        else:
            self._tidy()
        self.setup = None
        self.server_calls.clear()
        self._last_was_sent = False
        if entry.reason == "import":
            for message in self.messages[-2:]:
                if message["role"] == "assistant":
                    self._follow_server_calls(message["content"])

    def revise(self, entry: Revision) -> None:
        if not entry.messages:
            return
        is_answered = min(entry.messages) < self.unanswered.start
        revised = self.messages.copy()
        for index, content in sorted(entry.messages.items(), reverse=True):
            if content:
                revised[index] = {**revised[index], "content": content}
            else:
                del revised[index]
        self._replace(revised)
        self._last_was_sent = False
        if is_answered:
            self.restart(Restart("withdrawn"))

    def checkpoint(self) -> Checkpoint:
        last_blocks = len(self.messages[-1]["content"]) if self.messages else 0
        return Checkpoint(self.messages, len(self.messages), last_blocks, self.setup)

    def restore(self, checkpoint: Checkpoint) -> None:
        """Go back to a checkpoint. Any later one is void after this."""
        messages = checkpoint.messages
        del messages[checkpoint.length :]
        if messages and messages[-1]["role"] == "user":
            messages[-1] = user_message(messages[-1]["content"][: checkpoint.last_blocks])
        tidy_length = min(self._tidy_length, len(messages)) if messages is self.messages else 0
        self._replace(messages)
        self._tidy_length = tidy_length
        self.setup = checkpoint.setup
        self.server_calls.clear()
        self._last_was_sent = False

    def _replace(self, messages: list[Message]) -> None:
        self.messages = messages
        self.edition += 1
        self.measured = None
        self._tidy_length = 0

    def _tidy(self) -> None:
        """Drop loose ends. It may be done every turn, so it looks at the new messages only."""
        start = self._tidy_length
        if any(message["role"] == "system" for message in self.messages[max(start - 1, 0) :]):
            start = 0  # where it may stand depends on its neighbours
        tidied = without_loose_ends(self.messages[start:])
        if start + len(tidied) == len(self.messages):
            self.messages[start:] = tidied
            self.edition += 1
        else:
            self._replace(self.messages[:start] + tidied)  # checkpoints count in the old list
        self._tidy_length = len(self.messages)

    def _follow_server_calls(self, content: list[Block]) -> None:
        for block in content:
            if block["type"] in SERVER_CALLS:
                self.server_calls[block["id"]] = block
            elif "tool_use_id" in block:
                self.server_calls.pop(block["tool_use_id"], None)


def _means_another_pass(block: Block) -> bool:
    """The server reads the input again after each result of its own tools, and after a fallback."""
    return "tool_use_id" in block or block["type"] == "fallback"
