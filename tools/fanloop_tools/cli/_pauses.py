"""Settles the calls that a paused run waits on: from the command's options, or by asking at the terminal."""

import os
import sys
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from anyio import to_thread

from fanloop import Agent, Conversation, PendingCall

from ._exits import Exit
from ._text import exact, one_line
from ._views import Screen

# Each resume is a new run with new limits, so a model that keeps calling an approved tool would never be stopped.
_MAX_UNATTENDED = 50


@dataclass
class Decider:
    approve: Collection[str] = ()  # tool names and call ids
    deny: Collection[str] = ()
    screen: Screen | None = None
    _unattended = 0

    def check(self, agent: Agent[Any, Any], pending: list[PendingCall]) -> None:
        """Refuse a name that would do nothing: whoever denies a tool expects it not to run."""
        known = [each.name for each in agent.tools if each.approval or each.external] + [
            call.id for call in pending
        ]
        for name in (*self.approve, *self.deny):
            if name not in known:
                raise Exit(
                    "--approve and --deny take a tool that needs approval or, with no new prompt, a waiting call's id. "
                    f"{name!r} is neither. The choices are: {', '.join(known) or 'none'}."
                )

    async def settle(self, conversation: Conversation) -> bool:
        """Decide what can be decided, and say whether the run can go on."""
        calls = conversation.pending
        self._unattended += 1
        unasked = self._unattended <= _MAX_UNATTENDED
        for call in calls:
            if unasked and (call.id in self.deny or call.name in self.deny):
                await conversation.deny(call.id)
            elif (
                unasked
                and call.kind == "approval"
                and (call.id in self.approve or call.name in self.approve)
            ):
                await conversation.approve(call.id)
            elif self.screen:
                self._unattended = 0
                if not await _ask(self.screen, conversation, call):
                    return False
        return len(conversation.pending) < len(calls)


async def _ask(screen: Screen, conversation: Conversation, call: PendingCall) -> bool:
    name = one_line(call.name)
    if call.kind == "approval":
        wants, question = "needs your approval", f"Run {name}? [y/N, or a reason to refuse] "
    else:
        wants, question = "needs a result from you", f"Result of {name} (empty to refuse): "

    def prompt() -> str | None:
        screen.say(f"{name} {wants}:", "bold yellow")
        for key, value in call.input.items():
            screen.say(f"  {exact(key)}: {exact(value)}")
        return _read_line(screen, question)

    reply = await to_thread.run_sync(prompt, abandon_on_cancel=True)
    if reply is None:
        return False
    if call.kind == "external":
        await (conversation.answer(call.id, reply) if reply else conversation.deny(call.id))
    elif reply.lower() in ("y", "yes"):
        await conversation.approve(call.id)
    else:
        await conversation.deny(call.id, "" if reply.lower() in ("n", "no") else reply)
    return True


def _read_line(screen: Screen, question: str) -> str | None:
    """`None` if nobody answers. Stdin may be a pipe that held the prompt, and is never taken for a person."""
    try:
        keyboard = (
            os.dup(0)
            if os.isatty(0)
            else os.open("CON" if sys.platform == "win32" else "/dev/tty", os.O_RDONLY)
        )
    except OSError:
        return None
    try:
        if sys.platform != "win32":
            import termios

            termios.tcflush(
                keyboard, termios.TCIFLUSH
            )  # what was typed before the question is no answer to it
        screen.ask(question)
        line = os.read(keyboard, 65_536).decode(sys.stdin.encoding, "replace")
    finally:
        os.close(keyboard)
    if not line.endswith("\n"):
        return None
    screen.answered()
    return line.strip()
