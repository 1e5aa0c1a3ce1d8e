"""Reads a journal from a database and replays it, whatever its size."""

import io
import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from zlib import crc32

import anyio

from .._turn.turn import Append, Turn
from ._database import Database, Head
from ._threads import ReadThread

_SMALL_JOURNAL_BYTES = 2**18  # this much is replayed in a few milliseconds
_PIECE_BYTES = 2**23  # neither database can return a value of more than 1 GB
_REPLAY_THREADS = 4


class JournalLoader:
    """Owns the threads that replay large journals. Cancellation returns at once."""

    def __init__(self, database: Database, reader: ReadThread) -> None:
        self._database = database
        self._reader = reader
        self._replays = anyio.CapacityLimiter(_REPLAY_THREADS)

    async def load(self, id: bytes, append: Append | None) -> tuple[Head, Turn]:
        """A journal's head and its replay. Raises `ValueError` if the journal is damaged."""

        def read_if_small() -> tuple[Head, Turn | None]:
            head, lines = self._database.read(id, _SMALL_JOURNAL_BYTES)
            return head, None if lines is None else _replay(head, deque([lines]), append)

        while True:
            head, turn = await self._reader.call(read_if_small)
            if turn:
                return head, turn
            pieces = await self._read_pieces(id, head)
            try:
                # In a thread of its own, so that other conversations can be read meanwhile.
                return head, await anyio.to_thread.run_sync(
                    _replay, head, pieces, append, abandon_on_cancel=True, limiter=self._replays
                )
            except ValueError:
                # The pieces come from several snapshots, so a deletion can look like damage.
                if await self._reader.call(partial(self._database.head, id)) == head:
                    raise

    async def _read_pieces(self, id: bytes, head: Head) -> deque[bytes]:
        """The lines up to `head`. Other reads get their turn between two pieces."""
        sizes = await self._reader.call(partial(self._database.sizes, id, head.length))
        pieces: deque[bytes] = deque()
        for first, last in _ranges(sizes):
            pieces.append(await self._reader.call(partial(self._database.lines, id, first, last)))
        return pieces


def _ranges(sizes: dict[int, int]) -> Iterator[tuple[int, int]]:
    """The first and last position of each piece. A large append is a piece by itself."""
    positions: list[int] = []
    total = 0
    for position, size in sorted(sizes.items()):
        if positions and total + size > _PIECE_BYTES:
            yield positions[0], positions[-1]
            positions = []
            total = 0
        positions.append(position)
        total += size
    if positions:
        yield positions[0], positions[-1]


def _replay(head: Head, pieces: deque[bytes], append: Append | None) -> Turn:
    found = Head()
    for piece in pieces:
        found = Head(found.length + piece.count(b"\n"), crc32(piece, found.checksum))
    if found != head:
        raise ValueError("it is damaged, for its entries do not match their count and checksum")
    return Turn.load(_entries(pieces), append, checks_blocks=False)


def _entries(pieces: deque[bytes]) -> Iterator[bytes]:
    """Each piece is dropped once it is replayed, so that a journal is never in memory twice."""
    while pieces:
        for number, line in enumerate(io.BytesIO(pieces.popleft()), start=1):
            yield line[:-1]
            if number % 256 == 0:
                # Yield the GIL: an append needs it many times, and would wait 5 ms each time.
                time.sleep(0)
