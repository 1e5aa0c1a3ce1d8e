"""One tool call: define, validate, schedule and run under its timeout."""
