"""Ready-made tools, MCP and the command line, built on the public names of fanloop."""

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
