"""The tools that one run has from moment to moment."""

import threading
from collections.abc import Iterable, Mapping
from dataclasses import replace
from logging import WARNING
from typing import Any
from uuid import uuid4

from .._journal.calls import OpenCall
from .._journal.entries import Choice, Selection
from .._log import log
from .._tools.given import AnyTool, as_tool, client_tool, is_read_only, name_of
from .._tools.tool import Tool
from .._turn.turn import Turn
from .subagents import short_hash
from .toolbox import Toolbox

TOOL_IS_GONE = "its tool has been removed or redefined."
_WAS_LOST = "was added as a function, which was lost when the conversation was loaded again"
_WAIT_IS_TAKEN = "the runtime has a tool of that name"


class RunTools:
    """Owns which tools a run has: added ones, its agent's, its sources' and a client's.

    A name belongs to the first of those four that has it, even while that tool is hidden or lost.
    `add` and `remove` work from any thread.

    Attributes:
        toolbox: The tools as of the last `refresh`, which are those that the model knows. So a call
            is judged and run by one and the same tool.
        may_change: The run has, or has had, anything but its agent's fixed tools.
    """

    def __init__(self, agents: Toolbox, turn: Turn, *, has_deps: bool, run_id: str) -> None:
        self.toolbox = agents
        self.may_change = agents.may_change
        self._agents = agents
        self._turn = turn
        self._has_deps = has_deps
        self._run_id = run_id
        self._lock = threading.Lock()
        self._unrecorded: dict[str, Choice] = {}
        self._latest = agents
        self._latest_inputs: tuple[object, ...] = ()
        self._listed: list[Any] = []  # as the sources last gave them
        self._made: list[AnyTool] = []  # of `_listed`
        self._left_out: set[str] = set()  # each is logged once

    def refresh(self) -> None:
        """Take up all changes. No reply may be on its way."""
        journal = self._turn.journal
        if self.may_change or journal.selection or journal.client_tools:
            self.may_change = True
            self.record()
            self.toolbox = self._read()

    def record(self) -> None:
        """Put what was added and removed into the journal. Only the event loop may call this."""
        if self._unrecorded:
            with self._lock:
                recorded = self._turn.journal.selection
                news = {name: c for name, c in self._unrecorded.items() if recorded.get(name) != c}
                if news:
                    self._turn.append(Selection(news))
                self._unrecorded = {}

    # Whether a call may go on

    def still_has(self, tool: Tool[Any]) -> bool:
        """Whether a tool has been neither removed nor redefined, even since the last `refresh`."""
        try:
            now = self._read().tools.get(tool.name)
        except Exception:  # a source has failed, which the next `refresh` raises
            return False
        if now is None or now.definition != tool.definition or now.external != tool.external:
            return False
        return _strictness(now) <= _strictness(tool)

    def fingerprint(self, tool: Tool[Any]) -> str | None:
        """What an approval is bound to. The agent's own tools may change with a deploy."""
        return None if self._agents.tools.get(tool.name) is tool else short_hash(tool.definition)

    def why_refused(self, call: OpenCall, tool: Tool[Any] | None) -> str | None:
        """Why the tool that now has a call's name must not take the call, if it must not."""
        if tool is None:
            if self._is_lost(self._turn.journal.selection.get(call.block["name"])):
                return f"its tool {_WAS_LOST}."
            return TOOL_IS_GONE if call.was_approved else None
        if call.was_approved and (
            tool.is_from_client or call.approval_for != self.fingerprint(tool)
        ):
            return TOOL_IS_GONE
        return None if self.still_has(tool) else TOOL_IS_GONE

    def _is_lost(self, choice: Choice | None) -> bool:
        return isinstance(choice, str) and choice not in self._turn.added_tools

    # Adding and removing

    def add(self, given: Iterable[Any]) -> None:
        """Add all of some tools, or raise and add none."""
        with self._lock:
            selection = self._selection()
            known = _by_name([*self._agents.all_tools.values(), *self._from_sources()])
            added = self._added(selection)
            choices: dict[str, Choice] = {}
            functions = {}
            for each in given:
                if name := _find(each, known):
                    self._check(known[name])
                    choices[name] = True
                elif name := _find(each, added):
                    choices[name] = selection[name]
                elif isinstance(each, str):
                    raise ValueError(f"Neither the agent nor a source has a tool named {each!r}.")
                else:
                    tool = as_tool(each)
                    name = name_of(tool)
                    if name in self._agents.all_tools and selection.get(name, True) is True:
                        message = f"The agent has another tool named {name!r}. Remove it first."
                        raise ValueError(message)
                    self._check(tool)
                    key = uuid4().hex[:16]
                    functions[key] = tool
                    choices[name] = key
            self._turn.added_tools.update(functions)
            self._choose(choices)

    def remove(self, given: Iterable[Any]) -> None:
        """Remove all of some tools, or raise and remove none."""
        with self._lock:
            selection = self._selection()
            owners = self._owners(selection)
            names = [
                each if isinstance(each, str) else _find(each, owners) or name_of(as_tool(each))
                for each in given
            ]
            unknown = [name for name in names if name not in owners and name not in selection]
            # A source may have just dropped the tool, and may bring it back.
            if unknown and not self._agents.sources:
                known = ", ".join(owners) or "none"
                raise ValueError(f"There is no tool named {unknown[0]!r}. The tools are: {known}.")
            self._choose(dict.fromkeys(names, False))

    def _check(self, tool: AnyTool) -> None:
        if problem := self._problem_with(tool):
            raise ValueError(f"Tool {name_of(tool)!r} cannot be added: {problem}.")

    def _choose(self, choices: Mapping[str, Choice]) -> None:
        self.may_change = True
        self._unrecorded.update(choices)

    # Putting the tools together. All but `_read` need the lock.

    def _read(self) -> Toolbox:
        """The tools as they are now. It is the same object until they change."""
        with self._lock:
            selection = self._selection()
            inputs = (selection, self._from_sources(), self._turn.journal.client_tools)
            if inputs != self._latest_inputs:
                self._latest = self._assemble(selection)
                self._latest_inputs = inputs
            return self._latest

    def _selection(self) -> Mapping[str, Choice]:
        recorded = self._turn.journal.selection
        return {**recorded, **self._unrecorded} if self._unrecorded else recorded

    def _from_sources(self) -> list[AnyTool]:
        """A function that a source lists again is not made into a tool again, which is slow."""
        listed = self._agents.from_sources()
        if listed != self._listed:
            made = dict(zip(map(id, self._listed), self._made, strict=True))
            self._made = [made.get(id(each)) or as_tool(each) for each in listed]
            self._listed = listed
        return self._made

    def _added(self, selection: Mapping[str, Choice]) -> dict[str, AnyTool]:
        """The functions that have been added and not lost, by name."""
        functions = self._turn.added_tools
        return {name: functions[key] for name, key in selection.items() if key in functions}

    def _owners(self, selection: Mapping[str, Choice]) -> dict[str, AnyTool]:
        """The tool that has each name, whether or not the model is to get it."""
        from_client = map(client_tool, self._turn.journal.client_tools)
        owners = dict(self._agents.all_tools)
        for tool in (*self._from_sources(), *from_client):
            if owners.setdefault(name_of(tool), tool) is not tool:
                self._leave_out(name_of(tool), "another tool has its name")
        for name, choice in selection.items():
            if self._is_lost(choice):
                owners.pop(name, None)
                self._leave_out(name, f"it {_WAS_LOST}. Give it to the agent with hidden=True")
        return owners | self._added(selection)

    def _assemble(self, selection: Mapping[str, Choice]) -> Toolbox:
        tools: dict[str, AnyTool] = {}
        for name, tool in self._owners(selection).items():
            is_hidden = isinstance(tool, Tool) and tool.hidden
            choice = selection.get(name)
            if choice is False or (is_hidden and choice is None):
                continue
            if problem := self._problem_with(tool):
                self._leave_out(name, problem)
            else:
                tools[name] = tool
        runnable = {name: each for name, each in tools.items() if isinstance(each, Tool)}
        has_background = any(each.background_after is not None for each in runnable.values())
        # A call may be in the background when the last such tool goes, so `wait` stays.
        has_wait = self._latest.has_wait or (
            has_background and "wait" not in self._agents.all_tools
        )
        if has_wait and "wait" in tools:
            del tools["wait"]
            runnable.pop("wait", None)
            self._leave_out("wait", _WAIT_IS_TAKEN)
        return replace(self._agents, all_tools=tools, tools=runnable, has_wait=has_wait)

    def _problem_with(self, tool: AnyTool) -> str | None:
        if self._agents.all_tools.get(name_of(tool)) is tool:
            return None  # the run would not have begun
        if self._agents.is_read_only and not is_read_only(tool):
            return "it may have side effects, and this run is inside a read_only tool"
        if isinstance(tool, Tool) and tool.needs_deps and not self._has_deps:
            return "it takes deps, and this run has none"
        if name_of(tool) == "wait" and self._latest.has_wait:
            return _WAIT_IS_TAKEN
        return None

    def _leave_out(self, name: str, reason: str) -> None:
        if name not in self._left_out:
            self._left_out.add(name)
            log(WARNING, "tool_left_out", run_id=self._run_id, tool=name, reason=reason)


def _strictness(tool: Tool[Any]) -> int:
    """Whether no call of a tool needs an approval, some do, or all do."""
    return 1 if callable(tool.approval) else 2 * bool(tool.approval)


def _by_name(tools: list[AnyTool]) -> dict[str, AnyTool]:
    """Of two with one name, the first."""
    return {name_of(each): each for each in reversed(tools)}


def _find(given: Any, tools: Mapping[str, AnyTool]) -> str | None:
    """The name of the one among `tools` that `given` names, or is, or was made into."""
    if isinstance(given, str):
        return given if given in tools else None
    for name in [given.name] if isinstance(given, Tool) else tools:
        each = tools.get(name)
        if each == given or (isinstance(each, Tool) and each.is_made_of(given)):
            return name
    return None
