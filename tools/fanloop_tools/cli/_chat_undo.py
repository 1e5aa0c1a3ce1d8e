"""`/undo`: takes back a chat's last turn, in the conversation and in the current folder.

A rewind tells the model that the turn's calls were not undone. What was undone after all follows as
a prompt of its own, the undo note, so a store keeps it and the next request carries it.
"""

import os
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import anyio

from fanloop import Agent, Call, Conversation, Tool, ToolNext
from fanloop.transcript import Item, UserItem

from .._undo import Undo, UndoError, Undone
from ._screen import Screen
from ._setup import Options
from ._text import one_line, quoted

_NOTE_ID = "undo-note-"
_NEVER_RAN = ("requested", "waiting", "denied", "not_run")
_STOPPED = ("timeout", "interrupted", "unknown")
_QUIET_SECONDS = 1
_MAX_LISTED = 20
_MAX_LEFT_LISTED = 200  # the user has to see to each of these
_NO_RECORD = "That turn was not recorded in this folder, or its copies have expired."
_RAN_ON = "A sync tool was stopped, and what its thread did afterwards was not recorded."


@asynccontextmanager
async def open_undo(
    options: Options, agent: Agent[Any, Any], conversation: Conversation, screen: Screen
) -> AsyncIterator["ChatUndo"]:
    """Begin to copy the current folder, if the agent has a tool that could change it."""
    store = options.store and os.path.realpath(options.store)
    name = f"{store}\0{options.conversation_id}" if store else None
    async with AsyncExitStack() as stack:
        files: Undo | str
        try:
            files = await stack.enter_async_context(
                Undo(".", name=name, exclude=[store] if store else [])
            )
        except UndoError as error:
            files = str(error)
        if any(map(_may_change_files, agent.tools)):
            if isinstance(files, Undo):
                files.prepare()
            else:
                screen.say(f"/undo cannot put files back here. {one_line(files)}", "yellow")
        yield ChatUndo(agent, conversation, screen, files)


class ChatUndo:
    """Owns the link between a conversation's turns and their changes to files.

    Args:
        files: The undo of the current folder, or the reason why there is none.

    Attributes:
        agent: The given one, with each call that may change files recorded. Changes that are made
            while the model writes, or while a call waits for approval, are therefore the user's.
    """

    def __init__(
        self, agent: Agent[Any, Any], conversation: Conversation, screen: Screen, files: Undo | str
    ) -> None:
        self._conversation = conversation
        self._screen = screen
        self._files = files
        self._turn_name: str | None = None
        self.agent = agent.replace(tool_middleware=[self._record, *agent.tool_middleware])

    async def begin_turn(self) -> None:
        """Bring the copies up to date, so that no call spends its timeout on that."""
        self._turn_name = None
        if isinstance(self._files, Undo) and any(map(_may_change_files, self.agent.tools)):
            ready = self._files.prepare()
            with anyio.move_on_after(_QUIET_SECONDS):
                await ready.wait()
            if not ready.is_set():
                self._screen.say("Copying the folder for /undo.", "dim")
                await ready.wait()

    async def _record(self, call: Call, next: ToolNext) -> Any:
        if isinstance(self._files, str) or (call.toolset or call.name) in self._harmless_tools():
            return await next(call)
        async with self._files.record(self._current_turn()):
            return await next(call)

    def _harmless_tools(self) -> set[str]:
        """Their names, as of now. A tool that was added to the conversation is not among them."""
        return {tool.name for tool in self.agent.tools if not _may_change_files(tool)}

    async def run(self) -> None:
        """Take back the last turn, and say what that did. A cancel lets it finish."""
        items = self._conversation.transcript()
        start = _last_prompt(items)
        if start is None:
            self._screen.say("There is no turn to take back.\n", "yellow")
            return
        prompt, turn = start
        with anyio.CancelScope(shield=True):
            try:
                undone = await self._take_back_files(prompt, turn)
            except UndoError as error:
                self._screen.say(f"Nothing was taken back. {one_line(str(error))}\n", "red")
                return
            self._show(prompt, undone)  # first, as the files have changed even if the store fails
            # The rewind also drops the notes of the undos that came just before.
            notes = [item.text for item in turn if item.type == "user" and is_undo_note(item)]
            notes += [_note_for(undone)] if undone else []
            await self._conversation.rewind(prompt)
            if notes:
                note_id = _NOTE_ID + secrets.token_hex(8)
                await self._conversation.add_prompt("\n".join(notes), id=note_id)

    async def _take_back_files(self, prompt: UserItem, turn: Sequence[Item]) -> Undone | None:
        """`None` if the turn has made no call that could change a file."""
        calls = [item for item in turn if item.type == "call" and not item.on_server]
        harmless = self._harmless_tools()
        calls = [call for call in calls if not (call.state in _NEVER_RAN or call.name in harmless)]
        if isinstance(self._files, str):
            return Undone(gap=self._files) if calls else None
        undone = await self._files.take_back(_name_of(prompt))
        if undone is None:
            return Undone(gap=_NO_RECORD) if calls else None
        in_threads = {tool.name for tool in self.agent.tools if not tool.is_async}
        if any(call.state in _STOPPED and call.name in in_threads for call in calls):
            undone.gap = undone.gap or _RAN_ON
        return undone

    def _show(self, prompt: UserItem, undone: Undone | None) -> None:
        say = self._screen.say
        say(f"Took back: {one_line(prompt.text, limit=100)}")
        undone = undone or Undone()
        for line in _done_lines(undone):
            say(f"  {line}")
        for line in _not_done_lines(undone):
            say(f"  {line}", "yellow")
        if not (_done_lines(undone) or undone.left or undone.gap):
            say("  No file had to be put back.", "dim")
        if undone.unwatched:
            say(f"  {_unwatched_line(undone)}", "dim")
        if undone.backup:
            say(f"  What undo replaced is kept in {undone.backup}", "dim")
        say("")

    def _current_turn(self) -> str:
        if self._turn_name is None:
            start = _last_prompt(self._conversation.transcript())
            self._turn_name = _name_of(start[0]) if start else ""
        return self._turn_name


def _may_change_files(tool: Tool[Any]) -> bool:
    return not (tool.read_only or tool.external)


def is_undo_note(item: Item) -> bool:
    return item.type == "user" and (item.id or "").startswith(_NOTE_ID)


def ends_in_undo(conversation: Conversation) -> bool:
    """Whether the last prompt is an undo note, which is not meant to be answered."""
    return any(map(is_undo_note, conversation.transcript()[-1:]))


def _last_prompt(items: Sequence[Item]) -> tuple[UserItem, Sequence[Item]] | None:
    """The last prompt of the user's, and all that follows it."""
    for index, item in reversed(list(enumerate(items))):
        if item.type == "user" and item.source == "prompt" and not is_undo_note(item):
            return item, items[index + 1 :]
    return None


def _name_of(prompt: UserItem) -> str:
    """A turn's name, which is the same in every process. An index alone is used again."""
    return f"{prompt.turn} {prompt.time}"


def _note_for(undone: Undone) -> str:
    lines = [*_done_lines(undone), *_not_done_lines(undone)] or ["No file had to be put back."]
    lines += [_unwatched_line(undone)] if undone.unwatched else []
    return "\n".join(
        [
            "[The user took back a turn with /undo. Whatever is said above of its calls, this is "
            "what became of their changes to the files in the working folder:",
            *(f"- {line}" for line in lines),
            "Their other effects remain. Read a file again before you rely on it.]",
        ]
    )


def _done_lines(undone: Undone) -> list[str]:
    return [
        *_capped([f"restored  {quoted(path)}" for path in undone.restored], "restored"),
        *_capped([f"removed   {quoted(path)}" for path in undone.removed], "removed"),
        *_capped(
            [f"restored  {quoted(path)}, with other edits kept" for path in undone.merged],
            "restored",
        ),
    ]


def _not_done_lines(undone: Undone) -> list[str]:
    lines = [f"left      {quoted(path)}: {why}" for path, why in undone.left.items()]
    lines = _capped(lines, "left", limit=_MAX_LEFT_LISTED)
    if undone.gap:
        lines.append(f"The turn's changes to files may remain. {one_line(undone.gap)}")
    return lines


def _unwatched_line(undone: Undone) -> str:
    names = ", ".join(map(quoted, undone.unwatched[:_MAX_LISTED]))
    if more := undone.unwatched[_MAX_LISTED:]:
        names += f" and {len(more):,} more"
    return f"Any changes stay in the folders that undo does not look into: {names}"


def _capped(lines: list[str], word: str, limit: int = _MAX_LISTED) -> list[str]:
    more = len(lines) - limit
    return [*lines[:limit], f"{word:<10}and {more:,} more"] if more > 1 else lines
