"""`fanloop bench`: runs a user's agent many times, live or from a cassette, and times it."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter, process_time
from typing import Any, Literal, TextIO

import anyio
import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from fanloop import Conversation, Event, RunError
from fanloop.lowlevel import lone_exception
from fanloop.testing import Cassette, CassetteMismatch

from ._drive import run_until_stopped
from ._exits import MISMATCH, SOME_FAILED, Exit
from ._load import all_tools, check_deps, load, load_agent
from ._pauses import Decider
from ._report import Report, Samples, draw_report, read_report, write_report
from ._rounds import RoundCollector
from ._streams import take_over
from ._text import one_line, safe
from ._turn import Paused, Turn
from ._views import PipeAwareConsole, View, fit_to


@dataclass(frozen=True, kw_only=True)
class BenchOptions:
    """The command's arguments, as `_commands` declares them."""

    agent_name: str
    prompt: str
    deps_name: str | None
    cassette: Path | None
    record: bool
    conversations: int
    runs: int
    run_tools: Literal["all", "read_only", "none"]
    approve: tuple[str, ...]
    deny: tuple[str, ...]
    json_path: Path | None
    compare: Path | None

    def __post_init__(self) -> None:
        if not self.prompt.strip():
            raise Exit("The prompt is empty.")
        if self.cassette is None and self.record:
            raise Exit("--record needs a file to record to: --cassette FILE.")
        if self.cassette is None and self.run_tools == "none":
            raise Exit("--run-tools none takes the results from a --cassette, and there is none.")
        for path in (self.json_path, self.cassette if self.record else None):
            # Now, and not once the time and the tokens are spent.
            if path and not path.parent.is_dir():
                raise Exit(f"Cannot write {path}: there is no folder {path.parent}.")


class _BenchView(View):
    """Takes the samples from the events of all runs, and owns the progress bar.

    Attributes:
        console: For the report.
    """

    may_block = False

    def __init__(self, out: TextIO, err: TextIO) -> None:
        super().__init__(out, err)
        self.samples = Samples()
        self.console = PipeAwareConsole(file=out, highlight=False)
        self.progress = Progress(
            "{task.description}",
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=Console(file=err),
            refresh_per_second=2,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not err.isatty(),
        )
        self._rounds = RoundCollector()
        fit_to(self.console, out)
        fit_to(self.progress.console, err)

    def show(self, event: Event) -> None:
        if round := self._rounds.add(event):
            self.samples.add_round(round)

    def answer(self, text: str) -> None:
        """Write nothing: only the times matter."""

    def aside(self, line: str) -> None:
        self.progress.console.out(safe(line), highlight=False)


def bench_command(options: BenchOptions) -> None:
    """Print the report. Raises `Exit` if a run has failed, or none could be made."""
    earlier = read_report(options.compare) if options.compare else None
    with take_over(_BenchView) as view:
        logging.getLogger("fanloop").setLevel(logging.ERROR)  # the report counts what went wrong
        bench = _Bench(options, view)
        run_until_stopped(bench.run)
        report = bench.report()
        draw_report(view.console, report, earlier)
    if options.json_path:
        write_report(report, options.json_path)
    if bench.first_error:
        raise Exit(f"Not every run was answered. The first: {bench.first_error}", SOME_FAILED)


class _Bench:
    """Owns the runs of one measurement. Make it before the event loop starts, as it imports."""

    def __init__(self, options: BenchOptions, view: _BenchView) -> None:
        self.first_error: str | None = None
        self._options = options
        self._view = view
        self._agent = load_agent(options.agent_name)
        self._deps = load(options.deps_name) if options.deps_name else None
        self._decider = Decider(approve=options.approve, deny=options.deny)
        self._wall_seconds = 0.0
        self._cpu_seconds = 0.0
        self._decider.check_names(self._agent, [])
        check_deps(self._agent, self._deps)
        if options.cassette is None:
            self._refuse_repeated_side_effects()

    async def run(self) -> None:
        """Cancellation cancels every run."""
        options = self._options
        with self._view.progress as progress:
            cassette = await self._open_cassette(options.cassette) if options.cassette else None
            self._bar = progress.add_task("runs", total=options.conversations * options.runs)
            wall = perf_counter()
            cpu = process_time()
            with lone_exception():
                async with anyio.create_task_group() as self._tasks:
                    for _ in range(options.conversations):
                        self._tasks.start_soon(self._run_series, cassette)
            self._wall_seconds = perf_counter() - wall
            self._cpu_seconds = process_time() - cpu

    def report(self) -> Report:
        options = self._options
        return self._view.samples.report(
            source=f"replay of {options.cassette}" if options.cassette else "live",
            conversations=options.conversations,
            wall_seconds=self._wall_seconds,
            cpu_seconds=self._cpu_seconds,
        )

    def _refuse_repeated_side_effects(self) -> None:
        options = self._options
        tools = all_tools(self._agent.tools)
        names = [tool.name for tool in tools if not (tool.read_only or tool.is_subagent)]
        if names and options.conversations * options.runs > 1 and options.run_tools != "all":
            raise Exit(
                f"Each live run would repeat the side effects of {', '.join(names)}. "
                "Record one run and replay it, with --cassette FILE --record; "
                "or allow them, with --run-tools all."
            )

    async def _open_cassette(self, path: Path) -> Cassette:
        if self._options.record:
            bar = self._view.progress.add_task("recording", total=1)
            async with Cassette(path, record=True):
                await self._take_turn()
            self._view.samples = Samples()
            self._view.progress.remove_task(bar)
        cassette = Cassette(path, record=False, paced=True, run_tools=self._options.run_tools)
        try:
            await cassette.load()
        except FileNotFoundError:
            raise Exit(f"There is no cassette {path}. Add --record to make it.") from None
        except (OSError, ValueError) as error:
            raise Exit(str(error)) from error
        return cassette

    async def _run_series(self, cassette: Cassette | None) -> None:
        for _ in range(self._options.runs):
            began = perf_counter()
            ending = "answered"
            try:
                async with cassette or nullcontext():
                    await self._take_turn()
            except CassetteMismatch as mismatch:
                if self._tasks.cancel_scope.cancel_called:
                    return  # another run has met it first
                self._tasks.cancel_scope.cancel()
                raise _Mismatch(mismatch, self._options) from None
            except (Paused, RunError) as error:
                ending = "paused" if isinstance(error, Paused) else type(error).__name__
                self.first_error = self.first_error or one_line(str(error))
            self._view.samples.add_run(ending, perf_counter() - began)
            self._view.progress.advance(self._bar)

    async def _take_turn(self) -> None:
        turn = Turn(
            self._agent, Conversation(), view=self._view, decider=self._decider, deps=self._deps
        )
        await turn.run(self._options.prompt)


class _Mismatch(Exit):
    """Its message keeps its lines, as it holds a diff."""

    def __init__(self, mismatch: CassetteMismatch, options: BenchOptions) -> None:
        message = str(mismatch)
        if options.run_tools != "none":
            message += "\nIf a tool's result differs from run to run, use --run-tools none."
        super().__init__(message, MISMATCH)

    def show(self, file: Any = None) -> None:
        click.echo(f"fanloop: {safe(self.message)}", err=True)
