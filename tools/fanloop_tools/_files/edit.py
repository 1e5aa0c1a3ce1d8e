"""Works out a text file's new content. It works on bytes, so what is not changed stays as it was.

The model sees no byte order mark or carriage return, so these functions put them back.
"""

import codecs
import itertools
import re
from collections.abc import Iterator

from .scan import MAX_FILE_BYTES, MAX_FILE_SIZE, NOT_TEXT

_LINE_END = re.compile(rb"\r\n?|\n")


def replace_content(data: bytes, content: str) -> bytes:
    """`content`, with the byte order mark and the line ends of `data`."""
    _check_encoding(data, content)
    new = content.encode()
    if data.startswith(codecs.BOM_UTF8) and not new.startswith(codecs.BOM_UTF8):
        new = codecs.BOM_UTF8 + new
    if b"\r" in new:
        return new  # the model has chosen its own line ends
    return new.replace(b"\n", _first_line_end(data))


def replace_text(
    data: bytes, old_text: str, new_text: str, *, replace_all: bool
) -> tuple[bytes, int]:
    """`data` with `new_text` in place of `old_text`, and the number of replacements.

    Any line end matches any other. New lines end as those that they replace did.
    """
    _check_encoding(data, new_text)
    text = _with_newlines(data)
    old = _with_newlines(old_text.encode())
    new = _with_newlines(new_text.encode())
    count = text.count(old)
    if not count:
        raise ValueError(
            "old_text was not found. Copy it exactly, with its white space and without line numbers"
        )
    # `count` would miss a second occurrence that overlaps the first.
    if not replace_all and text.find(old) != text.rfind(old):
        raise ValueError(
            "old_text occurs more than once. Include more of its surroundings, or set replace_all"
        )
    if len(data) + count * (len(new) - len(old)) > MAX_FILE_BYTES:
        raise ValueError(f"it would grow to over {MAX_FILE_SIZE}")
    line_end = _first_line_end(data)
    if text.replace(b"\n", line_end) == data:
        return text.replace(old, new).replace(b"\n", line_end), count
    return _replace_among_mixed_line_ends(data, old, new), count


def _replace_among_mixed_line_ends(data: bytes, old: bytes, new: bytes) -> bytes:
    usual_end = _first_line_end(data)
    ends = iter(_LINE_END.findall(data))
    first, *others = _with_newlines(data).split(old)
    parts = [_with_line_ends(first, ends)]
    for kept in others:
        old_ends = list(itertools.islice(ends, old.count(b"\n")))
        further_end = old_ends[-1] if old_ends else usual_end
        parts.append(_with_line_ends(new, itertools.chain(old_ends, itertools.repeat(further_end))))
        parts.append(_with_line_ends(kept, ends))
    return b"".join(parts)


def _check_encoding(data: bytes, new_text: str) -> None:
    """Refuse a change that would leave a file in two encodings."""
    if b"\0" in data:
        raise ValueError(NOT_TEXT)
    if not new_text.isascii():
        try:
            data.decode()
        except UnicodeDecodeError:
            raise ValueError("it is not UTF-8, so only ASCII text can be put into it") from None


def _first_line_end(data: bytes) -> bytes:
    found = _LINE_END.search(data)
    return found[0] if found else b"\n"


def _with_newlines(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _with_line_ends(text: bytes, ends: Iterator[bytes]) -> bytes:
    return re.sub(rb"\n", lambda _: next(ends), text)
