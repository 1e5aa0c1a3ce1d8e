"""The `fanloop` command. It needs the `cli` extra.

`_commands` declares the commands and their options. `_run` and `_chat` open what `_setup` names,
and `_turn` takes each prompt to its answer, with `_pauses` deciding the calls that wait. A run is
shown by one of `_views`, or by `_screen` on a terminal. `_timeline` and `_bench` report on
`_rounds`. `_turns` declares the commands on a store, which `_operator` carries out. A chat's
commands are in `_slash` and `_chat_undo`. `_check` tries an endpoint. All text from outside passes
through `_text`.
"""

import sys
from importlib.util import find_spec


def main() -> None:
    """Run the command in `sys.argv`, and exit with its code."""
    if not all(map(find_spec, ("click", "prompt_toolkit", "rich"))):
        sys.exit(
            "fanloop: The command needs the cli extra. "
            "In a clone of fanloop, run: pip install '.[cli]'"
        )
    from ._commands import fanloop

    fanloop(prog_name="fanloop")
