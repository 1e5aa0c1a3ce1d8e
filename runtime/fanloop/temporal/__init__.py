"""Turns on many machines: the same loop, as a Temporal activity on a shared store.

docs/temporal.md is the guide.
"""

try:
    import temporalio  # noqa: F401
except ImportError as error:
    raise ImportError(
        "fanloop.temporal needs temporalio: install fanloop with its `temporal` extra."
    ) from error

from ._runs import Runs
from ._worker import create_worker

__all__ = ["Runs", "create_worker"]
