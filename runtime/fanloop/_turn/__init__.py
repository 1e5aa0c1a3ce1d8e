"""Which entries to add to a journal, and the one object that adds and stores them.

Every module here but `turn` and `ledger` is pure: a function reads a journal and yields entries.
`Turn.extend` adds each entry before it asks for the next, so a function sees the effect of what it
has yielded so far. A function that refuses does so before its first entry.
"""
