"""Remembers which servers lack the API's async tools, so that not every run has to find out."""

import os
import re
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

from .._errors import RequestRejected
from .._event_loop import EventLoop, Resource
from .client import Client
from .transports.protocol import Transport

_REMEMBERED_SECONDS = 600  # a gateway may be upgraded, or route to another backend
_ABOUT_ASYNC_TOOLS = re.compile(r"wait_20|async.tool|\btools[.\[]\d|\.status\b", re.I)


class _Evidence(NamedTuple):
    until: float
    is_convincing: bool


class AsyncToolSupport:
    """Owns the evidence that a model lacks async tools, for each client apart.

    A request that was rejected with `wait` and then succeeded without may have met a passing fault.
    So that convinces only if the rejection was about async tools, or came twice in a row.
    """

    def __init__(self, loop: EventLoop) -> None:
        self._now = loop.now
        self._evidence: dict[Hashable, _Evidence] = {}

    def is_lacking(self, client: Any, model: str) -> bool:
        evidence = self._evidence.get(_key(client, model))
        return evidence is not None and evidence.is_convincing and self._now() < evidence.until

    def report(self, client: Any, model: str, rejection: RequestRejected) -> None:
        """A request drew `rejection` with `wait`, and a reply without."""
        now = self._now()
        self._evidence = {key: each for key, each in self._evidence.items() if now < each.until}
        key = _key(client, model)
        complaint = " ".join([*rejection.paths, rejection.api_message])
        is_convincing = key in self._evidence or bool(_ABOUT_ASYNC_TOOLS.search(complaint))
        self._evidence[key] = _Evidence(now + _REMEMBERED_SECONDS, is_convincing)

    def clear(self, client: Any, model: str) -> None:
        """A request with `wait` got its reply."""
        if self._evidence:
            self._evidence.pop(_key(client, model), None)


def _key(client: Any, model: str) -> Hashable:
    if client is None or isinstance(client, Client):
        return client and client.settings, os.getenv("ANTHROPIC_BASE_URL"), model
    # A cassette is an account of its own, so that its replay learns just what its recording did.
    return weakref.ref(client.account if isinstance(client, Transport) else client), model


ASYNC_TOOL_SUPPORT = Resource(AsyncToolSupport)
