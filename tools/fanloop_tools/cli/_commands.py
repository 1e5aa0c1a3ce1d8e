"""The commands and their options."""

import io
import logging
import os
import re
import sys
import traceback
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from signal import SIGINT
from typing import IO, Any

import click

from fanloop import Agent, Conversation
from fanloop.stores import SQLiteStore

from . import _timeline
from ._drive import converse, run_until_stopped
from ._exits import SIGNALLED, Exit
from ._load import load_agent, load_servers, load_tools
from ._pauses import Decider
from ._streams import take_over
from ._text import safe
from ._views import AnswerOnly, JsonLines, Output, Screen
from ._waterfall import draw_legend

DEFAULT_MODEL = "claude-sonnet-5-6"


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            raise Exit(error.format_message()) from error
        except KeyboardInterrupt:
            raise Exit("Stopped.", SIGNALLED + SIGINT) from None
        except BrokenPipeError:
            # The reader has had enough, as `head` does. Python's last flush must not complain of it.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            ctx.exit(SIGNALLED + 13)
        except (click.ClickException, click.exceptions.Exit):
            raise
        except Exception:
            # A bug, perhaps in the user's middleware. It deserves its traceback, which may quote a model.
            click.echo(safe(traceback.format_exc()), err=True, nl=False)
            ctx.exit(1)


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="fanloop")
def fanloop() -> None:
    """Run an agent, and see where its time goes."""


_json_option = click.option(
    "--json", "as_json", is_flag=True, help="Write the events as JSON Lines instead."
)


@fanloop.command()
@_json_option
def demo(as_json: bool) -> None:
    """Watch the loop work on a scripted model. Needs no key."""
    from ._demo import NOTICE, PROMPT, demo_agent

    for name in [name for name in os.environ if name.startswith("ANTHROPIC_")]:
        del os.environ[name]
    logging.getLogger("fanloop").setLevel(logging.ERROR)  # the timeout is meant
    with take_over(JsonLines if as_json else partial(Screen, timelines=True)) as view:
        if isinstance(view, Screen):
            view.say(NOTICE, "dim")
            draw_legend(view.console)
            view.say(f"\n> {PROMPT}\n", "bold")
        else:
            view.aside(NOTICE)
        run_until_stopped(partial(converse, demo_agent(), PROMPT, Conversation(), view, Decider()))


@fanloop.command()
@click.argument("words", metavar="[PROMPT]...", nargs=-1)
@click.option(
    "--agent",
    "agent_name",
    metavar="MODULE:ATTRIBUTE",
    help="Your Agent, in place of the options from --model to --mcp.",
)
@click.option("--model", metavar="NAME", help=f"By default {DEFAULT_MODEL}.")
@click.option("--base-url", metavar="URL", help="Where the Messages API is. It is sent your key.")
@click.option("--system", metavar="TEXT", help="The system prompt.")
@click.option(
    "--tools",
    metavar="MODULE[:ATTRIBUTE]",
    multiple=True,
    help="A module's tools, or one tool or list.",
)
@click.option(
    "--mcp", type=click.Path(exists=True, dir_okay=False), help="A JSON file of mcpServers."
)
@click.option(
    "--mcp-approval", is_flag=True, help="Make every call to those servers need approval."
)
@click.option(
    "--store",
    type=click.Path(dir_okay=False),
    help="An SQLite file of conversations, made if need be.",
)
@click.option(
    "--conversation",
    "conversation_id",
    metavar="ID",
    help="The conversation to start or continue in it.",
)
@click.option(
    "--approve",
    metavar="TOOL|CALL_ID",
    multiple=True,
    help="Answer yes when such a call needs approval.",
)
@click.option("--deny", metavar="TOOL|CALL_ID", multiple=True, help="Answer no instead.")
@_json_option
def run(
    words: tuple[str, ...],
    agent_name: str | None,
    model: str | None,
    base_url: str | None,
    system: str | None,
    tools: tuple[str, ...],
    mcp: str | None,
    mcp_approval: bool,
    store: str | None,
    conversation_id: str | None,
    approve: tuple[str, ...],
    deny: tuple[str, ...],
    as_json: bool,
) -> None:
    """Run an agent on PROMPT.

    With no PROMPT it is read from stdin. A - in it stands for stdin, as in:

    git diff | fanloop run "Review this:" -

    On a terminal, text and calls are shown live and you are asked for approvals. Piped, only the answer is printed.
    """
    if agent_name is not None and (model or base_url or system or tools or mcp):
        raise Exit(
            "--agent brings its own settings: leave out --model, --base-url, --system, --tools and --mcp."
        )
    if mcp_approval and not mcp:
        raise Exit("--mcp-approval applies to the servers of --mcp, and there are none.")
    if (store, conversation_id) != (None, None) and not (store and conversation_id):
        raise Exit(
            "--store and --conversation go together: --store chats.db --conversation my-chat."
        )
    if base_url is not None:
        if not re.match(r"https?://[^/\s]", base_url):
            raise Exit(
                f"--base-url must begin with http:// or https:// and a host, not {base_url!r}."
            )
        os.environ["ANTHROPIC_BASE_URL"] = (
            base_url  # keeps the default client, and so its fast path
        )
    prompt = _read_prompt(words)
    if prompt is None and not store:
        raise Exit(
            'There is no prompt. Give one, as in: fanloop run "What is 2 plus 2?", or pipe it in.'
        )

    async def work() -> None:
        async with AsyncExitStack() as stack:
            conversation, decider = Conversation(), Decider(approve, deny, screen)
            try:
                if store and conversation_id:
                    opened = await stack.enter_async_context(SQLiteStore(store))
                    conversation = await stack.enter_async_context(opened.open(conversation_id))
                remote_tools = await stack.enter_async_context(servers)
                agent = given or Agent(
                    model or DEFAULT_MODEL, system=system, tools=[*local_tools, *remote_tools]
                )
                agent.stream(
                    deps=None
                )  # refuses tools that need deps, which a command line cannot give
            except (TypeError, ValueError, ConnectionError) as error:
                raise Exit(str(error)) from error
            if prompt is None and not conversation.entries:
                raise Exit(
                    f"{store} has no conversation {conversation_id!r} to resume. Give a prompt to start it."
                )
            decider.check(agent, conversation.pending if prompt is None else [])
            await converse(agent, prompt, conversation, view, decider)

    with take_over(JsonLines if as_json else Screen if sys.stdout.isatty() else AnswerOnly) as view:
        if screen := view if isinstance(view, Screen) else None:
            logging.getLogger("fanloop").setLevel(
                logging.ERROR
            )  # the screen shows timeouts and retries itself
        given = None if agent_name is None else load_agent(agent_name)
        local_tools = [each for name in tools for each in load_tools(name)]
        servers = load_servers(mcp, mcp_approval)
        run_until_stopped(work)


def _read_prompt(words: tuple[str, ...]) -> str | None:
    # Stdin is read only when asked for: one that was merely inherited may never end.
    if not words and sys.stdin and not sys.stdin.isatty():
        words = ("-",)
    text = " ".join(words)
    if "-" in words:
        try:
            piped = click.open_file("-", encoding="utf-8-sig").read()
        except UnicodeDecodeError:
            piped = "\0"
        if "\0" in piped:  # UTF-16 with no byte order mark would pass as UTF-8
            raise Exit("Stdin is not UTF-8 text. Save it as UTF-8.")
        at = words.index("-")
        text = "\n\n".join(filter(None, (" ".join(words[:at]), piped, " ".join(words[at + 1 :]))))
    return text if text.strip() else None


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

    EVENTS is a file from `fanloop run --json`, or - for stdin. Each round names the call that held it up, and a table
    gives p50 and p99 by tool.
    """
    rounds = _timeline.read_rounds(events)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    console = Output(file=io.StringIO(), record=True, width=90) if svg else Output()
    if not summary:
        _timeline.draw_rounds(console, rounds)
    _timeline.draw_summary(console, rounds)
    if svg:
        try:
            console.save_svg(str(svg), title="fanloop timeline", code_format=_timeline.SVG)
        except OSError as error:
            raise Exit(f"Cannot write {svg}: {error.strerror}.") from error
