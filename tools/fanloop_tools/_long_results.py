"""Tool middleware that keeps a long result in a file, and gives the model its ends."""

from collections.abc import Awaitable, Callable, Collection
from typing import Any

import anyio
import msgspec

from fanloop import Call, Deferred, ToolError, ToolNext
from fanloop.lowlevel import content_text, read_result

from ._kept import KeptFile


def keep_long_results(
    max_chars: int = 50_000, *, skip: Collection[str] = ("read_file",)
) -> Callable[[Call, ToolNext], Awaitable[Any]]:
    """Tool middleware that gives the model both ends of a long result or error, and a path.

    The file tools and the shell can read the whole text at that path.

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
    file.add(_in_lines(text.encode(errors="backslashreplace")))
    file.save()
    half = max_chars // 2
    cut = f"[cut: {len(text) - 2 * half:,} characters are missing here]"
    return f"{text[:half]}\n{cut}\n{file.note()}\n{text[-half:]}"


def _in_lines(data: bytes) -> bytes:
    """Reading and searching go by lines, so JSON on one line is given a line for each value."""
    if b"\n" in data:
        return data
    try:
        return msgspec.json.format(data, indent=1)
    except (msgspec.DecodeError, RecursionError):
        return data
