"""A tool that runs shell commands, and leaves none of their processes behind."""

import codecs
import os
import shutil
import signal
import subprocess
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import anyio

from fanloop import Call, Context, Tool, ToolError
from fanloop.lowlevel import lone_exception

from ._common import cause_of, existing_folder

_INHERITED = ("HOME", "LANG", "LC_ALL", "LC_CTYPE", "LOGNAME", "PATH", "TMPDIR", "TZ", "USER")
_READ_BYTES = 2**16
_PIPE_BYTES = 2**20  # the most that a pipe holds
_REPORT_SECONDS = 0.1
_REPORT_CHARS = 4000


def shell_tool(
    cwd: str | os.PathLike[str] = ".",
    *,
    env: Mapping[str, str] | None = None,
    timeout: float = 120,
    max_output: int = 30_000,
    approval: bool | Callable[[Call], bool] = True,
    exclusive: bool = True,
    background_after: float | None = None,
    name: str = "shell",
) -> Tool:
    """A tool that runs a command with bash, or else sh.

    It is no sandbox: a command can do all that this process can. When a call ends, times out or is
    cancelled, the command's whole process group is killed. Its output is reported as progress.

    Args:
        cwd: Where each command starts.
        env: Added to the few harmless variables, such as PATH, that a command inherits.
        timeout: Seconds after which a command is killed.
        max_output: Bytes of output to keep, half from each end.
        background_after: Seconds after which the model goes on without a command. From its next
            reply on, it can then read, edit and run other commands beside that one.
        approval: As for `tool`, like `exclusive` and `name`.
    """
    if os.name != "posix":
        raise NotImplementedError("The shell tool needs process groups, as on Linux and macOS.")
    if not (timeout > 0 and max_output >= 2):
        raise ValueError("timeout must be above 0, and max_output at least 2.")
    inherited = {key: os.environ[key] for key in _INHERITED if key in os.environ}
    runner = _Shell(
        program=shutil.which("bash") or "/bin/sh",
        cwd=existing_folder(cwd),
        env={**inherited, **(env or {})},
        timeout=timeout,
    )

    async def shell(command: str, *, ctx: Context | None = None) -> str:
        output = _Output(max_output, ctx.progress if ctx else lambda text: None)
        code = await runner.run(command, output)
        if code == 0:
            return output.text() or "[No output.]"
        if code is None:
            ending = f"Killed after {timeout:g} s. It may have taken effect."
        elif code > 0:
            ending = f"Exit code {code}."
        else:
            ending = f"Ended by signal {-code}."
        raise ToolError(f"[{ending}]\n{output.text()}")

    description = (
        f"Run a {Path(runner.program).name} command, and get its output and errors. Each call "
        f"starts a new shell in the same folder, with no input. It is killed after {timeout:g} s, "
        "and its background jobs end with it."
    )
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
        approval=approval,
        exclusive=exclusive,
        background_after=background_after,
        overlap_in_background=True,
    )


class _Output:
    """Both ends of one command's output, in bounded memory. A log's verdict comes last.

    It also owns the latest text that has not been reported yet.
    """

    def __init__(self, limit: int, report: Callable[[str], None]) -> None:
        self._report = report
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unreported = ""
        self._has_grown = anyio.Event()
        self._half = limit // 2
        self._kept = bytearray()
        self._missing = 0

    def add(self, data: bytes) -> None:
        self._unreported = (self._unreported + self._decoder.decode(data))[-_REPORT_CHARS:]
        self._has_grown.set()
        self._kept += data
        excess = len(self._kept) - 2 * self._half
        if excess > 0:
            del self._kept[self._half : self._half + excess]
            self._missing += excess

    def report(self) -> None:
        if self._unreported:
            self._report(self._unreported)
        self._unreported = ""

    async def keep_reporting(self) -> None:
        """Report at a bounded rate, so that a flood of output is no flood of events."""
        while True:
            await self._has_grown.wait()
            self._has_grown = anyio.Event()
            self.report()
            await anyio.sleep(_REPORT_SECONDS)

    def text(self) -> str:
        gap = f"\n[cut: {self._missing:,} bytes are missing here]\n" if self._missing else ""
        whole = self._kept[: self._half] + gap.encode() + self._kept[self._half :]
        return whole.decode(errors="replace")


@dataclass(frozen=True)
class _Shell:
    """The settings with which commands are run. Nothing is kept from one command to the next."""

    program: str
    cwd: Path
    env: dict[str, str]
    timeout: float

    async def run(self, command: str, output: _Output) -> int | None:
        """The exit code, or `None` after a timeout. However this ends, the processes are killed."""
        code: int | None = None

        async def supervise() -> None:
            nonlocal code
            code = await self._wait_then_kill(command, write_end)
            group.cancel_scope.cancel()

        # With a pipe of our own, the wait ends when the shell does, even if a background job still
        # holds the pipe.
        read_end, write_end = os.pipe()
        try:
            os.set_blocking(read_end, False)
            with lone_exception():
                async with anyio.create_task_group() as group:
                    # In a task of its own, a native cancel cannot land between starting the
                    # process and owning it.
                    group.start_soon(supervise)
                    group.start_soon(output.keep_reporting)
                    while True:
                        await anyio.wait_readable(read_end)
                        output.add(os.read(read_end, _READ_BYTES))
            with suppress(BlockingIOError):
                output.add(os.read(read_end, _PIPE_BYTES))
            output.report()
        finally:
            os.close(read_end)
            os.close(write_end)
        return code

    async def _wait_then_kill(self, command: str, write_end: int) -> int | None:
        try:
            with anyio.CancelScope(shield=True):
                process = await anyio.open_process(
                    [self.program, "-c", "--", command],
                    stdin=subprocess.DEVNULL,
                    stdout=write_end,
                    stderr=write_end,
                    cwd=self.cwd,
                    env=self.env,
                    start_new_session=True,
                )
        except (OSError, ValueError) as error:
            raise ToolError(f"The command was not started: {cause_of(error)}.") from error
        try:
            with anyio.move_on_after(self.timeout):
                return await process.wait()
            return None
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            with anyio.move_on_after(1, shield=True):
                await process.aclose()
