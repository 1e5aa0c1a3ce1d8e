"""The tools that forward calls to a server."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeVar

import mcp

from fanloop import Call, Context, Tool, ToolOptions

from ._link import Link
from ._listing import ListedTool
from ._names import legal_arguments, legal_name
from ._questions import Questions
from ._resources import list_for_model, lister_entry, read_for_model, reader_entry
from ._results import tool_value

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class ToolMaker:
    """Holds the settings that all tools of a server share. See `Server` for their meaning."""

    server: str
    link: Link
    trusted: bool
    overlap: bool
    approval: bool | Literal["writes"] | Callable[[Call], bool]
    elicitation: bool
    question_timeout: float | None
    options: ToolOptions

    def listed_tool(self, listed: ListedTool) -> Tool:
        arguments = legal_arguments(listed.input_schema or {})

        async def forward(ctx: Context[Any], /, **given: Any) -> Any:
            async def report(progress: float, total: float | None, message: str | None) -> None:
                ctx.progress({"progress": progress, "total": total, "message": message})

            async def send(client: mcp.Client) -> mcp.types.CallToolResult:
                for_server = arguments.for_server(given)
                return await client.call_tool(listed.name, for_server, progress_callback=report)

            return tool_value(await self._request(ctx, send, has_effects=True))

        return self._tool(forward, legal_name(self.server, listed.name), listed, arguments.schema)

    def resource_tools(self) -> list[Tool]:
        return [
            self._resource_tool(lister_entry(self.server), list_for_model),
            self._resource_tool(reader_entry(self.server), read_for_model),
        ]

    def _resource_tool(self, listed: ListedTool, serve: Callable[..., Awaitable[Any]]) -> Tool:
        async def forward(ctx: Context[Any], /, **given: Any) -> Any:
            return await self._request(ctx, partial(serve, given=given), has_effects=False)

        # With one underscore, the name cannot be that of a tool of the server's own.
        name = legal_name(f"{self.server}_{listed.name}")
        return self._tool(forward, name, listed, listed.input_schema)

    def _tool(
        self,
        forward: Callable[..., Any],
        name: str,
        listed: ListedTool,
        schema: dict[str, Any] | None,
    ) -> Tool:
        marked_read_only = listed.hints("readOnlyHint")
        only_reads = self.trusted and marked_read_only
        # A question would unwind a repeatable tool, and so end the request that waits for the
        # answer. The next request may well ask in other words, or with another URL.
        may_repeat = self.trusted and not self.elicitation
        options: ToolOptions = {
            **self.options,
            "read_only": may_repeat and marked_read_only,
            "idempotent": may_repeat and listed.hints("idempotentHint"),
            # Order needs no trust: a server that lies here only disorders its own work.
            "exclusive": not (self.overlap or marked_read_only),
            "approval": not only_reads if self.approval == "writes" else self.approval,
        }
        description = listed.description or listed.title
        return Tool(forward, name=name, description=description, schema=schema, **options)

    async def _request(
        self, ctx: Context[Any], send: Callable[[mcp.Client], Awaitable[T]], *, has_effects: bool
    ) -> T:
        questions = Questions(ctx, self.question_timeout) if self.elicitation else None
        request = partial(self.link.request, send, questions, has_effects=has_effects)
        return await (questions.during(request) if questions else request())
