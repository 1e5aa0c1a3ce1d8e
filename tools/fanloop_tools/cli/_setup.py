"""The options that `run` and `chat` share, and the agent and conversation that they name."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from fanloop import Agent, Client, Conversation
from fanloop.stores import SQLiteStore

from ._exits import Exit
from ._load import check_deps, load, load_agent, load_servers, load_tools

DEFAULT_MODEL = "claude-sonnet-5-6"


@dataclass(frozen=True, kw_only=True)
class Options:
    """The shared options, as `_commands` declares them. They are known to fit together."""

    agent_name: str | None
    model: str | None
    base_url: str | None
    system: str | None
    tools: tuple[str, ...]
    mcp: str | None
    mcp_approval: bool
    deps_name: str | None
    store: str | None
    conversation_id: str | None
    approve: tuple[str, ...]
    deny: tuple[str, ...]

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
        return client_at(self.base_url)


def client_at(base_url: str | None) -> Client:
    """The client for `--base-url`, with the environment's key."""
    try:
        return Client(base_url=base_url)
    except ValueError as error:
        raise Exit(str(error).replace("base_url", "--base-url")) from error


class Setup:
    """What the options name. Make it before the event loop starts: an import may run its own.

    Args:
        can_ask: There is a terminal, at which an MCP server's questions can be answered.

    Attributes:
        deps: For each run of the agent.
    """

    def __init__(self, options: Options, *, can_ask: bool) -> None:
        self._options = options
        self._client = options.client()
        if options.base_url is not None:
            # A sub-agent among the tools has the default client, and must not send anywhere else.
            os.environ["ANTHROPIC_BASE_URL"] = options.base_url
        self._agent = None if options.agent_name is None else load_agent(options.agent_name)
        self._tools = [tool for name in options.tools for tool in load_tools(name)]
        self.deps = load(options.deps_name) if options.deps_name else None
        self._servers = (
            load_servers(options.mcp, approval=options.mcp_approval, elicitation=can_ask)
            if options.mcp
            else ()
        )

    @asynccontextmanager
    async def open(
        self, make_agent: Callable[..., Agent[Any, Any]] = Agent
    ) -> AsyncIterator[tuple[Agent[Any, Any], Conversation]]:
        """Open the store and start the servers. Leaving, by cancellation too, closes them.

        Args:
            make_agent: Gets the model and the other settings, unless `--agent` names an agent.
        """
        options = self._options
        async with AsyncExitStack() as stack:
            try:
                conversation = await self._open_conversation(stack)
                instructions = await self._start_servers(stack)
                agent = self._agent or make_agent(
                    options.model or DEFAULT_MODEL,
                    system="\n\n".join(filter(None, [options.system, instructions])) or None,
                    client=self._client,
                    tools=[*self._tools, *self._servers],
                )
            except (TypeError, ValueError, ConnectionError) as error:
                raise Exit(str(error)) from error
            check_deps(agent, self.deps)
            yield agent, conversation

    async def _start_servers(self, stack: AsyncExitStack) -> str:
        """Returns their instructions."""
        if not self._servers:
            return ""
        from fanloop_tools.mcp import connect, server_instructions  # here, as mcp is an extra

        await stack.enter_async_context(connect(self._servers))
        return server_instructions(self._servers)

    async def _open_conversation(self, stack: AsyncExitStack) -> Conversation:
        options = self._options
        if not (options.store and options.conversation_id):
            return Conversation()
        store = await stack.enter_async_context(SQLiteStore(options.store))
        return await stack.enter_async_context(store.open(options.conversation_id))
