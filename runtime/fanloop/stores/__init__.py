"""Conversations that outlive a process. docs/stores.md is the guide."""

from .. import ConversationBusy, StoreError
from ._postgres import PostgresStore
from ._sqlite import SQLiteStore
from ._store import Store, Summary

__all__ = ["ConversationBusy", "PostgresStore", "SQLiteStore", "Store", "StoreError", "Summary"]
