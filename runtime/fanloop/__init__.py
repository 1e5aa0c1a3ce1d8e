"""An async, event-driven agent runtime for Claude."""
