"""A tool that runs shell commands.

`tool` has what the model calls, `process` runs a command, and `output` collects what that prints.
"""

from .tool import shell_tool

__all__ = ["shell_tool"]
