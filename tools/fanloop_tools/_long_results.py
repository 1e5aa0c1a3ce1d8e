"""Tool middleware that keeps a long result in a file, and gives the model its ends."""

import re
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import Any

import anyio
import msgspec

from fanloop import Call, Deferred, ToolError, ToolNext
from fanloop.lowlevel import content_text, read_result

from ._kept import KeptFile

_MAX_LINE_CHARS = 50_000  # `read_file` shows a line of this length whole
# A piece ends after a line end that JSON has spelt out, or else after a space, or else anywhere.
_PIECE = re.compile(r".{1,2000}\\n|.{1,2000} |.{1,2000}")


def keep_long_results(
    max_chars: int = 50_000, *, skip: Collection[str] = ("read_file",)
) -> Callable[[Call, ToolNext], Awaitable[Any]]:
    """Tool middleware that gives the model both ends of a long result or error, and a path.

    The file tools and the shell can read the whole text at that path.

    Images stay in the result. JSON is saved with a line for each value, and a line of over 50,000
    characters is broken up. If the file cannot be written, the model still gets both ends.
    The path comes first, so it is still there if `Limits` cuts the result further. A result that
    only `Limits` cuts is not kept.

    The files lie in a private temporary folder, and end with their process. Those of a killed
    process are removed by the next one that keeps a file, once they are a day old.

    Args:
        max_chars: Characters that the model gets, half from each end.
        skip: The names of tools whose results are left alone, such as one that reads in pages.
    """
    if not (isinstance(max_chars, int) and max_chars >= 2):
        raise ValueError(f"max_chars must be a whole number of at least 2, not {max_chars!r}.")
    if isinstance(skip, str):
        raise TypeError(f"skip takes a list of names, as in [{skip!r}].")
    skipped = frozenset(skip)

    async def keep(call: Call, next: ToolNext) -> Any:
        if call.name in skipped:
            return await next(call)
        try:
            value = await next(call)
        except ToolError as error:
            if len(str(error)) <= max_chars:
                raise
            text = await anyio.to_thread.run_sync(_ends_and_path, str(error), max_chars)
            raise ToolError(text) from error
        is_short_text = isinstance(value, str) and len(value) <= max_chars
        if is_short_text or isinstance(value, Deferred | int | float | None):
            return value
        return await anyio.to_thread.run_sync(_shortened, value, max_chars)

    return keep


def _shortened(value: Any, max_chars: int) -> Any:
    value, content = read_result(value)
    if isinstance(content, str):
        if len(content) <= max_chars:
            return value
        return _ends_and_path(content, max_chars)
    text = content_text([block for block in content if block["type"] == "text"])
    if len(text) <= max_chars:
        return value
    others = [block for block in content if block["type"] != "text"]
    return [{"type": "text", "text": _ends_and_path(text, max_chars)}, *others]


def _ends_and_path(text: str, max_chars: int) -> str:
    file = KeptFile()
    file.add(_in_lines(text).encode(errors="backslashreplace"))
    file.save()
    half = max_chars // 2
    cut = f"[cut: {len(text) - 2 * half:,} characters are missing here]"
    return f"{file.note()}\n{text[:half]}\n{cut}\n{text[-half:]}"


def _in_lines(text: str) -> str:
    """Reading goes by lines, so JSON gets a line for each value, and a long line is broken up."""
    if "\n" not in text:
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            text = msgspec.json.format(text, indent=1)
    return "\n".join(
        line if len(line) <= _MAX_LINE_CHARS else "\n".join(_PIECE.findall(line))
        for line in text.split("\n")
    )
