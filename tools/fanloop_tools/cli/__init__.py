"""The `fanloop` command. It needs the `cli` extra."""

import sys
from importlib.util import find_spec


def main() -> None:
    if not (find_spec("click") and find_spec("rich")):
        sys.exit(
            "fanloop: The command needs the cli extra. In a clone of fanloop, run: pip install '.[cli]'"
        )
    from ._commands import fanloop

    fanloop(prog_name="fanloop")
