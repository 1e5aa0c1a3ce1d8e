"""Warnings about what was left out, sent where fanloop's own log lines go."""

import logging

import structlog


def warn(event: str, **fields: object) -> None:
    """Log through structlog if the host has configured it, and through `logging` otherwise."""
    if structlog.is_configured():
        structlog.get_logger("fanloop").warning(event, **fields)
    else:  # unconfigured structlog would print to stdout
        details = " ".join(f"{key}={value!r}" for key, value in fields.items())
        logging.getLogger("fanloop").warning("%s %s", event, details)
