"""Runs a command, and leaves none of its processes behind."""

import os
import signal
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import anyio

from fanloop.lowlevel import lone_exception

from .launch import Launch, not_started
from .output import Output

_READ_BYTES = 2**16
_PIPE_BYTES = 2**20  # the most that a pipe holds


@dataclass(frozen=True)
class Shell:
    """The settings with which commands are run. Nothing is kept from one command to the next."""

    cwd: Path
    env: dict[str, str]
    timeout: float

    async def run(self, launch: Launch, output: Output) -> int | None:
        """The exit code, or `None` after a timeout. However this ends, the processes are killed."""
        code: int | None = None

        async def supervise() -> None:
            nonlocal code
            async with launch:
                code = await self._wait_then_kill(launch, write_end)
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
                        await output.save_if_due()
            with suppress(BlockingIOError):
                output.add(os.read(read_end, _PIPE_BYTES))
            output.report()
        finally:
            os.close(read_end)
            os.close(write_end)
        return code

    async def _wait_then_kill(self, launch: Launch, write_end: int) -> int | None:
        try:
            with anyio.CancelScope(shield=True):
                process = await anyio.open_process(
                    launch.argv,
                    stdin=launch.stdin,
                    stdout=write_end,
                    stderr=write_end,
                    cwd=self.cwd,
                    env=self.env,
                    start_new_session=True,
                )
        except (OSError, ValueError) as error:
            raise not_started(error) from error
        try:
            with anyio.move_on_after(self.timeout):
                return await process.wait()
            return None
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            with anyio.move_on_after(1, shield=True):
                await process.aclose()
