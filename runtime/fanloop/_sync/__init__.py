"""Lets sync code wait for the async interface. Nothing here decides anything about a run."""
