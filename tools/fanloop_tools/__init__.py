"""Ready-made tools, MCP and the command line, built on the public names of fanloop.

A name is imported at its first use, so that a command does not wait for tools that it never uses.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "Sandbox",
    "Skills",
    "Undo",
    "UndoError",
    "Undone",
    "calculator",
    "coding_agent",
    "file_tools",
    "keep_long_results",
    "project_instructions",
    "shell_tool",
    "update_todos",
]

_MODULES = {
    "Sandbox": "._sandbox",
    "Skills": "._skills",
    "Undo": "._undo",
    "UndoError": "._undo",
    "Undone": "._undo",
    "calculator": "._calculator",
    "coding_agent": "._coding",
    "file_tools": "._files",
    "keep_long_results": "._long_results",
    "project_instructions": "._instructions",
    "shell_tool": "._shell",
    "update_todos": "._todos",
}

if TYPE_CHECKING:
    from ._calculator import calculator
    from ._coding import coding_agent
    from ._files import file_tools
    from ._instructions import project_instructions
    from ._long_results import keep_long_results
    from ._sandbox import Sandbox
    from ._shell import shell_tool
    from ._skills import Skills
    from ._todos import update_todos
    from ._undo import Undo, UndoError, Undone
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULES[name], __name__), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
