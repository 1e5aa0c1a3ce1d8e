"""The shell tool, as the model sees it."""

import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from fanloop import Call, Context, Tool, ToolError

from .._common import existing_folder
from .._sandbox import Sandbox
from .launch import Wrapper, launcher_for
from .output import Output
from .process import Shell

_INHERITED = ("HOME", "LANG", "LC_ALL", "LC_CTYPE", "LOGNAME", "PATH", "TMPDIR", "TZ", "USER")


def shell_tool(
    cwd: str | os.PathLike[str] = ".",
    *,
    sandbox: bool | Sandbox | Wrapper = False,
    env: Mapping[str, str] | None = None,
    timeout: float = 120,
    max_output: int = 30_000,
    approval: bool | Callable[[Call], bool] | None = None,
    exclusive: bool = True,
    background_after: float | None = None,
    name: str = "shell",
) -> Tool:
    """A tool that runs a command with bash, or else sh.

    Without a sandbox, a command can do all that this process can. When a call ends, times out or is
    cancelled, the command's whole process group is killed. Its output is reported as progress.

    There are at most ten reports a second, each with the latest 4,000 characters as its `data`. An
    exit code other than 0 makes an error result, and after a timeout the model gets the output so
    far.

    Args:
        cwd: Where each command starts.
        sandbox: `True` confines commands to `cwd` with bubblewrap, and a `Sandbox` allows them
            more. A function is given each command's arguments, and returns those to run instead.
        env: Added to the few harmless variables, such as PATH, that a command inherits.
        timeout: Seconds after which a command is killed.
        max_output: Bytes of output that the model gets, half from each end. Longer output is also
            kept in a file, whose path the model is told.
        background_after: Seconds after which the model goes on without a command. From its next
            reply on, it can then read, edit and run other commands beside that one. The calls of
            one reply still keep their order, so a command that follows a slow build waits for it.
        approval: As for `tool`, like `exclusive` and `name`. By default a command needs approval
            unless there is a sandbox.

    Raises:
        RuntimeError: bubblewrap is missing, or cannot make a sandbox on this machine.
    """
    if os.name != "posix":
        raise NotImplementedError("The shell tool needs process groups, as on Linux and macOS.")
    if not (timeout > 0 and max_output >= 2):
        raise ValueError("timeout must be above 0, and max_output at least 2.")
    inherited = {key: os.environ[key] for key in _INHERITED if key in os.environ}
    runner = Shell(
        cwd=existing_folder(cwd),
        env={**inherited, **(env or {})},
        timeout=timeout,
    )
    program = shutil.which("bash") or "/bin/sh"
    launcher = launcher_for(sandbox, runner.cwd, runner.env)

    async def shell(command: str, *, ctx: Context | None = None) -> str:
        output = Output(max_output, ctx.progress if ctx else lambda text: None)
        launch = launcher.launch([program, "-c", "--", command], ctx)
        code = await runner.run(launch, output)
        text = "\n".join(filter(None, [await output.finish(), launch.note]))
        if code == 0:
            return text or "[No output.]"
        if code is None:
            ending = f"Killed after {timeout:g} s. It may have taken effect."
        elif code > 0:
            ending = f"Exit code {code}."
        else:
            ending = f"Ended by signal {-code}."
        raise ToolError(f"[{ending}]\n{text}")

    description = (
        f"Run a {Path(program).name} command, and get its output and errors. Each call "
        f"starts a new shell in the same folder, with no input. It is killed after {timeout:g} s, "
        "and its background jobs end with it."
    )
    if launcher.description:
        description += f" {launcher.description}"
    if background_after is not None:
        description += (
            f" A command that takes over {background_after:g} s runs on while you do other work. "
            "Its result may not reflect the changes that you make meanwhile."
        )
    return Tool(
        shell,
        name=name,
        description=description,
        timeout=timeout + 10,  # the shell's own clock gives the output so far
        approval=sandbox is False if approval is None else approval,
        exclusive=exclusive,
        background_after=background_after,
        overlap_in_background=True,
    )
