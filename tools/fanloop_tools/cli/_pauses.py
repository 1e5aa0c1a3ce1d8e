"""Decides the calls that a paused run waits on: from the options, or by asking at the terminal."""

import os
import sys
from collections.abc import Collection
from typing import Any

from anyio import to_thread

from fanloop import Agent, Conversation, Decision, PendingCall

from ._exits import Exit
from ._screen import Screen
from ._text import exact, one_line

if sys.platform != "win32":
    import termios


class Decider:
    """Decides for one command: by its options, or by asking.

    Args:
        approve: Tool names and call ids to approve without asking.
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

    def check_names(self, agent: Agent[Any, Any], pending: list[PendingCall]) -> None:
        """Refuse a name that would do nothing: whoever denies a tool expects it not to run."""
        known = [tool.name for tool in agent.tools if tool.approval or tool.external]
        known += [call.id for call in pending]
        for name in (*self._approve, *self._deny):
            if name not in known:
                raise Exit(
                    "--approve and --deny take a tool that needs approval or, with no new prompt, "
                    f"a waiting call's id. {name!r} is neither. "
                    f"The choices are: {', '.join(known) or 'none'}."
                )

    async def decide_pending(self, conversation: Conversation) -> bool:
        """Decide what can be decided, and say whether the run can go on.

        Each decision is recorded when it is made, so cancellation loses no answer that was typed.
        """
        decided_any = False
        for call in conversation.pending:
            decision = self._from_options(call)
            if decision is None and self._screen:
                decision = await to_thread.run_sync(
                    _ask, self._screen, call, abandon_on_cancel=True
                )
                if decision is None:
                    return False
            if decision is not None:
                await conversation.decide(decision)
                decided_any = True
        return decided_any

    def _from_options(self, call: PendingCall) -> Decision | None:
        if call.id in self._deny or call.name in self._deny:
            return Decision(call.id, "deny")
        if call.kind == "approval" and (call.id in self._approve or call.name in self._approve):
            return Decision(call.id, "approve")
        return None


def _ask(screen: Screen, call: PendingCall) -> Decision | None:
    """Show all of the call, and block until somebody answers. `None` if nobody does."""
    name = one_line(call.name)
    if call.kind == "approval":
        heading = f"{name} needs your approval:"
        question = f"Run {name}? [y/N, or a reason to refuse] "
    else:
        heading = f"{name} needs a result from you:"
        question = f"Result of {name} (empty to refuse): "
    screen.say(heading, "bold yellow")
    for key, value in call.input.items():
        screen.say(f"  {exact(key)}: {exact(value)}")
    typed = _read_line(screen, question)
    return None if typed is None else _decision_for(call, typed)


def _decision_for(call: PendingCall, typed: str) -> Decision:
    if not typed:
        return Decision(call.id, "deny")
    if call.kind == "external":
        return Decision(call.id, "answer", typed)
    if typed.lower() in ("y", "yes"):
        return Decision(call.id, "approve")
    if typed.lower() in ("n", "no"):
        return Decision(call.id, "deny")
    return Decision(call.id, "deny", typed)


def _read_line(screen: Screen, question: str) -> str | None:
    """What was typed, or `None` if there is no keyboard or its input has ended."""
    try:
        keyboard = _open_keyboard()
    except OSError:
        return None
    try:
        if sys.platform != "win32":
            # What was typed before the question is no answer to it.
            termios.tcflush(keyboard, termios.TCIFLUSH)
        screen.ask(question)
        line = os.read(keyboard, 65_536).decode(sys.stdin.encoding, "replace")
    finally:
        os.close(keyboard)
    if not line.endswith("\n"):
        return None
    screen.answered()
    return line.strip()


def _open_keyboard() -> int:
    """Stdin may be a pipe that held the prompt, and a pipe is never taken for a person."""
    if os.isatty(0):
        return os.dup(0)
    return os.open("CON" if sys.platform == "win32" else "/dev/tty", os.O_RDONLY)
