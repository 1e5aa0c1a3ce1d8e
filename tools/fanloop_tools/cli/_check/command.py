"""The command itself: what it is aimed at, the order of its work, and its report."""

import json
import logging
import math
import shutil
import textwrap
from collections import Counter
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, TextIO

import anyio

from fanloop import Agent, Client, ModelUnavailable, Refused, ReplyCutOff, RequestRejected, RunError
from fanloop import __version__ as version

from .._drive import run_until_stopped
from .._exits import CHECK_FAILED, CHECK_UNSETTLED, Exit, code_of
from .._load import load, load_agent
from .._setup import DEFAULT_MODEL, client_at
from .._streams import take_over
from .._text import one_line, safe
from .._views import View
from . import features
from .allowance import Allowance, AllowanceSpent
from .features import Feature, Finding
from .probe import BUSY_STATUSES, Probe, SkippingLoop, Target
from .secrets import Secrets, address_of

_LONGEST_QUOTE = 300
_LONGEST_ERROR = 5000
_MOST_TIMEOUTS = 2


@dataclass(frozen=True, kw_only=True)
class CheckOptions:
    """The command's options, as `_commands` declares them."""

    agent_name: str | None
    client_name: str | None
    base_url: str | None
    model: str | None
    max_usd: float | None
    timeout: float
    as_json: bool

    def __post_init__(self) -> None:
        if sum(each is not None for each in (self.agent_name, self.client_name, self.base_url)) > 1:
            raise Exit("--agent, --client and --base-url each name the endpoint. Give only one.")
        if self.max_usd is not None and not 0 < self.max_usd < math.inf:
            raise Exit("--max-usd takes a number above 0.")
        if not 0.001 <= self.timeout < math.inf:
            raise Exit("--timeout takes a number of seconds above 0.")

    def target(self) -> Target:
        """Call this before the event loop starts: an import may run its own."""
        if self.agent_name is not None:
            agent = load_agent(self.agent_name)
        elif self.client_name is not None:
            try:
                agent = Agent(DEFAULT_MODEL, client=load(self.client_name))
            except TypeError as error:
                raise Exit(f"--{error}") from error
        else:
            agent = Agent(DEFAULT_MODEL, client=client_at(self.base_url))
        model = self.model or agent.model
        return Target(
            client=_without_further_requests(agent.client or Client()),
            model=model,
            timeout=self.timeout,
            allowance=Allowance(model, self.max_usd),
        )


def _without_further_requests(client: Any) -> Any:
    """SDK middleware that resumes a reply, or asks another model, would spend past the limit."""
    if not getattr(client, "middleware", None):
        return client
    import anthropic  # here, as it is slow to import

    spenders = (anthropic.BetaAutoResumeMiddleware, anthropic.BetaRefusalFallbackMiddleware)
    kept = [each for each in client.middleware if not isinstance(each, spenders)]
    return client.with_options(middleware=kept)


class _Report(View):
    """Writes the report: line by line as the check goes on, or else at its end as JSON.

    Attributes:
        secrets: They are kept out of all that a library or the user's module prints, too.
    """

    def __init__(self, out: TextIO, err: TextIO, *, as_json: bool) -> None:
        super().__init__(out, err)
        self.secrets = Secrets(Client())
        self.findings: dict[str, Finding] = {}
        self._as_json = as_json
        self._width = min(max(shutil.get_terminal_size((100, 0)).columns, 60), 120)

    def aside(self, line: str) -> None:
        super().aside(self.secrets.hide(line))

    def begin(self, target: Target) -> None:
        allowance = target.allowance
        limit = f"{allowance.limit:,} tokens, as no price is known for this model"
        if allowance.has_price:
            limit = f"{_dollars(allowance.limit)} at list prices"
        notice = (
            f"fanloop {version} checks {target.model} at {address_of(target.client)}.\n"
            f"It will spend at most {limit}.\n"
        )
        print(safe(notice), file=self._err if self._as_json else self._out, flush=True)

    def add(self, feature: str, finding: Finding) -> None:
        detail = self.text_of(finding)
        self.findings[feature] = Finding(finding.verdict, detail)
        if not self._as_json:
            head = f"{feature:<18}{finding.verdict:<14}"
            indent = " " * len(head)
            self._write(
                textwrap.fill(
                    detail,
                    self._width,
                    initial_indent=head,
                    subsequent_indent=indent,
                    break_on_hyphens=False,
                )
            )

    def text_of(self, finding: Finding) -> str:
        """Its quote is shortened last, since a secret that is cut in two may go unrecognised."""
        quote = one_line(self.secrets.hide(finding.quote[:_LONGEST_ERROR]), _LONGEST_QUOTE)
        return f"{finding.detail} {quote}".strip()

    def end(self, target: Target) -> None:
        if self._as_json:
            self._write(json.dumps(self._as_data(target), indent=2))
            return
        allowance = target.allowance
        usage = allowance.reported
        spent = f"{usage.total_tokens:,} tokens in {usage.requests} requests"
        if allowance.has_price:
            spent = f"{_dollars(allowance.cost(usage))}, for {spent}"
        if unreported := allowance.cost(allowance.unreported):
            more = _dollars(unreported) if allowance.has_price else f"{unreported:,} tokens"
            spent += f", and at most {more} more that the server did not report"
        self._write(f"\nSpent {spent}.")

    def _as_data(self, target: Target) -> dict[str, Any]:
        allowance = target.allowance
        return {
            "fanloop": version,
            "endpoint": address_of(target.client),
            "model": target.model,
            "features": {
                name: {"verdict": each.verdict, "detail": each.detail}
                for name, each in self.findings.items()
            },
            "unit": "usd" if allowance.has_price else "tokens",
            "limit": allowance.limit,
            "spent": allowance.cost(allowance.reported),
            "unreported_at_most": allowance.cost(allowance.unreported),
            "usage": asdict(allowance.reported),
        }

    def _write(self, text: str) -> None:
        print(safe(text), file=self._out, flush=True)


def check_command(options: CheckOptions) -> None:
    """Print the report. Raises `Exit` unless each feature works or can be done without."""
    with take_over(partial(_Report, as_json=options.as_json)) as report:
        logging.getLogger("fanloop").setLevel(logging.ERROR)  # the report says what went wrong
        target = options.target()
        report.secrets = Secrets(target.client)
        report.begin(target)
        try:
            run_until_stopped(partial(_check_and_close, target, report), SkippingLoop)
        finally:
            if report.findings:
                report.end(target)
    verdicts = Counter(each.verdict for each in report.findings.values())
    total = len(report.findings)
    if verdicts["failed"]:
        raise Exit(f"{verdicts['failed']} of {total} checks failed.", CHECK_FAILED)
    if verdicts["unsettled"]:
        raise Exit(f"{verdicts['unsettled']} of {total} checks are unsettled.", CHECK_UNSETTLED)


async def _check_and_close(target: Target, report: _Report) -> None:
    """An SDK client's connections belong to this event loop, so they must not outlive it."""
    async with nullcontext() if isinstance(target.client, Client) else target.client:
        await _check(target, report)


async def _check(target: Target, report: _Report) -> None:
    """One feature at a time, since one of them puts the clock forward."""
    timeouts = 0
    for name, feature in features.in_order().items():
        if timeouts >= _MOST_TIMEOUTS:
            finding = Finding("unsettled", "Not tried, as the endpoint keeps timing out.")
        else:
            probe = Probe(target)
            finding = await _try(feature, probe, report)
            timeouts += probe.has_timed_out
        await anyio.to_thread.run_sync(report.add, name, finding)


async def _try(feature: Feature, probe: Probe, report: _Report) -> Finding:
    """Raises `Exit` if the very first request gets no reply, as every other would fail alike."""
    try:
        return await feature(probe)
    except Exception as error:  # an SDK client's middleware or credentials may raise anything
        finding = _explain(error, probe)
        if report.findings or probe.exchanges:
            return finding
        code = CHECK_UNSETTLED if isinstance(error, AllowanceSpent) else code_of(error)
        raise Exit(f"Nothing could be checked. {report.text_of(finding)}", code) from None


def _explain(error: Exception, probe: Probe) -> Finding:
    """The finding for a feature whose run has raised."""
    if isinstance(error, AllowanceSpent):
        advice = " Raise --max-usd." if probe.target.allowance.has_price else ""
        return Finding("unsettled", f"The next request could have gone over the limit.{advice}")
    if isinstance(error, Refused):
        return Finding("unsettled", "The model declined to answer.")
    if isinstance(error, ReplyCutOff) or getattr(error, "limit", None) == "max_rounds":
        return Finding("unsettled", "The model went on for too long, and was stopped.")
    if probe.has_timed_out:
        return Finding(
            "failed",
            f"No whole reply came in {probe.target.timeout:g} s. If it is slow, raise --timeout.",
        )
    if isinstance(error, RequestRejected) and error.status == 401:
        # Of all errors, this one is the likeliest to quote the key, in whatever form.
        return Finding("failed", "The endpoint refused the credentials (401). Check the API key.")
    if isinstance(error, RunError):
        message = str(error).replace(" (attempts: 1)", "")  # the probe makes the retries itself
        if isinstance(error, ModelUnavailable) and error.status in BUSY_STATUSES:
            return Finding("unsettled", "The endpoint was too busy.", message)
        return Finding("failed", f"{type(error).__name__}:", message)
    return Finding("failed", "The client raised", f"{type(error).__name__}: {error}")


def _dollars(amount: float) -> str:
    """Rounded up, so that a bound stays one."""
    text = f"{math.ceil(round(amount * 10_000, 6)) / 10_000:.4f}"
    return f"${text.removesuffix('0').removesuffix('0')}"
