"""Makes text from a model, a tool or a file safe to show.

Each character that could drive a terminal is written as its JSON escape. No sequence is parsed, so it makes no
difference where a stream is split, and JSON keeps its meaning.
"""

import json
import re

# C0 but for tab and line ends, DEL, C1, bidi embeddings, overrides and isolates, and lone surrogates.
_ACTIVE = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]|\r(?!\n)"
)
# Python calls these printable, but they take no ink: fillers, joiners, the blank Braille cell and variation selectors.
_BLANK = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)


def _escape(char: str) -> str:
    return json.dumps(char)[1:-1]


def safe(text: str) -> str:
    return _ACTIVE.sub(lambda match: _escape(match[0]), text)


def one_line(text: str, limit: int = 2000) -> str:
    return safe(" ".join(text[:limit].split())) + ("..." if len(text) > limit else "")


def exact(value: object) -> str:
    """All of `value` as JSON with no invisible character, for somebody who must judge it."""
    text = json.dumps(value, ensure_ascii=False)
    text = "".join(char if char.isprintable() else _escape(char) for char in text)
    return _BLANK.sub(lambda match: _escape(match[0]), text)


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1000:.{0 if seconds >= 0.01 else 1}f} ms"
