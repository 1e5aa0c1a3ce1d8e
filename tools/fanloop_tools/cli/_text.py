"""Makes text from a model, a tool or a file safe to show.

Each character that could drive a terminal is written as its JSON escape. No sequence is parsed, so
it makes no difference where a stream is split, and JSON keeps its meaning.
"""

import json
import re

_ACTIVE = re.compile(
    r"["
    r"\x00-\x08\x0b\x0c\x0e-\x1f"  # C0, but for the tab and line ends
    r"\x7f-\x9f"  # DEL and C1
    r"\u202a-\u202e\u2066-\u2069"  # bidi embeddings, overrides and isolates
    r"\ud800-\udfff"  # lone surrogates
    r"]|\r(?!\n)"
)
# Python calls these printable, but they take no ink.
_BLANK = re.compile(
    r"["
    r"\u034f\u115f\u1160\u17b4\u17b5\u3164\uffa0"  # joiners and fillers
    r"\u2800"  # the blank Braille cell
    r"\u180b-\u180f\ufe00-\ufe0f\U000e0100-\U000e01ef"  # variation selectors
    r"]"
)


def safe(text: str) -> str:
    """`text` with nothing in it that a terminal would obey."""
    return _ACTIVE.sub(lambda match: _escape(match[0]), text)


def one_line(text: str, limit: int = 2000) -> str:
    """The first `limit` characters of `text`, safe and on one line."""
    line = safe(" ".join(text[:limit].split()))
    return f"{line}..." if len(text) > limit else line


def exact(value: object) -> str:
    """All of `value` as JSON with no invisible character, for somebody who must judge it."""
    text = json.dumps(value, ensure_ascii=False)
    text = "".join(char if char.isprintable() else _escape(char) for char in text)
    return _BLANK.sub(lambda match: _escape(match[0]), text)


def quoted(name: str) -> str:
    """An id or a path in full. An odd one is quoted, so that it cannot pass for other output."""
    text = exact(name)
    return name if text == f'"{name}"' and " " not in name else text


def duration(seconds: float) -> str:
    """Such as `2.5 h`, `1.25 s`, `40 ms` or `0.3 ms`."""
    if seconds >= 3600:
        return f"{seconds / 3600:.1f} h"
    if seconds >= 1000:
        return f"{seconds / 60:.0f} min"
    if seconds >= 1:
        return f"{seconds:.2f} s"
    if seconds >= 0.01:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds * 1000:.1f} ms"


def _escape(char: str) -> str:
    return json.dumps(char)[1:-1]
