"""Bounds what a server may write on stdio before it ends a line.

`mcp` gathers a line of any length, and all that it lets a caller choose there is the encoding. So
the bound is a codec: UTF-8, whose decoder fails as a broken pipe would.
"""

import codecs
from encodings import utf_8

BOUNDED_UTF8 = "fanloop_mcp_lines"
MAX_MESSAGE_BYTES = 48_000_000  # over HTTP too, where the default of 1 MB is less than a screenshot


class _Decoder(utf_8.IncrementalDecoder):
    """Counts the bytes of the line that has not ended yet."""

    _line_bytes = 0

    def decode(self, input: bytes, final: bool = False) -> str:  # type: ignore[override]
        _, newline, rest = input.rpartition(b"\n")
        self._line_bytes = len(rest) if newline else self._line_bytes + len(rest)
        if self._line_bytes > MAX_MESSAGE_BYTES:
            raise ConnectionError(f"The server wrote a line of over {MAX_MESSAGE_BYTES:,} bytes.")
        return super().decode(input, final)


_CODEC = codecs.CodecInfo(
    codecs.utf_8_encode, utf_8.decode, incrementaldecoder=_Decoder, name=BOUNDED_UTF8
)
codecs.register({BOUNDED_UTF8: _CODEC}.get)
