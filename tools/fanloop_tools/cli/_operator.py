"""What each command of `fanloop turns` does to a store."""

import json
import os
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from datetime import datetime
from typing import Any

import msgspec
from anyio import to_thread

from fanloop import ConversationBusy, Decision, StoreError
from fanloop.runs import Runs
from fanloop.stores import PostgresStore, SQLiteStore, Store, Summary

from . import _summaries
from ._drive import run_until_stopped
from ._exits import SOME_FAILED, Exit
from ._journal_view import draw_conversation
from ._screen import Screen
from ._text import duration, one_line, safe
from ._waiting import describe_call, draw_waiting, find_waiting

_TEMPORAL = "temporal:"  # begins the names of Temporal's queues in a store


def operate(location: str, action: Callable[..., Awaitable[None]], **options: Any) -> None:
    """Await `action(store, screen, **options)`. Bad input becomes an `Exit` that names it."""
    store = _store_at(location)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    screen = Screen(sys.stdout, sys.stderr)

    async def work() -> None:
        async with store:
            try:
                await action(store, screen, **options)
            except KeyError as error:
                if error.args != (options.get("id"),):
                    raise
                raise Exit(f"There is no conversation {options['id']!r}.") from None
            except (TypeError, ValueError) as error:
                raise Exit(str(error)) from error

    try:
        run_until_stopped(work)
    finally:
        screen.close()


def _store_at(location: str) -> Store:
    if os.path.isfile(os.path.expanduser(location)):
        return SQLiteStore(location)
    if not any(sign in location for sign in ("://", "=", "@")):
        raise Exit(f"--store: There is no file {location}.")
    try:
        return PostgresStore(location)
    except (ValueError, ImportError) as error:
        raise Exit(f"--store: {error}") from None


async def list_conversations(store: Store, screen: Screen, as_json: bool, **filters: Any) -> None:
    summaries = await store.list(**filters)
    if as_json:
        await _write_json(*summaries)
        return
    await to_thread.run_sync(_summaries.draw_conversations, screen.console, summaries)
    if len(summaries) == filters["limit"]:
        next_page = filters["offset"] + len(summaries)
        await to_thread.run_sync(screen.aside, f"There may be more: --offset {next_page}")


async def list_waiting(
    store: Store,
    screen: Screen,
    prefix: str,
    kinds: Sequence[str],
    before: datetime | None,
    as_json: bool,
) -> None:
    found, damage = await find_waiting(store, prefix, kinds)
    waiting = [each for each in found if before is None or each.since < before]
    if as_json:
        await _write_json(*(each._asdict() for each in waiting))
    else:
        await to_thread.run_sync(draw_waiting, screen.console, waiting)
    if damage:
        raise StoreError(" ".join(map(str, damage)))


async def list_queues(store: Store, screen: Screen, as_json: bool) -> None:
    queues = await store.queues()
    if as_json:
        await _write_json(*queues)
    else:
        await to_thread.run_sync(_summaries.draw_queues, screen.console, queues)


async def show(store: Store, screen: Screen, id: str, all_turns: bool, as_json: bool) -> None:
    runs = Runs(store, None)
    conversation = await runs.read(id)
    prompts = await runs.queued_prompts(id)
    summary = await store.summary(id)
    if as_json:
        details = {
            "error_message": conversation.error_message,
            "pending": conversation.pending,
            "queued_prompts": prompts,
            "items": conversation.transcript(),
        }
        await _write_json(msgspec.to_builtins(summary) | details)
    else:
        queues = await store.queues() if summary.status == "running" else []
        await to_thread.run_sync(
            draw_conversation, screen, summary, conversation, prompts, queues, all_turns
        )


async def follow(store: Store, screen: Screen, id: str, as_json: bool) -> None:
    async with aclosing(Runs(store, None).watch(id)) as events:
        async for _, event in events:
            if as_json:
                await _write_json(event.to_dict())
            elif event.type == "turn_snapshot":
                await show(store, screen, id, all_turns=False, as_json=False)
            elif event.type == "turn_sleeping":
                line = f"Asleep for {duration(event.retry_in)}: {one_line(event.error)}"
                await to_thread.run_sync(screen.say, line, "yellow")
            else:
                await to_thread.run_sync(screen.show, event)
    if not as_json:
        await _report(store, screen, id)


async def decide(store: Store, screen: Screen, id: str, decision: Decision) -> None:
    summary = await store.summary(id)
    if summary.queue:
        await Runs(store, None, queue=summary.queue).decide(id, decision)
    else:  # no worker is known to have its agent
        async with store.open(id) as conversation:
            await conversation.decide(decision)
    await _report(store, screen, id)


async def retry(store: Store, screen: Screen, id: str, queue: str | None) -> None:
    summary = await store.summary(id)
    if summary.status not in ("failed", "cancelled", "unfinished", "sleeping"):
        raise Exit(f"{id!r} is {summary.status}, so there is nothing to retry.")
    if summary.status == "sleeping" and queue not in (None, summary.queue):
        raise Exit(f"{id!r} is sleeping in its queue. Cancel it before you move it to another.")
    await _resume(store, screen, summary, queue)


async def retry_failed(store: Store, screen: Screen, queue: str | None, **filters: Any) -> None:
    """Retry each failed turn, the oldest first. One that is refused does not stop the rest."""
    failed = await store.list(status="failed", **filters)
    if not failed:
        await to_thread.run_sync(screen.say, "No failed turn matches.")
    refused = 0
    for summary in reversed(failed):
        try:
            with suppress(KeyError):  # it was deleted meanwhile
                await _resume(store, screen, summary, queue)
        except (Exit, ConversationBusy, StoreError) as error:
            if isinstance(error, StoreError):
                await store.list(limit=1)  # it raises if the whole store has failed
            refused += 1
            await to_thread.run_sync(screen.aside, one_line(str(error)))
    if refused:
        raise Exit(f"{refused:,} of {len(failed):,} could not be retried.", SOME_FAILED)


async def _resume(store: Store, screen: Screen, summary: Summary, queue: str | None) -> None:
    """Queue a turn again, unless its conversation has changed since `summary`."""
    queue = summary.queue if queue is None else queue
    if queue is None:
        raise Exit(
            f"{summary.id!r} has never been in a queue. Resume it from its program, "
            "or name the queue of workers that have its agent with --queue."
        )
    await Runs(store, None, queue=queue).start(summary.id, if_entries=summary.entries)
    await _report(store, screen, summary.id)


async def cancel(store: Store, screen: Screen, id: str) -> None:
    summary = await store.summary(id)
    if summary.status not in (*_summaries.IN_PROGRESS, "paused", "unfinished", "cancelled"):
        raise Exit(f"{id!r} is {summary.status}, so there is nothing to cancel.")
    pending = []
    with suppress(StoreError):  # a damaged turn must still be stopped
        pending = (await Runs(store, None).read(id)).pending
    if summary.queue:
        await Runs(store, None, queue=summary.queue).cancel(id)
    else:
        async with store.open(id) as conversation:
            await conversation.cancel()
    await _report(store, screen, id)
    for call in pending:
        if call.kind == "external":
            line = f"This does not stop the job of {describe_call(call)}"
            await to_thread.run_sync(screen.say, line, "yellow")


async def preview_expiry(store: Store, screen: Screen, before: datetime, prefix: str) -> None:
    summaries = await store.expirable(before, prefix)
    await to_thread.run_sync(_summaries.draw_conversations, screen.console, summaries)


async def expire(store: Store, screen: Screen, before: datetime, prefix: str) -> None:
    count = await store.expire(before, prefix)
    line = f"Deleted {count:,} conversation{'' if count == 1 else 's'}."
    await to_thread.run_sync(screen.say, line)


async def _report(store: Store, screen: Screen, id: str) -> None:
    """Say where a turn stands, and who carries it on."""
    summary = await store.summary(id)
    line = f"{one_line(id)} is {_summaries.describe(summary)}.{_who_goes_on(summary)}"
    await to_thread.run_sync(screen.say, line)


def _who_goes_on(summary: Summary) -> str:
    if summary.status == "unfinished":
        return " It goes on when its program resumes it."
    if summary.status == "queued" and (summary.queue or "").startswith(_TEMPORAL):
        return " A Temporal worker will notice that within about 30 seconds."
    return ""


async def _write_json(*values: object) -> None:
    """Each on a line, in UTF-8 whatever the locale."""

    def write() -> None:
        for value in values:
            line = json.dumps(msgspec.to_builtins(value), ensure_ascii=False)
            sys.stdout.buffer.write(safe(line).encode() + b"\n")
        sys.stdout.flush()

    await to_thread.run_sync(write)
