"""A wall clock that a process can set apart from the machine's."""

import sys
import time

_real_time = time.time
_offset = 0


def install():
    """Replace `time.time`. Modules bind that name as they are imported, so this must come first."""
    if "fanloop" in sys.modules:
        raise RuntimeError("fanloop was imported before its clock could be replaced.")
    time.time = lambda: _real_time() + _offset


def skew(seconds):
    """Put this process's clock ahead, or with a negative number behind."""
    global _offset
    _offset = seconds
