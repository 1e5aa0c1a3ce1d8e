"""Words and tables for a store's summaries."""

from collections.abc import Sequence
from datetime import datetime

from rich.cells import cell_len
from rich.console import Console

from fanloop.stores import QueueSummary, Summary

from ._text import duration, one_line, quoted

IN_PROGRESS = ("queued", "running", "sleeping")
_STYLES = {"failed": "red", "damaged": "red", "paused": "yellow", "sleeping": "yellow"}


def cost(usd: float | None) -> str:
    return "unknown" if usd is None else f"${usd:.4f}"


def local_time(time: datetime) -> str:
    """Such as `2027-01-03 15:24:46+01:00`."""
    return time.astimezone().isoformat(" ", "seconds")


def describe(summary: Summary) -> str:
    """Such as `paused (approval of refund)`."""
    detail = _detail(summary)
    return f"{summary.status} ({detail})" if detail else summary.status


def draw_conversations(console: Console, summaries: Sequence[Summary]) -> None:
    if not summaries:
        console.out("No conversation matches.")
        return
    rows = [
        (quoted(each.id), each.status, local_time(each.updated), cost(each.usd), _detail(each))
        for each in summaries
    ]
    styles = [_STYLES.get(each.status, "") for each in summaries]
    draw_table(console, ("id", "status", "changed", "cost", "why"), rows, styles)


def draw_queues(console: Console, queues: Sequence[QueueSummary]) -> None:
    if not queues:
        console.out("No turn is queued, running or sleeping.")
        return
    rows = [
        (
            one_line(queue.name),
            *(f"{count:,}" for count in (queue.queued, queue.running, queue.sleeping)),
            duration(queue.oldest_wait) if queue.queued else "",
            f"{queue.rate_limited:,}" if queue.running else "",
        )
        for queue in queues
    ]
    heads = ("queue", "queued", "running", "sleeping", "oldest wait", "at a rate limit")
    draw_table(console, heads, rows, [""] * len(rows))


def _detail(summary: Summary) -> str:
    parts = [summary.error] if summary.error else []
    parts += [f"{wait.kind}: {wait.tool}" for wait in summary.waits_for]
    if summary.wakes_at:
        parts.append(f"until {local_time(summary.wakes_at)}")
    return one_line(", ".join(parts), limit=200)


def draw_table(
    console: Console, heads: Sequence[str], rows: Sequence[Sequence[str]], styles: Sequence[str]
) -> None:
    """One line for each row, however narrow the console is, so that `grep` finds it whole."""
    widths = [max(map(cell_len, column)) for column in zip(heads, *rows, strict=True)]
    for row, style in zip([heads, *rows], ["bold", *styles], strict=True):
        cells = [cell + " " * (n - cell_len(cell)) for cell, n in zip(row, widths, strict=True)]
        console.out("  ".join(cells).rstrip(), style=style)
