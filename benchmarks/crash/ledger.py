"""A plain file in which all processes note what really happened, to be compared with the store."""

import json
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def empty_ledger():
    with tempfile.NamedTemporaryFile() as file:
        yield Path(file.name)


def ledger_writer(ledger):
    """A function that appends its arguments as one line, the first of which is the line's kind."""
    file = os.open(ledger, os.O_WRONLY | os.O_APPEND)

    def write(*fields):
        os.write(file, _line(fields))

    return write


def has_line(ledger, *fields):
    return _line(fields) in ledger.read_bytes()


def read_ledger(ledger, kind):
    return [
        fields[1:]
        for fields in map(json.loads, ledger.read_text().splitlines())
        if fields[0] == kind
    ]


def _line(fields):
    return json.dumps(fields).encode() + b"\n"
