"""The journal and all that derives from it."""
