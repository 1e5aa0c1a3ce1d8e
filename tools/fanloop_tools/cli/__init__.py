"""The `fanloop` command. It needs the `cli` extra.

`_commands` declares the commands and their options. `_run` sets up what `fanloop run` was asked
for, and `_drive` takes it to its end, with `_pauses` deciding the calls that wait. A run is shown
by one of `_views`, or by `_screen` on a terminal. All text from outside passes through `_text`.
"""

import sys
from importlib.util import find_spec


def main() -> None:
    """Run the command in `sys.argv`, and exit with its code."""
    if not (find_spec("click") and find_spec("rich")):
        sys.exit(
            "fanloop: The command needs the cli extra. "
            "In a clone of fanloop, run: pip install '.[cli]'"
        )
    from ._commands import fanloop

    fanloop(prog_name="fanloop")
