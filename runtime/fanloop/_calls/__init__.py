"""Runs tool calls: their order (`plan`), a run's calls (`scheduler`) and one call (`execution`)."""
