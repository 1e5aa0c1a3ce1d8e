"""`fanloop run`: checks its options, and opens the agent and the conversation that they name."""

import logging
import os
import sys
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass
from typing import Any

import click

from fanloop import Agent, Client, Conversation, Tool
from fanloop.stores import SQLiteStore

from ._drive import run_turn, run_until_stopped
from ._exits import Exit
from ._load import load_agent, load_servers, load_tools
from ._pauses import Decider
from ._screen import Screen
from ._streams import take_over
from ._views import AnswerOnly, JsonLines, View

DEFAULT_MODEL = "claude-sonnet-5-6"


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The command's arguments, as `_commands` declares them. They are known to fit together."""

    words: tuple[str, ...]
    agent_name: str | None
    model: str | None
    base_url: str | None
    system: str | None
    tools: tuple[str, ...]
    mcp: str | None
    mcp_approval: bool
    store: str | None
    conversation_id: str | None
    approve: tuple[str, ...]
    deny: tuple[str, ...]
    as_json: bool

    def __post_init__(self) -> None:
        agent_settings = (self.model, self.base_url, self.system, self.tools, self.mcp)
        if self.agent_name is not None and any(agent_settings):
            raise Exit(
                "--agent brings its own settings: "
                "leave out --model, --base-url, --system, --tools and --mcp."
            )
        if self.mcp_approval and not self.mcp:
            raise Exit("--mcp-approval applies to the servers of --mcp, and there are none.")
        wants_store = self.store is not None or self.conversation_id is not None
        if wants_store and not (self.store and self.conversation_id):
            raise Exit(
                "--store and --conversation go together: --store chats.db --conversation my-chat."
            )

    def client(self) -> Client:
        """The client for the agent that the options describe."""
        try:
            return Client(base_url=self.base_url)
        except ValueError as error:
            raise Exit(str(error).replace("base_url", "--base-url")) from error


@dataclass(frozen=True, kw_only=True)
class _UserCode:
    """What the options name, loaded before the event loop starts: an import may run its own."""

    agent: Agent[Any, Any] | None
    tools: list[Any]
    servers: AbstractAsyncContextManager[list[Tool]]


def run_command(options: RunOptions) -> None:
    """Run the turn to its answer. Every other ending raises `Exit`."""
    client = options.client()
    if options.base_url is not None:
        # A sub-agent among the tools has the default client, and must not send anywhere else.
        os.environ["ANTHROPIC_BASE_URL"] = options.base_url
    prompt = _read_prompt(options.words)
    if prompt is None and not options.store:
        raise Exit(
            'There is no prompt. Give one, as in: fanloop run "What is 2 plus 2?", or pipe it in.'
        )
    with take_over(_choose_view(options)) as view:
        if isinstance(view, Screen):
            # The screen shows timeouts and retries itself.
            logging.getLogger("fanloop").setLevel(logging.ERROR)
        code = _UserCode(
            agent=None if options.agent_name is None else load_agent(options.agent_name),
            tools=[tool for name in options.tools for tool in load_tools(name)],
            servers=load_servers(options.mcp, approval=options.mcp_approval),
        )
        run_until_stopped(lambda: _open_and_run(options, code, client, prompt, view))


def _choose_view(options: RunOptions) -> type[View]:
    if options.as_json:
        return JsonLines
    return Screen if sys.stdout.isatty() else AnswerOnly


async def _open_and_run(
    options: RunOptions, code: _UserCode, client: Client, prompt: str | None, view: View
) -> None:
    async with AsyncExitStack() as stack:
        try:
            conversation = await _open_conversation(options, stack)
            server_tools = await stack.enter_async_context(code.servers)
            agent = code.agent or Agent(
                options.model or DEFAULT_MODEL,
                system=options.system,
                client=client,
                tools=[*code.tools, *server_tools],
            )
            agent.check_deps(None)  # a command line has none to give
        except (TypeError, ValueError, ConnectionError) as error:
            raise Exit(str(error)) from error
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
        await run_turn(agent, prompt, conversation, view=view, decider=decider)


async def _open_conversation(options: RunOptions, stack: AsyncExitStack) -> Conversation:
    if not (options.store and options.conversation_id):
        return Conversation()
    store = await stack.enter_async_context(SQLiteStore(options.store))
    return await stack.enter_async_context(store.open(options.conversation_id))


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
    not_text = Exit("Stdin is not UTF-8 text. Save it as UTF-8.")
    try:
        text: str = click.open_file("-", encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise not_text from None
    if "\0" in text:  # UTF-16 with no byte order mark would pass as UTF-8
        raise not_text
    return text
