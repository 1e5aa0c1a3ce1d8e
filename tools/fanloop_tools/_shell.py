"""A tool that runs shell commands."""

import os
import shutil
import signal
import subprocess
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import anyio

from fanloop import Call, Tool, ToolError

from ._common import existing_folder

_INHERITED = ("HOME", "LANG", "LC_ALL", "LC_CTYPE", "LOGNAME", "PATH", "TMPDIR", "TZ", "USER")
_PIPE_BYTES = 2**20  # the most that a pipe holds


def shell_tool(
    cwd: str | os.PathLike[str] = ".",
    *,
    env: Mapping[str, str] | None = None,
    timeout: float = 120,
    max_output: int = 30_000,
    approval: bool | Callable[[Call], bool] = True,
    exclusive: bool = True,
    name: str = "shell",
) -> Tool:
    """A tool that runs a command with bash, or else sh. It is no sandbox: a command can do all that this process can.

    Args:
        cwd: Where each command starts.
        env: Added to the few harmless variables, such as PATH, that a command inherits.
        timeout: Seconds after which a command is killed.
        max_output: Bytes of output to keep, half from each end.
        approval: As for `tool`, like `exclusive` and `name`.
    """
    if os.name != "posix":
        raise NotImplementedError("The shell tool needs process groups, as on Linux and macOS.")
    if not (timeout > 0 and max_output >= 2):
        raise ValueError("timeout must be above 0, and max_output at least 2.")
    start, program = existing_folder(cwd), shutil.which("bash") or "/bin/sh"
    variables = {key: os.environ[key] for key in _INHERITED if key in os.environ} | dict(env or {})

    async def shell(command: str) -> str:
        output = _Output(max_output)
        try:
            code = await _run([program, "-c", "--", command], start, variables, timeout, output)
        except (OSError, ValueError) as error:
            raise ToolError(
                f"The command was not started: {getattr(error, 'strerror', None) or error}."
            ) from error
        if code == 0:
            return output.text() or "[No output.]"
        if code is None:
            verdict = f"Killed after {timeout:g} s. It may have taken effect."
        else:
            verdict = f"Exit code {code}." if code > 0 else f"Ended by signal {-code}."
        raise ToolError(f"[{verdict}]\n{output.text()}")

    description = (
        f"Run a {Path(program).name} command, and get its output and errors. Each call starts a new shell in the same "
        f"folder, with no input. It is killed after {timeout:g} s, and its background jobs end with it."
    )
    # The tool's own clock comes first, so that the model gets the output so far.
    return Tool(
        shell,
        name=name,
        description=description,
        timeout=timeout + 10,
        approval=approval,
        exclusive=exclusive,
    )


class _Output:
    """Both ends of a stream: a log's verdict comes last."""

    def __init__(self, limit: int) -> None:
        self._half, self._kept, self._missing = limit // 2, bytearray(), 0

    def add(self, data: bytes) -> None:
        self._kept += data
        if (extra := len(self._kept) - 2 * self._half) > 0:
            del self._kept[self._half : self._half + extra]
            self._missing += extra

    def text(self) -> str:
        gap = (
            f"\n[cut: {self._missing:,} bytes are missing here]\n".encode()
            if self._missing
            else b""
        )
        return (self._kept[: self._half] + gap + self._kept[self._half :]).decode(errors="replace")


async def _run(
    argv: list[str], cwd: Path, env: dict[str, str], timeout: float, output: _Output
) -> int | None:
    """The exit code, or None after a timeout. However this ends, the process group is killed."""
    code: int | None = None
    failure: Exception | None = None

    async def supervise() -> None:
        # In a task of its own, where a native cancel cannot land between starting the process and owning it.
        nonlocal code, failure
        try:
            with anyio.CancelScope(shield=True):
                process = await anyio.open_process(
                    argv,
                    stdin=subprocess.DEVNULL,
                    stdout=sink,
                    stderr=sink,
                    cwd=cwd,
                    env=env,
                    start_new_session=True,
                )
        except Exception as error:
            failure = error
        else:
            try:
                with anyio.move_on_after(timeout):
                    code = await process.wait()
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                with anyio.move_on_after(1, shield=True):
                    await process.aclose()
        group.cancel_scope.cancel()

    # With a pipe of our own, the wait ends when the shell does, even if a background job still holds the pipe.
    source, sink = os.pipe()
    try:
        os.set_blocking(source, False)
        async with anyio.create_task_group() as group:
            group.start_soon(supervise)
            while True:
                await anyio.wait_readable(source)
                output.add(os.read(source, 2**16))
        with suppress(BlockingIOError):
            output.add(os.read(source, _PIPE_BYTES))
    finally:
        os.close(source)
        os.close(sink)
    if failure:
        raise failure
    return code
