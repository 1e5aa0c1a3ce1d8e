"""Collects what a command prints."""

import codecs
from collections.abc import Callable

import anyio

from .._kept import KeptFile

_REPORT_SECONDS = 0.1
_REPORT_CHARS = 4000
_SAVE_BYTES = 2**20


class Output:
    """Owns one command's output: both ends in memory, and all of it in a file if it is longer.

    It also owns the latest text that has not been reported yet.
    """

    def __init__(self, limit: int, report: Callable[[str], None]) -> None:
        self._report = report
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unreported = ""
        self._has_grown = anyio.Event()
        self._half = limit // 2
        self._ends = bytearray()
        self._missing = 0
        self._file = KeptFile()

    def add(self, data: bytes) -> None:
        self._unreported = (self._unreported + self._decoder.decode(data))[-_REPORT_CHARS:]
        self._has_grown.set()
        self._file.add(data)
        self._ends += data
        excess = len(self._ends) - 2 * self._half
        if excess > 0:
            del self._ends[self._half : self._half + excess]
            self._missing += excess

    async def save_if_due(self) -> None:
        if self._missing and self._file.unsaved_bytes >= _SAVE_BYTES:
            await anyio.to_thread.run_sync(self._file.save)

    def report(self) -> None:
        if self._unreported:
            self._report(self._unreported)
        self._unreported = ""

    async def keep_reporting(self) -> None:
        """Report at a bounded rate, so that a flood of output is no flood of events."""
        while True:
            await self._has_grown.wait()
            self._has_grown = anyio.Event()
            self.report()
            await anyio.sleep(_REPORT_SECONDS)

    async def finish(self) -> str:
        """The text for the model. It has both ends, since a log's verdict comes last."""
        if not self._missing:
            return self._ends.decode(errors="replace")
        await anyio.to_thread.run_sync(self._file.save)
        head = self._ends[: self._half].decode(errors="replace")
        tail = self._ends[self._half :].decode(errors="replace")
        cut = f"[cut: {self._missing:,} bytes are missing here]"
        return f"{self._file.note()}\n{head}\n{cut}\n{tail}"
