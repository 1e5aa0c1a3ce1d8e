"""A conversation as data: its entries, and all that derives from them. No await, clock or I/O."""
