"""One HTTP exchange through libcurl: its body out, and its response in."""

import contextvars
from collections.abc import Iterator, Mapping, Sequence
from time import monotonic

import pycurl

from ..._event_loop import EventLoop
from .pool import Pool
from .protocol import STALE_WITHIN, Hold, Receiver

REDIRECTS = (307, 308)  # the others would drop the request's body
_ERROR_BYTES = 2**16
_SMALL_BUFFER = 2**14  # the least that libcurl takes
_LARGE_BUFFER = 2**18
_HEADER_BYTES = 2**12


class Upload:
    """Owns the position in a request's body, which libcurl reads and may rewind.

    Attributes:
        began: When libcurl first read, which it does once it has a connection.
    """

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self.began: float | None = None
        self._pieces = pieces
        self._index = 0
        self._offset = 0

    @property
    def is_recent(self) -> bool:
        """Whether it began so lately that a server which hangs up now has done nothing with it."""
        return self.began is not None and monotonic() - self.began < STALE_WITHIN

    def read(self, size: int) -> bytes | memoryview:
        self.began = self.began or monotonic()
        while self._index < len(self._pieces):
            piece = memoryview(self._pieces[self._index])
            if part := piece[self._offset : self._offset + size]:
                self._offset += len(part)
                return part
            self._index += 1
            self._offset = 0
        return b""

    def rewind(self, offset: int, origin: int) -> int:
        """libcurl asks for this to send again, when a pooled connection drops with no response."""
        if not self.is_recent:
            return int(pycurl.SEEKFUNC_FAIL)  # it may have been billed, so it counts as an attempt
        self.began = None
        self._index = 0
        self._offset = 0
        return int(pycurl.SEEKFUNC_OK)


class ResponseHeaders(Mapping[str, str]):
    """Headers by their names in lower case. Only those that are looked up are parsed."""

    def __init__(self, lines: list[bytes]) -> None:
        self._text = b"".join(lines).decode("latin-1")
        self._lowered = self._text.lower()

    def __getitem__(self, name: str) -> str:
        start = self._lowered.rfind(f"\n{name}:")
        if start < 0:
            raise KeyError(name)
        return self._text[start + len(name) + 2 :].partition("\n")[0].strip()

    def __iter__(self) -> Iterator[str]:
        lines = self._lowered.split("\n")[1:]  # the first has the status
        return iter({line.partition(":")[0]: None for line in lines if ":" in line})

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Transfer:
    """Owns a libcurl handle, and the bytes that it has read and the receiver has not yet had.

    It runs once. Its task sleeps throughout, unless the receiver asks for a pause.

    Attributes:
        status: The response's HTTP status, or zero before that.
        code: libcurl's error, with `message`, or `E_OK`.
    """

    def __init__(
        self,
        handle: pycurl.Curl,
        pool: Pool,
        loop: EventLoop,
        body: list[bytes],
        receiver: Receiver,
    ) -> None:
        self.upload = Upload(body)
        self.status = 0
        self.is_success = False
        self.code = pycurl.E_OK
        self.message = ""
        self._pool = pool
        self._loop = loop
        self._body = body
        self._receiver = receiver
        self._hold: Hold | None = None
        # A callback has the context variables of whichever request last touched the socket.
        self._context = contextvars.copy_context()
        self._header_lines: list[bytes] = []
        self._chunks: list[bytes] = []
        self._room = max(receiver.max_bytes, _ERROR_BYTES)
        self._has_ended = False
        self._is_delivery_due = False
        self._is_done = False  # the receiver is to get no more
        self._error: BaseException | None = None
        self._wake = loop.flag()

        size = sum(map(len, body))
        # Each bufferful takes a turn of the event loop, but libcurl keeps the buffer while the
        # reply streams. So it is as large as the request, within bounds.
        buffer_size = min(max(size + _HEADER_BYTES, _SMALL_BUFFER), _LARGE_BUFFER)
        self.handle = handle
        self.handle.setopt(pycurl.UPLOAD_BUFFERSIZE, buffer_size)
        self.handle.setopt(pycurl.POSTFIELDSIZE_LARGE, size)
        self.handle.setopt(pycurl.READFUNCTION, self.upload.read)
        self.handle.setopt(pycurl.SEEKFUNCTION, self.upload.rewind)
        self.handle.setopt(pycurl.HEADERFUNCTION, self._on_header)
        self.handle.setopt(pycurl.WRITEFUNCTION, self._on_chunk)

    @property
    def headers(self) -> ResponseHeaders:
        return ResponseHeaders(self._header_lines)

    @property
    def error_body(self) -> bytes:
        """The start of the body of a response that is no success."""
        return b"".join(self._chunks)[:_ERROR_BYTES]

    async def run(self) -> None:
        """Return when the exchange has ended, well or not. Raises what the receiver raised.

        Cancellation drops the connection.
        """
        try:
            self._pool.start(self)
            await self._wake.wait()
            while not self._is_done:
                self._wake = self._loop.flag()
                await self._receiver.room()
                self._pool.resume(self)
                await self._wake.wait()
        finally:
            self._is_done = True
            self._pool.stop(self)
            if not self.status:
                self._begin()  # the headers may have come since the last delivery
        if self._error:
            raise self._error

    def ended(self, code: int, message: str) -> None:
        self.code = code
        self.message = message
        self._has_ended = True
        self._deliver_soon()

    def _on_header(self, line: bytes) -> None:
        self._header_lines.append(line)
        if line.isspace():  # the end of the headers
            self._deliver_soon()

    def _on_chunk(self, chunk: bytes) -> int | None:
        """libcurl calls this for each HTTP chunk. The receiver gets those of one read as one."""
        if self._room < 0:
            return 0  # which ends the transfer: a small read of gzip can hold a huge body
        self._room -= len(chunk)
        if not self._chunks:
            if self._hold and self._hold(chunk):
                return None
            self._deliver_soon()
        self._chunks.append(chunk)
        return None

    def _deliver_soon(self) -> None:
        if not self._is_delivery_due:
            self._is_delivery_due = True
            self._pool.defer(self._deliver)

    def _deliver(self) -> None:
        self._is_delivery_due = False
        if self._is_done:
            return
        try:
            self._context.run(self._feed_receiver)
        except BaseException as error:
            self._error = error
            self._hold = None
        if self._has_ended or self._error:
            self._is_done = True
            self._wake.set()

    def _feed_receiver(self) -> None:
        has_more = self._chunks or self._has_ended
        # After an interim response, such as 103, the final headers may have come only in part.
        if not self.status and (has_more or self._header_lines[-1].isspace()):
            self._begin()
        if not (has_more and self.is_success):
            return
        chunk = b"".join(self._chunks)
        self._chunks.clear()
        is_last = self._has_ended and self.code == pycurl.E_OK
        if self._receiver.feed(chunk, is_last=is_last) and not self._has_ended:
            self.handle.pause(pycurl.PAUSE_RECV)
            self._wake.set()

    def _begin(self) -> None:
        status = self.handle.getinfo(pycurl.RESPONSE_CODE)
        if status < 200:
            return
        self.status = status
        self.is_success = status < 300
        if self.is_success:
            self._body.clear()
        else:
            self._room = min(self._room, _ERROR_BYTES)
        if status not in REDIRECTS:  # the transport may follow it, to the response that counts
            self._hold = self._receiver.begin(status, self.headers)
        if self.is_success:
            self._header_lines.clear()
