"""Tells the model of its tools without changing a request's `tools`, where the API allows that.

Any change to that field voids the prompt cache and all thinking. So it stays as the history's first
request declared it, and the difference to the run's tools goes into a system message at the end.
That message joins the history with the reply that answers it, and leaves it at any restart.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import msgspec

from .._errors import RequestRejected
from .._journal.content import Block, without
from .._journal.history import History
from .._journal.late_results import WAIT_TOOL
from .._journal.tool_changes import addition, removal
from .._tools.given import Definition, name_of
from .._turn.turn import Turn
from .carryover import carryover_of
from .client import Client
from .encode import EncodedSettings
from .transports.protocol import Transport

_HOSTS = ("api.anthropic.com", "scripted.invalid")  # the second is the scripted model's, in process
_CLOUD_CLIENTS = ("AsyncAnthropicAWS", "AsyncAnthropicFoundry", "AsyncAnthropicGoogleCloud")
_FIRST_VERSIONS = {
    "opus": (4, 8),
    "sonnet": (5, 5),
    "haiku": (5, 5),
    "fable": (5, 0),
    "mythos": (5, 0),
}
_MODEL = re.compile(r"claude-([a-z]+)-(\d{1,2})(?:[-.](\d))?(?!\d)")
_ERROR_CODES = (
    None,
    "tool_reference_unresolved",
    "tool_name_conflict",
    "available_tools_limit_exceeded",
)
_ABOUT_TOOL_CHANGES = re.compile(r"tool_(addition|removal|name_conflict)|inline-tools|'system'")


class Declaration(msgspec.Struct, frozen=True):
    """How one request tells the model of its tools.

    Attributes:
        changes: The blocks of a system message that follows the history, if there are any.
        is_in_place: `settings` has the tools of earlier requests, and system messages amend them.
    """

    settings: EncodedSettings
    changes: Sequence[Block] = ()
    is_in_place: bool = False


class Declarer:
    """Owns whether a run's requests may change tools in place.

    Args:
        original: The agent's fixed tools before any `replace`. Every process knows them, so a
            conversation that begins with them stores no definitions until they change.
        is_supported: Says whether the server and the models take tool changes.
        outlives_run: The conversation may go on with another agent, unlike a sub-agent's.

    Attributes:
        expects_changes: The run's tools are likely to change.
    """

    def __init__(
        self,
        turn: Turn,
        *,
        original: Sequence[Definition],
        is_supported: Callable[[], bool],
        outlives_run: bool,
    ) -> None:
        self.expects_changes = False
        self._turn = turn
        self._original = original
        self._check_support = is_supported
        self._outlives_run = outlives_run
        self._last: tuple[tuple[object, ...], Declaration | None] = ((), None)

    @cached_property
    def _is_supported(self) -> bool:
        return self._check_support()

    def give_up(self) -> None:
        """The server has refused tool changes, so the run's further requests do without."""
        self._is_supported = False

    def declare(self, history: History, settings: EncodedSettings) -> Declaration:
        """How to send a history, so that the model has the tools of `settings`.

        Unless that is in place, a history with other tools or with tool changes must restart first.
        """
        setup = history.setup
        is_unchanged = setup == settings.fingerprint and history.declared is None
        if setup and not is_unchanged and history.unanswered.start and self._is_supported:
            # Nothing but results may follow a reply that the server has paused.
            is_paused = bool(history.server_calls) or history.messages[-1]["role"] == "assistant"
            key = (settings, setup, history.tool_changes, is_paused)
            if key != self._last[0]:
                self._last = (key, self._from_declared(history, settings, is_paused=is_paused))
            if declaration := self._last[1]:
                if declaration.is_in_place:
                    return declaration
                settings = declaration.settings
        # A beta that came only with the first change would cost the cached messages.
        is_prepared = self.expects_changes and self._is_supported
        return Declaration(settings.with_inline_tools if is_prepared else settings)

    def definitions_to_store(self, history: History, sent: Declaration) -> list[Definition] | None:
        """A request's `tools`, if its reply must record them for later runs to repeat."""
        tools = sent.settings.tools
        if not sent.is_in_place and (tools is self._original or not self._outlives_run):
            return None
        if history.declared is not None and history.setup == sent.settings.fingerprint:
            return None
        if sent.is_in_place:
            return list(tools)
        is_original = _but_wait(tools) == _but_wait(self._original)
        return list(tools) if not is_original and self._is_supported else None

    def _from_declared(
        self, history: History, settings: EncodedSettings, *, is_paused: bool
    ) -> Declaration | None:
        """Gives `None` if the request's `tools` must change."""
        declared = self._find_declared(history, settings)
        if declared is None:
            return None
        known = _known_tools(declared.tools, history.tool_changes or ())
        wanted = _known_tools(settings.tools, ())
        if known == wanted and history.tool_changes is None:
            return Declaration(declared)
        # Beside no loaded tool, the first addition would change the beginning of the prompt.
        if all(tool.get("defer_loading") for tool in declared.tools):
            return None
        names = [name for name in known | wanted if known.get(name) != wanted.get(name)]
        if not all(_is_custom(tools.get(name, {})) for name in names for tools in (known, wanted)):
            return None
        changes = [addition(wanted[name]) if name in wanted else removal(name) for name in names]
        return Declaration(declared.with_inline_tools, () if is_paused else changes, True)

    def _find_declared(self, history: History, settings: EncodedSettings) -> EncodedSettings | None:
        """`settings` with the tools of the history's requests, if those can still be found."""
        for tools in self._candidates(history):
            is_same = list(tools) == list(settings.tools)
            candidate = settings if is_same else settings.with_tools(tools)
            if candidate.fingerprint == history.setup:
                return candidate
        return None

    def _candidates(self, history: History) -> Iterator[Sequence[Definition]]:
        if history.declared is not None:
            yield history.declared
            return
        last_request = carryover_of(self._turn).cached
        if last_request and last_request.settings:
            yield last_request.settings.tools
        yield self._original
        yield _but_wait(self._original)


def takes_tool_changes(client: Any, models: Iterable[str]) -> bool:
    """Whether all are known to. A gateway may drop the blocks unseen, so none is trusted."""
    return _is_anthropics(client) and all(map(_is_recent, models))


def may_blame_tool_changes(error: RequestRejected) -> bool:
    """Whether a request may have been turned down for its tool changes, or for their beta."""
    return error.status in (400, 422) and error.error_code in _ERROR_CODES


def blames_tool_changes(error: RequestRejected) -> bool:
    return bool(error.error_code or _ABOUT_TOOL_CHANGES.search(error.api_message))


def _is_anthropics(client: Any) -> bool:
    if client is None or isinstance(client, Client):
        url = (client and client.settings.base_url) or os.getenv("ANTHROPIC_BASE_URL")
        return not url or urlsplit(url).hostname in _HOSTS
    # A cassette must replay as it was recorded, wherever its requests went then.
    if isinstance(client, Transport):
        return True
    is_cloud = any(kind.__name__ in _CLOUD_CLIENTS for kind in type(client).__mro__)
    return is_cloud or client.base_url.host in _HOSTS


def _is_recent(model: str) -> bool:
    match = _MODEL.search(model)
    if match is None or match[1] not in _FIRST_VERSIONS:
        return False
    return (int(match[2]), int(match[3] or 0)) >= _FIRST_VERSIONS[match[1]]


def _known_tools(declared: Iterable[Definition], changes: Iterable[Block]) -> dict[str, Definition]:
    """The definitions that the model has, by name. A cache marker is no part of one."""
    known = {name_of(tool): without(tool, "cache_control") for tool in declared}
    for block in changes:
        match block:
            case {"type": "tool_addition", "tool": {"definition": dict(definition)}}:
                known[name_of(definition)] = definition
            case {"type": "tool_removal", "tool": {"name": str(name)}}:
                known.pop(name, None)
    return known


def _is_custom(definition: Definition) -> bool:
    """Which of its own types of tool the API takes in a message is not published."""
    return definition.get("type") in (None, "custom")


def _but_wait(tools: Iterable[Definition]) -> list[Definition]:
    return [tool for tool in tools if tool != WAIT_TOOL]
