"""Decides the calls that a paused run waits on: from the options, or by asking at the terminal."""

import json
import re
from collections.abc import Collection
from typing import Any

from anyio import to_thread

from fanloop import Agent, Decision, PendingCall

from ._exits import Exit
from ._load import all_tools
from ._screen import Screen
from ._text import exact, one_line

_ALWAYS = "always"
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

    async def decide(self, call: PendingCall) -> Decision | None:
        """`None` if nobody decides. Cancellation takes the question back."""
        decision = self._from_options(call)
        if decision or self._screen is None:
            return decision
        identity = json.dumps([call.via, call.name, call.input], sort_keys=True)
        if identity in self._always_approved:
            return Decision(call.id, "approve")
        typed = await _ask(self._screen, call)
        if typed is None:
            return None
        if call.kind == "approval" and typed.lower() == _ALWAYS:
            self._always_approved.add(identity)
        return _decision_for(call, typed)

    def _from_options(self, call: PendingCall) -> Decision | None:
        if call.id in self._deny or call.name in self._deny:
            return Decision(call.id, "deny")
        if call.kind == "approval" and (call.id in self._approve or call.name in self._approve):
            return Decision(call.id, "approve")
        return None


def full_name(call: PendingCall) -> str:
    """Such as `researcher > delete`, for a call that a sub-agent has made."""
    return one_line(" > ".join([*call.via, call.name]))


async def _ask(screen: Screen, call: PendingCall) -> str | None:
    """Show all of the call, and wait until somebody answers. `None` if nobody does."""
    name = one_line(call.name)
    if call.kind == "approval":
        heading = f"{full_name(call)} needs your approval:"
        question = f"Run {name}? [y/N, {_ALWAYS} for this input, or a reason to refuse] "
    else:
        heading = f"{full_name(call)} needs a result from you:"
        question = f"Result of {name} (empty to refuse): "

    def show_call() -> None:
        screen.say(heading, "bold yellow")
        for key, value in call.input.items():
            screen.say(_argument(key, value))

    await to_thread.run_sync(show_call)
    return await screen.ask(question)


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
    if typed.lower() in ("y", "yes", _ALWAYS):
        return Decision(call.id, "approve")
    if typed.lower() in ("n", "no"):
        return Decision(call.id, "deny")
    return Decision(call.id, "deny", typed)
