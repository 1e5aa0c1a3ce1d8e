"""Changes to a text file. They work on bytes, so that whatever is not changed stays exactly as it was."""

import codecs
import errno
import itertools
import os
import re
import secrets
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ._scan import FILE_BYTES, NOT_TEXT

_LINE_END = re.compile(rb"\r\n?|\n")


def load(path: Path, new: str) -> bytes:
    """The bytes of a file into which `new` can be put."""
    if path.stat().st_size > FILE_BYTES:
        raise ValueError(f"it is over {FILE_BYTES >> 20} MB")
    data = path.read_bytes()
    if b"\0" in data:
        raise ValueError(NOT_TEXT)
    if not new.isascii():
        try:
            data.decode()
        except UnicodeDecodeError:
            raise ValueError("it is not UTF-8, so only ASCII text can be put into it") from None
    return data


def rewritten(data: bytes, content: str) -> bytes:
    """`content`, with the byte order mark and line ends of `data`, which the model never saw."""
    new = content.encode()
    if data.startswith(codecs.BOM_UTF8) and not new.startswith(codecs.BOM_UTF8):
        new = codecs.BOM_UTF8 + new
    return new if b"\r" in new else new.replace(b"\n", _first_line_end(data))


def replaced(data: bytes, old_text: str, new_text: str, everywhere: bool) -> tuple[bytes, int]:
    """Any line end matches any other. New lines end as those that they replace did."""
    text, old, new = _unified(data), _unified(old_text.encode()), _unified(new_text.encode())
    count = text.count(old)
    if not count:
        raise ValueError(
            "old_text was not found. Copy it exactly, with its white space and without line numbers"
        )
    if not everywhere and text.find(old, text.find(old) + 1) >= 0:
        raise ValueError(
            "old_text occurs more than once. Include more of its surroundings, or set replace_all"
        )
    if len(data) + count * (len(new) - len(old)) > FILE_BYTES:
        raise ValueError(f"it would grow to over {FILE_BYTES >> 20} MB")
    usual = _first_line_end(data)
    if text.replace(b"\n", usual) == data:
        return text.replace(old, new).replace(b"\n", usual), count

    ends = iter(_LINE_END.findall(data))
    parts = []
    for index, kept in enumerate(text.split(old)):
        if index:
            own = list(itertools.islice(ends, old.count(b"\n")))
            parts.append(
                _ended(new, itertools.chain(own, itertools.repeat(own[-1] if own else usual)))
            )
        parts.append(_ended(kept, ends))
    return b"".join(parts), count


def save(path: Path, data: bytes) -> None:
    """A reader, or a crash, finds the old file or the new one, and never a part."""
    before = path.stat() if path.exists() else None
    if before and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, "The file is read-only")  # a rename would not notice
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with open(
            draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if before else 0o666)
        ) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if before:
            if hasattr(os, "chown"):
                with suppress(PermissionError):
                    os.chown(draft, before.st_uid, before.st_gid)
            draft.chmod(stat.S_IMODE(before.st_mode))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _unified(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _first_line_end(data: bytes) -> bytes:
    return found[0] if (found := _LINE_END.search(data)) else b"\n"


def _ended(text: bytes, ends: Iterator[bytes]) -> bytes:
    return re.sub(rb"\n", lambda _: next(ends), text)
