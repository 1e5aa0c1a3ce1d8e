"""Conversations that outlive a process. docs/stores.md is the guide."""

from .. import ConversationBusy, StoreError
from ._catalog import TurnStatus
from ._postgres import PostgresStore
from ._sqlite import SQLiteStore
from ._store import Store
from ._summary import QueueSummary, Summary, Wait

__all__ = [
    "ConversationBusy",
    "PostgresStore",
    "QueueSummary",
    "SQLiteStore",
    "Store",
    "StoreError",
    "Summary",
    "TurnStatus",
    "Wait",
]
