"""A tool that runs shell commands.

`tool` has what the model calls, `launch` puts a command in its sandbox, if any, `process` runs it,
and `output` collects what it prints.
"""

from .tool import shell_tool

__all__ = ["shell_tool"]
