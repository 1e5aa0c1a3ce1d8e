"""The commands and their options. Their docstrings are the text of `--help`."""

import logging
import os
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from signal import SIGINT
from typing import IO, Any

import click

from fanloop import Conversation

from . import _timeline
from ._check import CheckOptions, check_command
from ._drive import run_until_stopped
from ._exits import BUG, READER_GONE, SIGNALLED, Exit
from ._pauses import Decider
from ._report import draw_summary
from ._run import run_command
from ._screen import Screen
from ._setup import DEFAULT_MODEL, Options
from ._streams import take_over
from ._text import safe
from ._turn import Turn
from ._turns import turns
from ._views import JsonLines, PipeAwareConsole
from ._waterfall import draw_legend


class _Group(click.Group):
    """Gives every way in which a command can fail its exit code and a safe message."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            raise Exit(error.format_message()) from error
        except KeyboardInterrupt:
            raise Exit("Stopped.", SIGNALLED + SIGINT) from None
        except BrokenPipeError:
            # The reader has had enough, as `head` does. Python's last flush must not complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            ctx.exit(READER_GONE)
        except (click.ClickException, click.exceptions.Exit):
            raise
        except Exception:
            # A bug, perhaps in the user's middleware. Its traceback may quote a model.
            click.echo(safe(traceback.format_exc()), err=True, nl=False)
            ctx.exit(BUG)


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="fanloop")
def fanloop() -> None:
    """Run an agent, see where its time goes, and look after the turns of a service."""


fanloop.add_command(turns)

_json_option = click.option(
    "--json", "as_json", is_flag=True, help="Write the events as JSON Lines instead."
)
_deps_option = click.option(
    "--deps", "deps_name", metavar="MODULE:ATTRIBUTE", help="The deps for the agent's tools."
)
_base_url_option = click.option(
    "--base-url", metavar="URL", help="Where the Messages API is. It is sent your key."
)
_DECISION_OPTIONS = [
    click.option(
        "--approve",
        metavar="TOOL|CALL_ID",
        multiple=True,
        help="Answer yes when such a call needs approval.",
    ),
    click.option("--deny", metavar="TOOL|CALL_ID", multiple=True, help="Answer no instead."),
]
_SHARED_OPTIONS = [
    click.option(
        "--agent",
        "agent_name",
        metavar="MODULE:ATTRIBUTE",
        help="Your Agent, in place of the options from --model to --mcp.",
    ),
    click.option("--model", metavar="NAME", help=f"By default {DEFAULT_MODEL}."),
    _base_url_option,
    click.option("--system", metavar="TEXT", help="The system prompt."),
    click.option(
        "--tools",
        metavar="MODULE[:ATTRIBUTE]",
        multiple=True,
        help="A module's tools, or one tool or list.",
    ),
    click.option(
        "--mcp", type=click.Path(exists=True, dir_okay=False), help="A JSON file of mcpServers."
    ),
    click.option(
        "--mcp-approval", is_flag=True, help="Make every call to those servers need approval."
    ),
    _deps_option,
    click.option(
        "--store",
        type=click.Path(dir_okay=False),
        help="An SQLite file of conversations, made if need be.",
    ),
    click.option(
        "--conversation",
        "conversation_id",
        metavar="ID",
        help="The conversation to start or continue in it.",
    ),
    *_DECISION_OPTIONS,
]


def _declare(options: list[Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """One decorator for several options."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


@fanloop.command()
@_json_option
def demo(as_json: bool) -> None:
    """Watch the loop work on a scripted model. Needs no key."""
    from ._demo import NOTICE, PROMPT, demo_agent  # here, as the scripted model is slow to import

    for name in list(os.environ):
        if name.startswith("ANTHROPIC_"):
            del os.environ[name]
    logging.getLogger("fanloop").setLevel(logging.ERROR)  # the timeout is meant
    with take_over(JsonLines if as_json else partial(Screen, timelines=True)) as view:
        if isinstance(view, Screen):
            view.say(NOTICE, "dim")
            draw_legend(view.console)
            view.say(f"\n> {PROMPT}\n", "bold")
        else:
            view.aside(NOTICE)
        agent = demo_agent()
        run_until_stopped(
            lambda: Turn(agent, Conversation(), view=view, decider=Decider()).run(PROMPT)
        )


@fanloop.command()
@click.argument("words", metavar="[PROMPT]...", nargs=-1)
@_declare(_SHARED_OPTIONS)
@_json_option
def run(words: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Run an agent on PROMPT.

    With no PROMPT it is read from stdin. A - in it stands for stdin, as in:

    git diff | fanloop run "Review this:" -

    On a terminal, text and calls are shown live and you are asked for approvals. Piped, only the
    answer is printed, and the question of a tool that keeps its run is declined. A failed run
    prints nothing there, except for the last answer that a budget may ask for.

    Your modules are looked for in the current folder first. That folder then comes last on the
    path, so a file that the model writes there cannot take the place of an installed library.

    The budget and max_rounds count across pauses, so --approve cannot keep a turn going for ever.
    Decisions are recorded under your login. Keys pressed before a question do not answer it.
    """
    run_command(words, Options(**options), as_json=as_json)


@fanloop.command()
@_declare(_SHARED_OPTIONS)
def chat(**options: Any) -> None:
    """Talk with a coding agent in the current folder, or with your own --agent or --tools.

    The coding agent edits files, and runs commands in a sandbox, without asking. --system and
    --mcp add to it. With --tools, the agent has only the tools that you name.

    Type while it works to steer it. Ctrl-C stops the turn, and Ctrl-D leaves. /undo takes a turn
    back, and /help lists the other commands. With --store and --conversation you can come back to
    the chat, and in the same folder /undo still reaches its earlier turns. A line that begins with
    a space or a path is a prompt, never a command. A failed run ends the chat only if the store has
    failed.
    """
    from ._chat import chat_command  # here, as the line editor is slow to import

    chat_command(Options(**options))


@fanloop.command()
@click.argument("events", type=click.File(encoding="utf-8-sig"))
@click.option("--summary", is_flag=True, help="Only the table of tools.")
@click.option(
    "--svg",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write a picture to this file instead.",
)
def timeline(events: IO[str], summary: bool, svg: Path | None) -> None:
    """Draw each round in EVENTS as a waterfall.

    EVENTS is a file from `fanloop run --json`, or - for stdin. Each round names the call that held
    it up, and a table gives p50 and p99 by tool.

    That call is the one that ran longest after the reply had ended or, if that explains less than
    half of the wait, the last to end. Percentiles are running times by nearest rank. They include
    failed calls, but not those of a discarded reply. A last line that was cut short is left out
    with a warning, and any other bad line is an error.
    """
    rounds = _timeline.read_rounds(events)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    console = _timeline.recording_console() if svg else PipeAwareConsole()
    if not summary:
        _timeline.draw_rounds(console, rounds)
    draw_summary(console, rounds)
    if svg:
        _timeline.save_svg(console, svg)


_FILE = click.Path(dir_okay=False, path_type=Path)


@fanloop.command()
@click.argument("agent_name", metavar="MODULE:ATTRIBUTE")
@click.argument("prompt")
@_deps_option
@click.option("--cassette", type=_FILE, help="Replay this file at its pace, with no API.")
@click.option("--record", is_flag=True, help="First make the cassette, from one live run.")
@click.option("--conversations", type=click.IntRange(min=1), default=1, help="How many at once.")
@click.option("--runs", type=click.IntRange(min=1), default=1, help="How many in a row, in each.")
@click.option(
    "--run-tools",
    type=click.Choice(["all", "read_only", "none"]),
    default="read_only",
    show_default=True,
    help="The tools that may run again and again. A cassette stands in for the others.",
)
@_declare(_DECISION_OPTIONS)
@click.option("--json", "json_path", type=_FILE, help="Also write the figures to this file.")
@click.option("--compare", type=_FILE, help="Show the change from the figures in this file.")
def bench(**options: Any) -> None:
    """Time your Agent on PROMPT, live or from a cassette.

    It gives p50 and p99 of the parts of a round and of each tool, and says which tools held rounds
    up. Live runs use the agent's own client, and so cost real tokens.

    The rounds of sub-agents count too. Without a cassette, an agent that has tools which
    --run-tools leaves out may run only once. The figures in --json are seconds.

    fanloop bench app:agent "Oslo or Lima?" --cassette oslo.json --record --conversations 200
    """
    from ._bench import BenchOptions, bench_command  # here, as cassettes are slow to import

    bench_command(BenchOptions(**options))


@fanloop.command()
@click.option(
    "--agent", "agent_name", metavar="MODULE:ATTRIBUTE", help="Use this Agent's client and model."
)
@click.option(
    "--client", "client_name", metavar="MODULE:ATTRIBUTE", help="Use this client, as for a cloud."
)
@_base_url_option
@click.option("--model", metavar="NAME", help=f"By default the agent's, or {DEFAULT_MODEL}.")
@click.option(
    "--max-usd",
    type=float,
    metavar="DOLLARS",
    help="The most to spend. By default the price of 40,000 input tokens.",
)
@click.option(
    "--timeout",
    type=float,
    default=40,
    show_default=True,
    metavar="SECONDS",
    help="How long one reply may take. Raise it for a slow model.",
)
@click.option("--json", "as_json", is_flag=True, help="Write the report as JSON instead.")
def check(**options: Any) -> None:
    """Find out which of fanloop's features work on your endpoint, for a few cents.

    It says first what it may spend, and sends no request that could go over that. A model with no
    known price gets a limit in tokens. The prompts and tools are its own: nothing of your agent is
    sent or run. One short conversation is kept on the server for a few minutes, as a thread.

    Each feature "works", or fanloop "does without" it and carries on, or it has "failed", so that
    an agent which relies on it would fail or overpay. It is "unsettled" if the model did not do as
    it was asked, the endpoint was too busy, or the money ran out.

    The refresh that keeps the cache warm is sent at once, and not after 270 seconds. The check sees
    it read the cache, but does not wait to see the entry last longer.
    """
    check_command(CheckOptions(**options))
