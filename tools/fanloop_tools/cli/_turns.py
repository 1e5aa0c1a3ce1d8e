"""The commands of `fanloop turns`, and their options. Their docstrings are the text of `--help`."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any, get_args

import click
import msgspec

from fanloop import Decision
from fanloop.stores import TurnStatus

from . import _operator as operator
from ._operator import operate
from ._pauses import login

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}
_KINDS = ("approval", "external", "question")


def age(text: str) -> datetime:
    """The time that is as long ago as `text` says. `--help` shows this function's name."""
    match = re.fullmatch(r"([0-9]{1,5})([smhd])", text)
    if not match:
        raise click.BadParameter(f"{text!r} is no age, as 90s, 15m, 12h and 30d are.")
    return datetime.now(UTC) - timedelta(**{_UNITS[match[2]]: int(match[1])})


def _parse_json(text: str, name: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        raise click.UsageError(f"{name} is not JSON: {error}") from None


@click.group()
def turns() -> None:
    """List, show, decide, retry and expire the turns in a store.

    None of this needs your agent's code. Workers carry on what you decide or retry. A turn that has
    never been in a queue goes on when its program resumes it.
    """


def _command(name: str) -> Callable[[Callable[..., None]], click.Command]:
    store = click.option(
        "--store",
        "location",
        metavar="FILE|DSN",
        envvar="FANLOOP_STORE",
        show_envvar=True,
        required=True,
        help="An SQLite file, or a PostgreSQL URL.",
    )
    return lambda function: turns.command(name)(store(function))


_id = click.argument("id")
_call_id = click.argument("call_id")
_prefix = click.option("--prefix", default="", help="Only ids that start with this.")
_json = click.option("--json", "as_json", is_flag=True, help="Write JSON Lines instead.")
_by = click.option(
    "--by", metavar="NAME", default=login, help="Who decides. By default your login."
)


@_command("list")
@click.option(
    "--status", type=click.Choice(get_args(TurnStatus)), multiple=True, help="Can be repeated."
)
@_prefix
@click.option("--older", "before", type=age, help="Only those unchanged for so long, as in 2h.")
@click.option("--newer", "after", type=age, help="Only those changed within this time.")
@click.option("--limit", type=click.IntRange(min=1), default=50, show_default=True)
@click.option("--offset", type=click.IntRange(min=0), default=0, help="Skip so many.")
@_json
def list_(location: str, status: tuple[str, ...], **options: Any) -> None:
    """List conversations, the last to change first."""
    operate(location, operator.list_conversations, status=status or None, **options)


@_command("waiting")
@click.option(
    "--kind",
    "kinds",
    type=click.Choice(_KINDS),
    multiple=True,
    default=_KINDS,
    help="Can be repeated.",
)
@_prefix
@click.option("--older", "before", type=age, help="Only those that have waited so long, as in 2h.")
@_json
def waiting(location: str, **options: Any) -> None:
    """List the calls that wait, the longest to wait first."""
    operate(location, operator.list_waiting, **options)


@_command("queues")
@_json
def queues(location: str, as_json: bool) -> None:
    """Say how deep each queue is, and its oldest wait."""
    operate(location, operator.list_queues, as_json=as_json)


@_command("show")
@_id
@click.option("--all", "all_turns", is_flag=True, help="Draw every turn, not just the last.")
@click.option("--json", "as_json", is_flag=True, help="Write the whole transcript as JSON instead.")
def show(location: str, **options: Any) -> None:
    """Show where a turn's time and money went, and what it waits for."""
    operate(location, operator.show, **options)


@_command("follow")
@_id
@_json
def follow(location: str, **options: Any) -> None:
    """Watch a turn until it stops. Ctrl-C leaves it running."""
    operate(location, operator.follow, **options)


@_command("approve")
@_id
@_call_id
@click.option("--input", "edited", metavar="JSON", help="The whole input to run it with instead.")
@_by
def approve(location: str, id: str, call_id: str, edited: str | None, by: str | None) -> None:
    """Let a call that waits run."""
    input = None if edited is None else _parse_json(edited, "--input")
    if edited is not None and not isinstance(input, dict):
        raise click.UsageError("""--input takes a JSON object, as in '{"amount": 5}'.""")
    decision = Decision(call_id, "approve", by=by, input=input)
    operate(location, operator.decide, id=id, decision=decision)


@_command("deny")
@_id
@_call_id
@click.argument("reason", default="")
@_by
def deny(location: str, id: str, call_id: str, reason: str, by: str | None) -> None:
    """Refuse a call that waits. The model reads REASON."""
    operate(location, operator.decide, id=id, decision=Decision(call_id, "deny", reason, by=by))


@_command("answer")
@_id
@_call_id
@click.argument("value")
@click.option("--json", "is_json", is_flag=True, help="VALUE is JSON, such as a number, not text.")
@_by
def answer(location: str, id: str, call_id: str, value: str, is_json: bool, by: str | None) -> None:
    """Give a call the result or the answer that it waits for."""
    given = _parse_json(value, "VALUE") if is_json else value
    operate(location, operator.decide, id=id, decision=Decision(call_id, "answer", given, by=by))


@_command("retry")
@click.argument("id", required=False)
@click.option("--failed", is_flag=True, help="Every failed turn, in place of ID.")
@_prefix
@click.option("--newer", "after", type=age, help="Only those changed within this time.")
@click.option("--queue", metavar="NAME", help="Send it to this queue, in place of its own.")
def retry(location: str, id: str | None, failed: bool, queue: str | None, **filters: Any) -> None:
    """Queue a turn again that has failed, was cancelled or is asleep."""
    if failed == (id is not None):
        raise click.UsageError("Give either an ID or --failed.")
    if failed:
        operate(location, operator.retry_failed, queue=queue, **filters)
    elif any(filters.values()):
        raise click.UsageError("--prefix and --newer go with --failed.")
    else:
        operate(location, operator.retry, id=id, queue=queue)


@_command("cancel")
@_id
def cancel(location: str, id: str) -> None:
    """End a turn, and close the calls that wait."""
    operate(location, operator.cancel, id=id)


@_command("expire")
@click.option("--older", "before", type=age, required=True, help="Such as 30d.")
@_prefix
@click.option("--dry-run", is_flag=True, help="List them, and delete nothing.")
def expire(location: str, dry_run: bool, **options: Any) -> None:
    """Delete old conversations whose last turn has ended or failed, for good."""
    operate(location, operator.preview_expiry if dry_run else operator.expire, **options)
