"""Shows a range of a file's lines, in bounded memory however large the file or a line is."""

import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TextIO

from .scan import MAX_FILE_BYTES, NOT_TEXT, SNIFFED_BYTES
from .versions import version_of

_MAX_CHARS = 100_000


@dataclass(frozen=True)
class Page:
    """Some lines of a file.

    Attributes:
        text: The numbered lines and any notes, as the model gets them.
        next_line: The first line after them, unless the file has ended.
        version: Of the whole file, unless that is too large ever to be replaced.
    """

    text: str
    next_line: int | None
    version: str | None


def read_page(file: Path, start_line: int, line_count: int, max_chars: int = _MAX_CHARS) -> Page:
    """Up to `line_count` lines from `start_line`. Raises `ValueError` if the file is not text."""
    with open(file, "rb") as stream:
        if os.fstat(stream.fileno()).st_size > MAX_FILE_BYTES:
            return _page(stream, start_line, line_count, max_chars, version=None)
        data = stream.read()  # once, so that the version is that of the very lines shown
    return _page(io.BytesIO(data), start_line, line_count, max_chars, version=version_of(data))


def read_start(file: Path, chars: int) -> str:
    """Up to the first `chars` characters. Raises `ValueError` if the file is not text."""
    if not file.is_file():
        file.stat()  # raises with the cause, if the file is missing
        raise ValueError("it is not a regular file")  # opening a pipe would wait for ever
    with open(file, "rb") as stream, _as_text(stream) as decoded:
        return decoded.read(chars)


def _as_text(stream: BinaryIO) -> TextIO:
    if b"\0" in stream.read(SNIFFED_BYTES):
        raise ValueError(NOT_TEXT)
    stream.seek(0)
    return io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace")


def _page(
    stream: BinaryIO, start_line: int, line_count: int, max_chars: int, *, version: str | None
) -> Page:
    shown: list[str] = []
    next_line = None
    chars = 0
    number = 0
    with _as_text(stream) as decoded:
        for number, line in enumerate(_lines(decoded), 1):
            if number < start_line:
                continue
            numbered = f"{number}\t{line}"
            chars += len(numbered) + 1
            if len(shown) == line_count or (shown and chars > max_chars):
                next_line = number
                shown.append(f"[There is more. Go on with start_line={number}.]")
                break
            shown.append(numbered)
    if not shown:
        shown.append(f"[The file ends at line {number}.]" if number else "[The file is empty.]")
    text = "\n".join(shown)
    if "\ufffd" in text:
        text += "\n[Bytes that are not UTF-8 are shown as \ufffd.]"
    return Page(text=text, next_line=next_line, version=version)


def _lines(stream: TextIO) -> Iterator[str]:
    """The lines without their ends. One that is too long is cut, and says by how much."""
    while line := stream.readline(_MAX_CHARS):
        missing = 0 if line.endswith("\n") else _skip_rest_of_line(stream)
        yield f"{line}[and {missing:,} more characters]" if missing else line.removesuffix("\n")


def _skip_rest_of_line(stream: TextIO) -> int:
    skipped = 0
    while rest := stream.readline(_MAX_CHARS):
        skipped += len(rest.removesuffix("\n"))
        if rest.endswith("\n"):
            break
    return skipped
