"""For how long a turn sleeps when its model cannot be reached. This has no `await` or clock."""

import random

from .. import ModelUnavailable
from .._journal.content import cut, encodable
from .._journal.entries import Slept
from .._journal.journal import Journal

RETRY_FOR = 24 * 3600
# A sleep lasts once to twice its delay, so turns that fell asleep together drift apart.
_FIRST_DELAY = 1.0
_LONGEST_DELAY = 300
_RETRY_AFTER_SPREAD = 1.2
_MAX_MESSAGE_CHARS = 2000


def next_sleep(
    journal: Journal, error: ModelUnavailable, *, retry_for: float, now: float
) -> Slept | None:
    """The sleep that follows `error`, or `None` if the outage has lasted `retry_for` seconds."""
    earlier = journal.sleeps
    left = retry_for - max(now - earlier[0].at, 0) if earlier else retry_for
    if left <= 0:
        return None
    delay = min(_FIRST_DELAY * 2 ** min(len(earlier), 30), _LONGEST_DELAY)
    asked = (error.retry_after or 0) * random.uniform(1, _RETRY_AFTER_SPREAD)
    seconds = min(max(delay * random.uniform(1, 2), asked), left)
    message = encodable(cut(str(error), _MAX_MESSAGE_CHARS))
    return Slept(type(error).__name__, message, seconds, now)
