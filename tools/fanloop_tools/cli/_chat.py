"""`fanloop chat`: a conversation over several prompts, in the terminal."""

import logging
import math
import sys
from typing import Any

import anyio

from fanloop import Agent, Conversation, RunError, StoreError
from fanloop.lowlevel import lone_exception

from ._chat_screen import ChatScreen
from ._drive import run_until_stopped
from ._exits import Exit
from ._pauses import Decider
from ._setup import Options, Setup
from ._streams import take_over
from ._text import one_line
from ._turn import Turn

_HELP = "Type while it works to steer. Ctrl-C stops a turn, Ctrl-D leaves. Alt-Enter adds a line."
_RESUME = "An empty line carries the turn on."
_SHOWN_TURNS = 5


def chat_command(options: Options) -> None:
    """Chat until Ctrl-D. Every other ending raises `Exit`."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        raise Exit("A chat needs a terminal. In a pipe or a script, use fanloop run.")
    with take_over(ChatScreen) as screen:
        logging.getLogger("fanloop").setLevel(logging.ERROR)  # the screen shows retries itself
        setup = Setup(options)
        run_until_stopped(lambda: _open_and_chat(options, setup, screen))


async def _open_and_chat(options: Options, setup: Setup, screen: ChatScreen) -> None:
    async with setup.open() as (agent, conversation):
        decider = Decider(approve=options.approve, deny=options.deny, screen=screen)
        decider.check_names(agent, conversation.pending)
        await _Chat(agent, conversation, screen=screen, decider=decider, deps=setup.deps).run()


class _Chat:
    """Owns the turn in progress, and the prompts that wait for it to end."""

    def __init__(
        self,
        agent: Agent[Any, Any],
        conversation: Conversation,
        *,
        screen: ChatScreen,
        decider: Decider,
        deps: Any,
    ) -> None:
        self._agent = agent
        self._conversation = conversation
        self._screen = screen
        self._decider = decider
        self._deps = deps
        self._turn: Turn | None = None
        self._turn_scope = anyio.CancelScope()
        self._entered, self._prompts = anyio.create_memory_object_stream[str](math.inf)

    async def run(self) -> None:
        """Leaving, by cancellation too, cancels a run. A turn that is paused stays so."""
        self._screen.on_line = self._take_line
        self._screen.on_interrupt = self._interrupt
        self._show_earlier_turns()
        self._screen.say(_HELP, "dim")
        if self._conversation.status == "paused":
            self._take_line("")
        elif self._can_resume:
            self._screen.say(f"The last turn has no answer. {_RESUME}", "yellow")
        with lone_exception(), self._entered, self._prompts:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._answer_prompts)
                await self._screen.take_input()
                tasks.cancel_scope.cancel()

    @property
    def _can_resume(self) -> bool:
        return self._conversation.status not in ("empty", "answered")

    def _take_line(self, line: str) -> None:
        if self._turn is None or (line and not self._turn.steer(line)):
            self._entered.send_nowait(line)

    def _interrupt(self) -> None:
        if self._turn:
            self._turn_scope.cancel()
        else:
            self._screen.say("Ctrl-D leaves.", "dim")

    async def _answer_prompts(self) -> None:
        async for prompt in self._prompts:
            if prompt or self._can_resume:
                await self._take_turn(prompt or None)
                self._screen.say("")

    async def _take_turn(self, prompt: str | None) -> None:
        self._turn = Turn(
            self._agent,
            self._conversation,
            view=self._screen,
            decider=self._decider,
            deps=self._deps,
        )
        try:
            with anyio.CancelScope() as self._turn_scope:
                await self._turn.run(prompt)
        except StoreError:
            raise  # nothing more could be kept
        except RunError as error:
            self._screen.say(f"{type(error).__name__}: {one_line(str(error))}", "red")
            self._screen.say(_RESUME, "dim")
        finally:
            self._turn = None
        if self._turn_scope.cancelled_caught:
            await self._conversation.cancel()  # which denies the calls that were being asked about
            self._screen.say(f"Stopped. {_RESUME}" if self._can_resume else "Stopped.", "yellow")

    def _show_earlier_turns(self) -> None:
        items = self._conversation.transcript()
        starts = []
        for index, item in enumerate(items):
            if item.type == "user":
                self._screen.remember(item.text)
                if item.source == "prompt":
                    starts.append(index)
        if len(starts) > _SHOWN_TURNS:
            self._screen.say(f"Earlier turns not shown: {len(starts) - _SHOWN_TURNS}", "dim")
            items = items[starts[-_SHOWN_TURNS] :]
        for item in items:
            if item.type == "user":
                self._screen.say(f"> {item.text}", "bold")
            elif item.type == "reply" and item.text:
                self._screen.say(item.text)
            elif item.type == "call":
                self._screen.show_earlier_call(item.name, item.input, state=item.state)
