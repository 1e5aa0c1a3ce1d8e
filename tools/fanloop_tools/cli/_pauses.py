"""Decides the calls that wait: from the options, or by asking at the terminal."""

import getpass
import json
import math
import re
from collections.abc import Collection
from dataclasses import replace
from datetime import datetime
from time import time
from typing import Any

import anyio
from anyio import to_thread

from fanloop import Agent, Decision, PendingCall

from ._exits import Exit
from ._load import all_tools
from ._screen import Screen
from ._summaries import local_time
from ._text import exact, one_line

_ALWAYS = "always"
_FOR_EVER = 1e10  # seconds; a much later deadline has no date
_WANTS = {
    "approval": "needs your approval",
    "external": "needs a result from you",
    "question": "asks",
}
# Blank lines stay with the line before, so that they cannot push it off the screen.
_LINE = re.compile(r"[^\n]*\n+|[^\n]+")


class Decider:
    """Decides for one command: by its options, or by asking.

    It owns the calls that were approved with "always", which holds until the command ends.

    Args:
        approve: Tool names and call ids to approve without asking, those of sub-agents included.
        deny: The same, to deny. A call that both name is denied.
        screen: Where to ask about other calls. Without one, they go on waiting.
    """

    def __init__(
        self,
        *,
        approve: Collection[str] = (),
        deny: Collection[str] = (),
        screen: Screen | None = None,
    ) -> None:
        self._approve = approve
        self._deny = deny
        self._screen = screen
        self._always_approved: set[str] = set()

    def check_names(self, agent: Agent[Any, Any], pending: list[PendingCall]) -> None:
        """Refuse a name that would do nothing: whoever denies a tool expects it not to run."""
        known = [tool.name for tool in all_tools(agent.tools) if tool.approval or tool.external]
        known += [name for call in pending for name in (call.id, call.name)]
        for name in (*self._approve, *self._deny):
            if name not in known:
                raise Exit(
                    "--approve and --deny take a tool that needs approval or, with no new prompt, "
                    f"a waiting call's id. {name!r} is neither. "
                    f"The choices are: {', '.join(dict.fromkeys(known)) or 'none'}."
                )

    def by_options(self, call: PendingCall) -> Decision | None:
        """What `--approve` and `--deny` say of a call, if anything."""
        if call.id in self._deny or call.name in self._deny:
            return Decision(call.id, "deny", by=login())
        if call.kind == "approval" and (call.id in self._approve or call.name in self._approve):
            return Decision(call.id, "approve", by=login())
        return None

    async def decide(self, call: PendingCall, problem: str | None = None) -> Decision | None:
        """`None` if nobody decides by the call's deadline. Cancellation takes the question back.

        Args:
            problem: What was wrong with the last answer to this call.
        """
        decision = await self._choose(call, problem)
        return decision and replace(decision, by=login())

    async def _choose(self, call: PendingCall, problem: str | None) -> Decision | None:
        decision = self.by_options(call)
        if decision or self._screen is None:
            return decision
        identity = json.dumps([call.via, call.name, call.input], sort_keys=True)
        if call.kind == "approval" and identity in self._always_approved:
            return Decision(call.id, "approve")
        typed = await _ask(self._screen, call, problem)
        if typed is None:
            return None
        if call.kind == "approval" and typed.lower() == _ALWAYS:
            self._always_approved.add(identity)
        return _decision_for(call, typed)


def full_name(call: PendingCall) -> str:
    """Such as `researcher > delete`, for a call that a sub-agent has made."""
    return one_line(" > ".join([*call.via, call.name]))


def login() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return None


def seconds_left(call: PendingCall) -> float:
    """Until the call expires."""
    return math.inf if call.expires_at is None else call.expires_at - time()


def deadline_of(call: PendingCall) -> str:
    """Such as `until 2027-01-02 16:00:05`, in local time. It is empty if the call has none."""
    if call.expires_at is None or seconds_left(call) > _FOR_EVER:
        return ""
    return f"until {local_time(datetime.fromtimestamp(call.expires_at))}"


async def _ask(screen: Screen, call: PendingCall, problem: str | None) -> str | None:
    """Show the call, or the `problem`, and wait for an answer. `None` if none comes in time."""
    if problem:
        await to_thread.run_sync(screen.say, one_line(problem), "red")
    else:
        await to_thread.run_sync(_show_call, screen, call)
    with anyio.move_on_after(seconds_left(call)):
        return await screen.ask(_prompt_for(call))
    await to_thread.run_sync(screen.say, f"The time for {full_name(call)} is up.", "yellow")
    return None


def _show_call(screen: Screen, call: PendingCall) -> None:
    screen.say(f"{full_name(call)} {_WANTS[call.kind]}:", "bold yellow")
    if call.kind == "question":
        # The indent keeps a tool's lines from passing for the command's own.
        for line in str(call.info).split("\n"):
            screen.say(f"  {line}")
        if call.schema != {"type": "string"}:
            screen.say(f"  The answer must fit {exact(call.schema)}", "dim")
    else:
        for key, value in call.input.items():
            screen.say(_argument(key, value))
        if call.info is not None:
            screen.say(f"It has handed off its work: {exact(call.info)}")
    if deadline := deadline_of(call):
        screen.say(f"It waits {deadline}.", "yellow")


def _prompt_for(call: PendingCall) -> str:
    name = one_line(call.name)
    if call.kind == "approval":
        return f"Run {name}? [y/N, {_ALWAYS} for this input, or a reason to refuse] "
    if call.kind == "question":
        return f"Answer{'' if _wants_text(call.schema) else ' in JSON'} (empty to refuse): "
    return f"Result of {name} (empty to refuse): "


def _argument(name: str, value: object) -> str:
    """Text of several lines, such as a script, is shown as one quoted string for each."""
    lines = _LINE.findall(value) if isinstance(value, str) else []
    if len(lines) < 2:
        return f"  {exact(name)}: {exact(value)}"
    return "\n    ".join([f"  {exact(name)}:", *map(exact, lines)])


def _decision_for(call: PendingCall, typed: str) -> Decision:
    if not typed:
        return Decision(call.id, "deny")
    if call.kind == "external":
        return Decision(call.id, "answer", typed)
    if call.kind == "question":
        return Decision(call.id, "answer", typed if _wants_text(call.schema) else _read(typed))
    if typed.lower() in ("y", "yes", _ALWAYS):
        return Decision(call.id, "approve")
    if typed.lower() in ("n", "no"):
        return Decision(call.id, "deny")
    return Decision(call.id, "deny", typed)


def _wants_text(schema: dict[str, Any] | None) -> bool:
    """Whether an answer is a string, or may be null instead."""
    branches = (schema or {}).get("anyOf", [schema or {}])
    return {str(branch.get("type")) for branch in branches} - {"null"} == {"string"}


def _read(typed: str) -> object:
    """What is not JSON stays text, and the question's own check says whether text will do."""
    try:
        return json.loads(typed)
    except (ValueError, RecursionError):
        return typed
