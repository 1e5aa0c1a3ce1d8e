"""An agent's tools, and those that one run of it has from moment to moment."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from logging import WARNING
from typing import Any

from .._journal.content import Block
from .._journal.entries import NO_SELECTION, Selection
from .._journal.late_results import WAIT_TOOL
from .._log import log
from .._tools.context import ToolMiddleware
from .._tools.given import (
    AnyTool,
    Definition,
    ToolSource,
    as_tool,
    client_tool,
    definition_of,
    is_read_only,
    name_of,
)
from .._tools.tool import Tool
from .._turn.turn import Turn

_SELECTING = threading.Lock()  # a sync tool adds and removes tools from its own thread


@dataclass(frozen=True, kw_only=True, slots=True)
class Toolbox:
    """Some tools, and an agent's settings for running their calls.

    Attributes:
        all_tools: By name, the server's included. A toolset has the name of its family.
        tools: Those of them that run here.
        sources: Where further tools come from.
        image_chars: The platform's limit on an image.
        has_wait: Some tool may go to the background, so the runtime answers `wait`.
        is_read_only: The run works inside a `read_only` tool, so no tool may have side effects.
    """

    all_tools: Mapping[str, AnyTool]
    tools: Mapping[str, Tool[Any]]
    sources: Sequence[ToolSource]
    timeout: float
    max_parallel: int
    middleware: Sequence[ToolMiddleware]
    image_chars: int
    has_wait: bool
    is_read_only: bool = False

    @property
    def definitions(self) -> tuple[Definition, ...]:
        """A request's `tools`."""
        definitions = tuple(map(definition_of, self.all_tools.values()))
        return (*definitions, WAIT_TOOL) if self.has_wait else definitions

    def from_sources(self) -> list[Any]:
        """What the sources have now, as they give it."""
        return [each for source in self.sources for each in source.tools]

    def tool_for(self, call: Block) -> Tool[Any] | None:
        """A member of a toolset may have the name of another tool, so its family decides."""
        family = call.get("toolset_name")
        tool = self.tools.get(str(family or call.get("name")))
        return tool if tool and bool(tool.toolset) == bool(family) else None

    def timeout_of(self, tool: Tool[Any] | None) -> float:
        """Seconds for one attempt."""
        return self.timeout if tool is None or tool.timeout is None else tool.timeout


class RunTools:
    """Owns which tools a run has: its agent's, those that were added, its sources' and a client's.

    A name belongs to the first of those four that has it. `add` and `remove` work from any thread.

    Attributes:
        toolbox: The tools as of the last `refresh`, which are those that the model knows. So a call
            is judged and run by one and the same tool.
    """

    def __init__(self, agents: Toolbox, turn: Turn, *, has_deps: bool, run_id: str) -> None:
        self.toolbox = agents
        self._agents = agents
        self._turn = turn
        self._has_deps = has_deps
        self._run_id = run_id
        self._unrecorded: Selection | None = None
        self._latest = agents
        self._latest_inputs: tuple[object, ...] = ()
        self._left_out: set[str] = set()  # each is logged once

    @property
    def may_change(self) -> bool:
        """Whether the run has anything but its agent's fixed tools."""
        journal = self._turn.journal
        is_selected = self._unrecorded or journal.selection is not NO_SELECTION
        return bool(self._agents.sources or journal.client_tools or is_selected)

    def refresh(self) -> None:
        """Take up all changes. No reply may be on its way."""
        self.record()
        self.toolbox = self._read()

    def still_has(self, tool: Tool[Any]) -> bool:
        """Whether a tool has been neither removed nor redefined, even since the last `refresh`."""
        try:
            now = self._read().tools.get(tool.name)
        except Exception:  # a source has failed, which the next `refresh` raises
            return False
        if now is None or (now.is_gated and not tool.is_gated):
            return False
        return now is tool or now.definition == tool.definition

    def record(self) -> None:
        """Put what was added and removed into the journal. Only the event loop may call this."""
        if self._unrecorded:
            with _SELECTING:
                if self._unrecorded != self._turn.journal.selection:
                    self._turn.append(self._unrecorded)
                self._unrecorded = None

    # Adding and removing

    def add(self, given: Iterable[Any]) -> None:
        """Add all of some tools, or raise and add none."""
        offered = [*self._agents.all_tools.values(), *self._agents.from_sources()]
        tools = [(as_tool(each), _find(each, offered)) for each in given]
        with _SELECTING:
            added, removed = self._selected_names()
            new = {}
            for tool, known in tools:
                name = name_of(known or tool)
                if known:
                    added.discard(name)
                    removed.discard(name)
                    continue
                if name in self._agents.all_tools and name not in removed:
                    raise ValueError(f"The agent has another tool named {name!r}. Remove it first.")
                if problem := self._problem_with(tool):
                    raise ValueError(f"Tool {name!r} cannot be added: {problem}.")
                added.add(name)
                new[name] = tool
            self._turn.added_tools = self._turn.added_tools | new
            self._unrecorded = Selection(sorted(added), sorted(removed))

    def remove(self, given: Iterable[Any]) -> None:
        """Remove all of some tools, or raise and remove none."""
        present = self._read().all_tools
        names = {
            each
            if isinstance(each, str)
            else name_of(_find(each, present.values()) or as_tool(each))
            for each in given
        }
        with _SELECTING:
            added, removed = self._selected_names()
            unknown = sorted(names - present.keys() - added - removed)
            # A source may have just dropped the tool, and may bring it back.
            if unknown and not self._agents.sources:
                known = ", ".join(present) or "none"
                raise ValueError(f"There is no tool named {unknown[0]!r}. The tools are: {known}.")
            self._unrecorded = Selection(sorted(added - names), sorted(removed | names))

    def _selected_names(self) -> tuple[set[str], set[str]]:
        selection = self._unrecorded or self._turn.journal.selection
        return set(selection.added), set(selection.removed)

    # Putting the tools together

    def _read(self) -> Toolbox:
        """The tools as they are now. It is the same object until they change."""
        if self._latest is self._agents and not self.may_change:
            return self._agents
        from_sources = self._agents.from_sources()
        from_client = self._turn.journal.client_tools
        with _SELECTING:
            added, removed = self._selected_names()
            inputs = (added, removed, self._turn.added_tools, from_sources, from_client)
            if inputs != self._latest_inputs:
                others = [*map(as_tool, from_sources), *map(client_tool, from_client)]
                self._latest = self._assemble(added, removed, others)
                self._latest_inputs = inputs
            return self._latest

    def _assemble(self, added: set[str], removed: set[str], others: list[AnyTool]) -> Toolbox:
        agents = self._agents.all_tools
        tools = {name: each for name, each in agents.items() if name not in removed}
        additions = [each for name, each in self._turn.added_tools.items() if name in added]
        others = [each for each in others if name_of(each) not in removed]
        for each in self._usable([*additions, *others], taken=tools):
            tools[name_of(each)] = each
        runnable = {name: each for name, each in tools.items() if isinstance(each, Tool)}
        has_background = any(each.background_after is not None for each in runnable.values())
        # A call may be in the background when the last such tool goes, so `wait` stays.
        has_wait = self._latest.has_wait or (has_background and "wait" not in agents)
        if has_wait and "wait" in tools:
            del tools["wait"]
            runnable.pop("wait", None)
            self._leave_out("wait", "the runtime has a tool of that name")
        return replace(self._agents, all_tools=tools, tools=runnable, has_wait=has_wait)

    def _usable(self, tools: list[AnyTool], *, taken: Mapping[str, AnyTool]) -> Iterator[AnyTool]:
        for tool in tools:
            name = name_of(tool)
            problem = "another tool has its name" if name in taken else self._problem_with(tool)
            if problem:
                self._leave_out(name, problem)
            else:
                yield tool

    def _problem_with(self, tool: AnyTool) -> str | None:
        if self._agents.is_read_only and not is_read_only(tool):
            return "it may have side effects, and this run is inside a read_only tool"
        if isinstance(tool, Tool) and tool.needs_deps and not self._has_deps:
            return "it takes deps, and this run has none"
        if name_of(tool) == "wait" and self._latest.has_wait:
            return "the runtime has a tool of that name"
        return None

    def _leave_out(self, name: str, reason: str) -> None:
        if name not in self._left_out:
            self._left_out.add(name)
            log(WARNING, "tool_left_out", run_id=self._run_id, tool=name, reason=reason)


def _find(given: Any, tools: Iterable[Any]) -> AnyTool | None:
    """The one among `tools` that is `given`, or that was made of it."""
    for each in tools:
        if each == given or (isinstance(each, Tool) and each.is_made_of(given)):
            return as_tool(each)
    return None
