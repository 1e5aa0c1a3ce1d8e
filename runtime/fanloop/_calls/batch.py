"""The calls of one round: which may start, in what order, and how their results enter the journal.

Calls start in the model's order, and overlap. An `exclusive` call runs alone. While the reply streams, only
`read_only` calls start, so a discarded reply never has a side effect.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from logging import ERROR, WARNING
from time import perf_counter
from typing import Any, Literal

import msgspec
from anyio.abc import TaskGroup
from anyio.lowlevel import checkpoint_if_cancelled

from .._backend import Flag
from .._conversation.content import MEDIA_CHARS, Block, result_content
from .._conversation.conversation import Conversation
from .._conversation.entries import Result, Started, Waiting
from .._conversation.mend import UNKNOWN_OUTCOME, is_fresh_id
from .._errors import ToolError
from .._log import log
from .._scope import Scope
from ..events import CallOutcome, CallTiming, ToolFinished
from .context import Call, ToolMiddleware
from .job import Job
from .plan import Access, Plan
from .tool import Tool

_RESERVED_CHARS = 2000  # of the round's allowance, for each call that has yet to finish
_MARKER_CHARS = 100  # cutting a result shorter than its marker saves nothing


@dataclass(frozen=True, slots=True)
class Toolbox:
    tools: Mapping[str, Tool[Any]]
    timeout: float
    max_parallel: int
    middleware: Sequence[ToolMiddleware]


class Batch:
    def __init__(
        self, scope: Scope, toolbox: Toolbox, conversation: Conversation, group: TaskGroup
    ) -> None:
        self.began = perf_counter()
        self.timings: list[CallTiming] = []
        self._scope, self._toolbox, self._conversation, self._group = (
            scope,
            toolbox,
            conversation,
            group,
        )
        self._journal = conversation._journal
        self._starting: deque[Job] = deque()
        self._stuck: list[tuple[Job, bool]] = []  # given up on, each with whether it is exclusive
        self._wake: Flag | None = None
        self._reset()

    def _reset(self) -> None:
        self._jobs: dict[str, Job] = {}
        self._order: Plan[Job] = Plan(self._toolbox.max_parallel)
        self._running: dict[str, Job] = {}
        self._results: list[Result] = []
        self._streaming = self._starts_early = True
        self._unsettled = 0
        self._stopped = False
        self._chars, self._media = self._scope.limits.round_chars, MEDIA_CHARS

    def offer(self, block: Block) -> None:
        """Start a call while its reply still streams, if it and all the calls before it allow that."""
        if not self._starts_early:
            return
        tool, call_id = self._toolbox.tools.get(str(block.get("name"))), block.get("id")
        usable = isinstance(block["input"], dict) and is_fresh_id(call_id, self._journal.call_ids)
        if (
            tool
            and tool.read_only
            and usable
            and call_id not in self._jobs
            and not self._gate(tool, block, False)
        ):
            self._job(block, None)
            self._spawn(self._take())
        else:
            self._starts_early = False

    async def discard(self) -> None:
        """Stop and forget the calls of a reply that is not kept."""
        await self._stop("discarded")
        self._reset()

    async def finish(self) -> None:
        """Run the journal's open calls, but for those that wait for somebody, and record their results."""
        if not self._jobs.keys() <= self._journal.open.keys():
            await self.discard()
        self._streaming = False
        self._plan()
        while True:
            self._record()
            ready = self._take()
            for job in ready:
                if job.tool and not job.tool.read_only:
                    self._journal.add(Started(job.id))
            # One write for the reply, the results so far and these starts. No side effect begins before it is durable.
            await self._conversation._save()
            await checkpoint_if_cancelled()
            self._spawn(ready)
            if not self._results:
                if not self._running:
                    self._jobs.clear()  # they point back here, and a cycle would keep the history until a collection
                    return
                await self._changed()

    async def interrupt(self) -> None:
        """Stop every call, and give each a result, unless it waits for somebody or behind one that does."""
        if self._streaming:
            await self.discard()
        else:
            await self._stop("interrupted")
            self._record()

    def _plan(self) -> None:
        for call_id, call in list(self._journal.open.items()):
            if call_id in self._jobs:
                continue
            tool, problem = self._toolbox.tools.get(call.block["name"]), call.problem
            if call.started and not (tool and tool.idempotent):
                self._journal.add(Result(call_id, UNKNOWN_OUTCOME, True))
                log(
                    WARNING,
                    "outcome_unknown",
                    None,
                    run_id=self._scope.run_id,
                    call_id=call_id,
                    tool=call.block["name"],
                )
                continue
            if tool and not (call.waiting or problem or call.started):
                gate = self._gate(tool, call.block, call.approved)
                if isinstance(gate, ToolError):
                    problem = str(gate) or "The call was refused."
                elif gate:
                    self._journal.add(Waiting(call_id, gate))
            job = self._job(call.block, problem)
            if call.waiting:
                self._order.park(job)

    def _gate(
        self, tool: Tool[Any], block: Block, approved: bool
    ) -> Literal["approval", "external"] | ToolError | None:
        """What a call must wait for. Nobody is asked about one whose arguments are wrong."""
        if not (tool.approval or tool.external):
            return None
        needed = bool(tool.approval) and not approved
        try:
            call = self._call(block)
            arguments = tool._judged.validate(call.input)
            if needed and callable(tool.approval):
                # The predicate judges what the tool would get, not how the model spelt it.
                needed = tool.approval(call.replace(input=arguments))
        except ToolError as error:
            return error
        except Exception as error:  # a broken predicate leaves the call to a person
            log(
                ERROR,
                "approval_check_failed",
                error,
                run_id=self._scope.run_id,
                call_id=block["id"],
                tool=tool.name,
            )
        return "approval" if needed else "external" if tool.external else None

    def _call(self, block: Block) -> Call:
        arguments = msgspec.to_builtins(
            block["input"]
        )  # a copy, so that nothing can edit the history
        return Call(block["id"], block["name"], arguments, self._scope.run_id, self._scope.deps)

    def _job(self, block: Block, problem: str | None) -> Job:
        box = self._toolbox
        if (tool := box.tools.get(block["name"])) is None:
            problem = f"There is no tool named {block['name']!r}. The tools are: {', '.join(box.tools) or 'none'}."
        job = Job(
            self._scope,
            self._call(block),
            tool,
            problem,
            box.timeout,
            box.middleware,
            self._settled,
        )
        self._jobs[job.id] = job
        self._unsettled += 1
        job.memory = self._conversation._memory
        self._order.add(job, _access(job))
        return job

    def _take(self) -> list[Job]:
        """The calls that may start now."""
        ready = [] if self._stopped else self._order.take()
        for job in ready:
            if any(
                s.still_running and _access(s).conflicts_with(_access(job)) for s, _ in self._stuck
            ):
                job.problem = (
                    job.problem
                    or "Not run: an earlier call timed out but still runs, and they may not overlap."
                )
            self._running[job.id] = job
        return ready

    def _spawn(self, jobs: list[Job]) -> None:
        self._starting += jobs
        for _ in jobs:
            self._group.create_task(self._run_next(), name="fanloop call")

    async def _run_next(self) -> None:
        await self._starting.popleft().run()  # trio starts new tasks in random order

    def _settled(self, job: Job) -> None:
        scope, ended = self._scope, perf_counter()
        if self._running.pop(job.id, None) and not self._stopped:
            self._order.finish(job)
        self._unsettled -= 1
        if job.still_running and job.tool and (job.tool.exclusive or not job.tool.read_only):
            self._stuck.append((job, job.tool.exclusive))
        reserved = self._unsettled * min(
            _RESERVED_CHARS, scope.limits.round_chars // (2 * len(self._jobs))
        )
        allowed = min(scope.limits.result_chars, max(self._chars - reserved, _MARKER_CHARS))
        outcome, exception = job.outcome, job.exception
        try:
            content, chars, media = result_content(job.value, outcome != "ok", allowed, self._media)
            self._chars, self._media = self._chars - chars, self._media - media
        except Exception as error:
            content, outcome, exception = (
                "The tool ran, but its result cannot be written as JSON.",
                "error",
                error,
            )
        self._results.append(Result(job.id, content, failed := outcome != "ok"))
        if job.began is not None:
            name, queued, took = job.call.name, job.began - job.queued_at, ended - job.began
            value = job.value if job.outcome == "ok" else None
            self.timings.append(
                CallTiming(job.id, name, outcome, job.began - self.began, queued, took)
            )
            scope.emit(
                ToolFinished(
                    *scope.stamp(),
                    job.id,
                    name,
                    outcome,
                    failed,
                    content,
                    queued,
                    took,
                    job.attempts,
                    value,
                    exception,
                )
            )
        if self._streaming:
            self._spawn(self._take())
        if self._wake:
            self._wake.set()

    def _record(self) -> None:
        for result in self._results:
            self._journal.add(result)
        self._results.clear()

    async def _changed(self) -> None:
        self._wake = self._scope.backend.flag()
        await self._wake.wait()

    async def _stop(self, outcome: CallOutcome) -> None:
        self._stopped = True
        paused = bool(self._conversation.pending)
        for job in self._jobs.values():
            if not job.settled and (job.id in self._running or not paused):
                job.stop(outcome)
        while self._running:
            await self._changed()


def _access(job: Job) -> Access:
    return Access(job.tool.exclusive, job.tool.group) if job.tool else Access()
