"""One HTTP exchange through libcurl: its body out, and its response in."""

import contextvars
from collections.abc import Sequence
from time import monotonic

import pycurl

from ..._event_loop import EventLoop
from ..failures import request_id_of
from .pool import Pool
from .protocol import STALE_WITHIN, Receiver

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


class Transfer:
    """Owns a libcurl handle, and the bytes that it has read and the receiver has not yet had.

    It runs once. Its task sleeps throughout, unless the receiver asks for a pause.

    Attributes:
        status: The response's HTTP status, or zero before that.
        code: libcurl's error, with `message`, or `E_OK`.
    """

    def __init__(self, pool: Pool, loop: EventLoop, body: list[bytes], receiver: Receiver) -> None:
        self.upload = Upload(body)
        self.status = 0
        self.code = pycurl.E_OK
        self.message = ""
        self._pool = pool
        self._loop = loop
        self._body = body
        self._receiver = receiver
        # A callback has the context variables of whichever request last touched the socket.
        self._context = contextvars.copy_context()
        self._header_lines: list[bytes] = []
        self._chunks: list[bytes] = []
        self._room = max(receiver.max_bytes, _ERROR_BYTES)
        self._has_ended = False
        self._is_done = False  # the receiver is to get no more
        self._error: BaseException | None = None
        self._wake = loop.flag()

        size = sum(map(len, body))
        # Each bufferful takes a turn of the event loop, but libcurl keeps the buffer while the
        # reply streams. So it is as large as the request, within bounds.
        buffer_size = min(max(size + _HEADER_BYTES, _SMALL_BUFFER), _LARGE_BUFFER)
        self.handle = pycurl.Curl()
        self.handle.setopt(pycurl.UPLOAD_BUFFERSIZE, buffer_size)
        self.handle.setopt(pycurl.POST, True)
        self.handle.setopt(pycurl.POSTFIELDSIZE_LARGE, size)
        self.handle.setopt(pycurl.READFUNCTION, self.upload.read)
        self.handle.setopt(pycurl.SEEKFUNCTION, self.upload.rewind)
        self.handle.setopt(pycurl.HEADERFUNCTION, self._header_lines.append)
        self.handle.setopt(pycurl.WRITEFUNCTION, self._on_chunk)

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300

    @property
    def headers(self) -> dict[str, str]:
        """The response's headers, by their names in lower case."""
        fields = (line.decode("latin-1").partition(":") for line in self._header_lines)
        return {name.lower(): value.strip() for name, _, value in fields}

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
                self._begin()  # headers may have come with no body, and they name the request
        if self._error:
            raise self._error

    def ended(self, code: int, message: str) -> None:
        self.code = code
        self.message = message
        self._has_ended = True
        self._pool.defer(self._deliver)

    def _on_chunk(self, chunk: bytes) -> int | None:
        """libcurl calls this for each HTTP chunk. The receiver gets those of one read as one."""
        if self._room < 0:
            return 0  # which ends the transfer: a small read of gzip can hold a huge body
        if not self._chunks:
            self._pool.defer(self._deliver)
        self._chunks.append(chunk)
        self._room -= len(chunk)
        return None

    def _deliver(self) -> None:
        if self._is_done:
            return
        try:
            self._context.run(self._feed_receiver)
        except BaseException as error:
            self._error = error
        if self._has_ended or self._error:
            self._is_done = True
            self._wake.set()

    def _feed_receiver(self) -> None:
        if not self.status:
            self._begin()
        if not self.is_success:
            return
        chunk = b"".join(self._chunks)
        self._chunks.clear()
        is_last = self._has_ended and self.code == pycurl.E_OK
        if self._receiver.feed(chunk, is_last=is_last) and not self._has_ended:
            self.handle.pause(pycurl.PAUSE_RECV)
            self._wake.set()

    def _begin(self) -> None:
        status = self.handle.getinfo(pycurl.RESPONSE_CODE)
        self.status = status if status >= 200 else 0
        if self.is_success:
            self._body.clear()
            self._receiver.begin(request_id_of(self.headers))
        else:
            self._room = min(self._room, _ERROR_BYTES)
