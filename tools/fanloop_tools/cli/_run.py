"""`fanloop run`: one prompt, from the arguments or stdin, taken to its answer."""

import logging
import sys

import click

from ._drive import run_until_stopped
from ._exits import Exit
from ._pauses import Decider
from ._screen import Screen
from ._setup import Options, Setup
from ._streams import take_over
from ._turn import Turn
from ._views import AnswerOnly, JsonLines, View


def run_command(words: tuple[str, ...], options: Options, *, as_json: bool) -> None:
    """Run the turn to its answer. Every other ending raises `Exit`."""
    prompt = _read_prompt(words)
    if prompt is None and not options.store:
        raise Exit(
            'There is no prompt. Give one, as in: fanloop run "What is 2 plus 2?", or pipe it in.'
        )
    with take_over(_choose_view(as_json=as_json)) as view:
        setup = Setup(options, can_ask=isinstance(view, Screen))
        run_until_stopped(lambda: _open_and_run(options, setup, prompt, view))


def _choose_view(*, as_json: bool) -> type[View]:
    if as_json:
        return JsonLines
    return Screen if sys.stdout.isatty() else AnswerOnly


async def _open_and_run(options: Options, setup: Setup, prompt: str | None, view: View) -> None:
    async with setup.open() as (agent, conversation):
        if isinstance(view, Screen):
            # The screen shows retries itself. The warnings so far, as of a bad server, were wanted.
            logging.getLogger("fanloop").setLevel(logging.ERROR)
        if prompt is None and not conversation.entries:
            raise Exit(
                f"{options.store} has no conversation {options.conversation_id!r} to resume. "
                "Give a prompt to start it."
            )
        decider = Decider(
            approve=options.approve,
            deny=options.deny,
            screen=view if isinstance(view, Screen) else None,
        )
        # A new prompt closes the calls that wait, so their ids can no longer be decided.
        decider.check_names(agent, conversation.pending if prompt is None else [])
        await Turn(agent, conversation, view=view, decider=decider, deps=setup.deps).run(prompt)


def _read_prompt(words: tuple[str, ...]) -> str | None:
    # Beside a prompt, stdin is read only when asked for: one that was inherited may never end.
    if not words and sys.stdin and not sys.stdin.isatty():
        words = ("-",)
    if "-" in words:
        dash = words.index("-")
        parts = [" ".join(words[:dash]), _read_stdin(), " ".join(words[dash + 1 :])]
        text = "\n\n".join(part for part in parts if part)
    else:
        text = " ".join(words)
    return text if text.strip() else None


def _read_stdin() -> str:
    try:
        text: str = click.open_file("-", encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise Exit("Stdin is not UTF-8 text. Save it as UTF-8.") from None
    if "\0" in text:  # UTF-16 with no byte order mark would pass as UTF-8
        raise Exit("Stdin has a NUL byte, as binary data and UTF-16 do. Give it text in UTF-8.")
    return text
