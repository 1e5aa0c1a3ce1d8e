"""`fanloop chat`: a conversation over several prompts, in the terminal."""

import logging
import math
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import anyio

from fanloop import Agent, Conversation, RunError, StoreError
from fanloop.lowlevel import lone_exception

from .._coding import coding_agent
from .._common import holds_home
from ._chat_screen import ChatScreen
from ._chat_undo import ChatUndo, ends_in_undo, is_undo_note, open_undo
from ._drive import run_until_stopped
from ._exits import Exit
from ._pauses import Decider
from ._setup import Options, Setup
from ._slash import COMMANDS, HELP, command_in, describe_cost
from ._streams import take_over
from ._text import one_line, quoted
from ._turn import Turn

_GREETING = "Type while it works to steer. Ctrl-C stops a turn, Ctrl-D leaves. /help says more."
_RESUME = "An empty line carries the turn on."
_SHOWN_TURNS = 5

_Job = Callable[[], Awaitable[None]]


def chat_command(options: Options) -> None:
    """Chat until Ctrl-D. Every other ending raises `Exit`."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        raise Exit("A chat needs a terminal. In a pipe or a script, use fanloop run.")
    with take_over(ChatScreen) as screen:
        setup = Setup(options, can_ask=True)
        run_until_stopped(lambda: _open_and_chat(options, setup, screen))


async def _open_and_chat(options: Options, setup: Setup, screen: ChatScreen) -> None:
    make_agent = Agent if options.tools else partial(_default_agent, screen)
    async with setup.open(make_agent) as (agent, conversation):
        # The screen shows retries itself. The warnings so far, as of a bad skill, were wanted.
        logging.getLogger("fanloop").setLevel(logging.ERROR)
        decider = Decider(approve=options.approve, deny=options.deny, screen=screen)
        decider.check_names(agent, conversation.pending)
        async with open_undo(options, agent, conversation, screen) as undo:
            await _Chat(
                undo.agent, conversation, screen=screen, decider=decider, deps=setup.deps, undo=undo
            ).run()


def _default_agent(screen: ChatScreen, model: str, **settings: Any) -> Agent[Any, Any]:
    folder = Path.cwd()
    if holds_home(folder):
        # The coding agent asks nobody, and there would be no undo.
        screen.say(
            "The coding agent does not work in your home folder or above it, so this chat has no "
            "file tools and no shell. For those, start it in a project's folder.",
            "yellow",
        )
        return Agent(model, **settings)
    try:
        agent = coding_agent(model, folder, **settings)
    except (RuntimeError, PermissionError) as error:
        raise Exit(f"{error} For an agent of your own, use --agent or --tools.") from error
    screen.say(
        f"{one_line(model)} works in {quoted(str(folder))}, and edits without asking.", "dim"
    )
    return agent


class _Chat:
    """Owns the turn in progress, and the prompts and commands that wait for it to end."""

    def __init__(
        self,
        agent: Agent[Any, Any],
        conversation: Conversation,
        *,
        screen: ChatScreen,
        decider: Decider,
        deps: Any,
        undo: ChatUndo,
    ) -> None:
        self._agent = agent
        self._conversation = conversation
        self._screen = screen
        self._decider = decider
        self._deps = deps
        self._undo = undo
        self._turn: Turn | None = None
        self._stoppable: anyio.CancelScope | None = None  # around the job that Ctrl-C would stop
        self._entered, self._jobs = anyio.create_memory_object_stream[_Job](math.inf)

    async def run(self) -> None:
        """Leaving, by cancellation too, cancels a run. A turn that is paused stays so."""
        self._screen.on_command = self._take_command
        self._screen.on_line = self._take_line
        self._screen.on_interrupt = self._interrupt
        self._show_earlier_turns()
        self._screen.say(_GREETING, "dim")
        if self._conversation.status == "paused":
            self._take_line("")
        elif self._can_resume:
            self._screen.say(f"The last turn has no answer. {_RESUME}", "yellow")
        with lone_exception(), self._entered, self._jobs:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._do_jobs)
                await self._screen.take_input()
                tasks.cancel_scope.cancel()

    @property
    def _can_resume(self) -> bool:
        is_open = self._conversation.status not in ("empty", "answered")
        return is_open and not ends_in_undo(self._conversation)

    def _take_command(self, line: str) -> bool:
        """Say whether the line is a command, known or not. Such a line never reaches the model."""
        command = command_in(line)
        if command is None:
            return False
        if command not in COMMANDS:
            self._screen.say(
                f"There is no command {one_line(command)}. The commands are "
                f"{', '.join(COMMANDS)}. To send such a line, begin it with a space.",
                "yellow",
            )
        elif line.strip() != command:
            self._screen.say(f"{command} takes nothing after it.", "yellow")
        elif command == "/help":
            self._screen.say(HELP)
        elif command == "/cost":
            self._screen.say(describe_cost(self._conversation))
        elif self._turn:
            self._screen.say(f"{command} needs the turn to end first. Ctrl-C stops it.", "yellow")
        else:
            self._entered.send_nowait(self._compact if command == "/compact" else self._undo.run)
        return True

    def _take_line(self, line: str) -> None:
        if self._turn is None or (line and not self._turn.steer(line)):
            self._entered.send_nowait(partial(self._take_turn, line or None))

    def _interrupt(self) -> None:
        if self._stoppable:
            self._stoppable.cancel()
        else:
            self._screen.say("Ctrl-D leaves.", "dim")

    async def _do_jobs(self) -> None:
        async for job in self._jobs:
            await job()

    async def _take_turn(self, prompt: str | None) -> None:
        if not (prompt or self._can_resume):
            return
        self._turn = Turn(
            self._agent,
            self._conversation,
            view=self._screen,
            decider=self._decider,
            deps=self._deps,
        )
        scope = self._stoppable = anyio.CancelScope()
        try:
            with scope:
                await self._undo.begin_turn()
                await self._turn.run(prompt)
        except StoreError:
            raise  # nothing more could be kept
        except RunError as error:
            self._show_error(error)
            self._screen.say(_RESUME, "dim")
        finally:
            self._turn = None
            self._stoppable = None
        if scope.cancelled_caught:
            await self._conversation.cancel()  # which denies the calls that were being asked about
            self._screen.say(f"Stopped. {_RESUME}" if self._can_resume else "Stopped.", "yellow")
        self._screen.say("")

    async def _compact(self) -> None:
        scope = self._stoppable = anyio.CancelScope()
        try:
            with scope:
                summary = await self._agent.compact(
                    self._conversation, deps=self._deps, on_event=self._screen.show
                )
                self._screen.say(summary or "There is nothing to summarise yet.", "dim")
        except StoreError:
            raise
        except (RunError, ValueError) as error:
            self._show_error(error)
        finally:
            self._stoppable = None
        if scope.cancelled_caught:
            self._screen.say("Stopped. The conversation is as it was.", "yellow")
        self._screen.say("")

    def _show_error(self, error: Exception) -> None:
        self._screen.say(f"{type(error).__name__}: {one_line(str(error))}", "red")

    def _show_earlier_turns(self) -> None:
        items = [item for item in self._conversation.transcript() if not is_undo_note(item)]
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
