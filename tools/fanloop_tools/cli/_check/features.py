"""One function for each feature, which tries it and judges the evidence.

The model is asked to repeat a code that it could not guess. If it does not, the server's count of
input tokens tells a model that ignored something from an endpoint that lost it.
"""

import random
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle, islice, pairwise
from typing import Literal, NamedTuple

from fanloop import (
    ContextOverflow,
    Conversation,
    InvalidOutput,
    ModelRequest,
    ReplyCutOff,
    RequestRejected,
    Tool,
    tool,
)
from fanloop.lowlevel import is_on_thread, known_rate_limits

from .allowance import input_tokens
from .probe import Exchange, Probe, Refresh

Verdict = Literal["works", "does without", "failed", "unsettled"]

# Each word is one token or more on any model, and four bytes with its space.
_SENTENCE = "the old man and his dog sat out all day and saw the sun set"
_PADDING = 120  # words in a result, so that the count of input shows whether it has arrived
_PREFIX = 1200  # words; fanloop refreshes 1,024 tokens or more, and most models cache as few
_LONG_PREFIX = 4200
_NEEDS_A_LONG_PREFIX = re.compile(r"opus-4-[5-7]|haiku-[34]|3-5-haiku|mythos-preview")
_LEAST_TOOL_TOKENS = 20
_MOST = 0.9  # of a prefix, since some servers cache in whole blocks
_SAY_OK = "Reply with only the word OK."


class Finding(NamedTuple):
    """`detail` is our own text. `quote` is the server's, and so may hold a secret."""

    verdict: Verdict
    detail: str
    quote: str = ""


Feature = Callable[[Probe], Awaitable[Finding]]


async def replies(probe: Probe) -> Finding:
    with suppress(ReplyCutOff):
        await probe.agent().run(_SAY_OK)
    reply = probe.last.reply
    if not reply.content:
        return Finding("failed", "The reply was empty.")
    if not (input_tokens(reply.usage) and reply.usage.output_tokens):
        return Finding(
            "does without",
            "The reply came without its token counts. Runs go on, but their usage and cost read "
            "too low, so a budget in tokens or dollars will not hold.",
        )
    seconds = probe.attempts[-1].duration
    return Finding("works", f"A reply came in {seconds:.1f} s, with its token counts.")


async def limit_headers(probe: Probe) -> Finding:
    limits = await known_rate_limits(probe.target.client, probe.target.model)
    if not limits:
        return Finding(
            "does without",
            "No anthropic-ratelimit header came. At a rate limit, fanloop probes for the rate, so "
            "about a sixth of the requests are rejected and sent again.",
        )
    named = ", ".join(f"{limit:,} {name.replace('_', ' ')}" for name, limit in limits.items())
    return Finding("works", f"fanloop has read these limits for a minute: {named}.")


async def tool_rounds(probe: Probe) -> Finding:
    lockers = _Lockers()
    prompt = "Look up the codes of lockers 1 and 2. Then tell me the codes."
    result = await probe.agent(tools=[lockers.tool()]).run(prompt)
    first = probe.exchanges[0]
    calls = [block for block in first.reply.content if block["type"] == "tool_use"]
    if not calls:
        return await _why_no_call(probe, prompt)
    if not lockers.codes:
        if all(isinstance(call["input"], str) or not call["input"] for call in calls):
            return Finding("failed", "The calls came with input that was empty or broken.")
        return Finding("unsettled", "Calls came, but the model made them wrongly.")
    if not lockers.are_all_in(result.text):
        return _why_no_code(probe, "the result")
    made = f"{len(calls)} calls in one reply" if len(calls) > 1 else "a call"
    return Finding("works", f"The model made {made}, and answered with what the tool returned.")


async def thinking(probe: Probe) -> Finding:
    """Older models take `enabled`, and newer ones only `adaptive`.

    Under `adaptive` a model does not think about what it knows by heart, so the prompt takes work.
    """
    prompt = (
        "My locker's number is the remainder when 4817 times 2963 is divided by 97. Think it "
        "through carefully, but write nothing before you look up its code. Then tell me the code."
    )
    accepted = []
    for setting in ({"type": "adaptive"}, {"type": "enabled", "budget_tokens": 1024}):
        start = len(probe.exchanges)
        agent = probe.agent(
            tools=[_Lockers().tool()], max_tokens=1100, params={"thinking": setting}
        )
        try:
            await agent.run(prompt)
        except RequestRejected as error:
            if error.status not in (400, 422) or len(probe.exchanges) > start:
                raise
            continue
        accepted.append(setting["type"])
        if any(_thoughts(each.reply.content) for each in probe.exchanges[start:]):
            return _judge_thoughts(probe, probe.exchanges[start:], str(setting["type"]))
    if not accepted:
        detail = "Both types are refused, so an agent that asks for it raises RequestRejected."
        return Finding("failed", detail, str(probe.rejections[0]))
    if "enabled" not in accepted:
        return Finding("unsettled", "The endpoint reads the setting, but the model did not think.")
    return Finding(
        "does without",
        "The setting is accepted, but no thinking comes back. Runs go on with none to show.",
    )


async def typed_output(probe: Probe) -> Finding:
    """The prompt does not mention JSON or the fields, so only the format can have brought them."""
    try:
        await probe.agent(output=_Product, repairs=2).run("What is 6 times 7?")
    except InvalidOutput:
        return Finding(
            "failed",
            "The endpoint ignores the format, and two repairs did not bring a valid answer. "
            "An agent with an output type can raise InvalidOutput.",
        )
    if probe.exchanges[0].reply.stop_reason != "end_turn" and len(probe.exchanges) > 1:
        return Finding("unsettled", "The model's first answer was cut short.")
    if len(probe.exchanges) > 1:
        return Finding(
            "does without",
            "The endpoint ignores the format. fanloop validates the answer itself and asks for a "
            "repair, which costs a request or two more and can end in InvalidOutput.",
        )
    return Finding("works", "The first answer fitted a schema that the prompt did not mention.")


async def background_calls(probe: Probe) -> Finding:
    lockers = _Lockers()

    async def outlast_the_round() -> None:
        # A `wait` in the same reply holds the round for this call, so no next reply would come.
        is_awaited = any(block.get("name") == "wait" for block in probe.last.reply.content)
        if _declares_wait(probe.last.request) and not (lockers.codes or is_awaited):
            await probe.next_reply()

    agent = probe.agent(tools=[lockers.tool(before=outlast_the_round, background_after=0)])
    prompt = "Look up the code of locker 1, once. When you have the code, tell me it."
    result = await agent.run(prompt)
    if not _declares_wait(probe.last.request):
        return Finding(
            "does without",
            "The endpoint refuses async tools. A slow call holds its round, as if it had no "
            "background_after, and finding that out takes a rejected request now and then.",
            str(probe.rejections[0]),
        )
    if not lockers.codes:
        return Finding("unsettled", "The model did not call the tool, so nothing ran.")
    if not _has_late_result(probe.last.request):
        return Finding("unsettled", "The model waited for its call at once, so no result was late.")
    if not lockers.are_all_in(result.text):
        return _why_no_code(probe, "the late result")
    return Finding("works", "The model replied while a call ran, and then used its late result.")


async def threads(probe: Probe) -> Finding:
    code = _new_code()
    prompt = f"Padding: {_filler(_PADDING)}\nMy locker's code is {code}. {_SAY_OK}"
    agent = probe.agent(thread=True)
    conversation = Conversation()
    await agent.run(prompt, conversation=conversation)
    result = await agent.run("What is my locker's code?", conversation=conversation)
    if not is_on_thread(conversation):
        cause = "No thread was continued"
        if any(each.error == RequestRejected.__name__ for each in probe.attempts):
            cause = "The endpoint refuses threads, which wastes a request in each conversation"
        elif sum(each.error is None for each in probe.attempts) > len(probe.exchanges):
            cause = "The endpoint ignores threads, which wastes a paid reply in each conversation"
        return Finding(
            "does without",
            f"{cause}. Under thread=True, fanloop sends the whole history, as it does by default.",
        )
    if code not in result.text:
        detail = "The server counted the thread's history, but the model did not repeat its code."
        return Finding("unsettled", detail)
    return Finding("works", "Given only the new message, the model knew an earlier code.")


class CacheTrial:
    """Owns a conversation with a long first message, which two features share."""

    def __init__(self) -> None:
        self._conversation = Conversation()
        self._finding: Finding | None = None

    async def reading(self, probe: Probe) -> Finding:
        model = probe.target.model
        self._finding = await self._read(
            probe, _LONG_PREFIX if _NEEDS_A_LONG_PREFIX.search(model) else _PREFIX
        )
        # A gateway's own name may stand for a model that needs the long prefix.
        if self._finding.verdict == "does without" and not probe.target.allowance.has_price:
            with suppress(ContextOverflow):
                self._finding = await self._read(probe, _LONG_PREFIX)
        return self._finding

    async def keeping_warm(self, probe: Probe) -> Finding:
        if self._finding and self._finding.verdict == "does without":
            return Finding("does without", "With no cache to keep warm, no refresh is sent.")
        if not (self._finding and self._finding.verdict == "works"):
            return Finding("unsettled", "It needs a cache that has been seen to work.")
        refreshes: list[Refresh | None] = []

        async def hold_the_run(answer: str) -> None:
            if _in_cache(probe.last) >= _PREFIX * _MOST:
                refreshes.append(await probe.refresh(self._conversation))

        await probe.agent(validate=hold_the_run).run(_SAY_OK, conversation=self._conversation)
        if not refreshes:
            return Finding("unsettled", "The history had left the cache before the refresh.")
        return _judge_refresh(refreshes[0], cached=_in_cache(probe.last))

    async def _read(self, probe: Probe, words: int) -> Finding:
        self._conversation = Conversation()

        async def say(prompt: str) -> Exchange:
            with suppress(ReplyCutOff):
                await probe.agent().run(prompt, conversation=self._conversation)
            return probe.last

        # With a new code at its start, no earlier check has left this in the cache.
        first = await say(f"Cache test {_new_code()}. Padding: {_filler(words)}\n{_SAY_OK}")
        later = await say(_SAY_OK)
        if _read_from_cache(later) < words * _MOST <= _in_cache(first):
            later = await say(_SAY_OK)  # a single miss can happen on any server
        read = _read_from_cache(later)
        if read >= words * _MOST:
            total = input_tokens(later.reply.usage)
            return Finding("works", f"A later request read {read:,} of its {total:,} tokens.")
        if _in_cache(first) >= words * _MOST:
            return Finding(
                "failed",
                "The history is written to the cache each time and never read, which costs more "
                'than no cache. Turn it off with params={"cache_control": None}.',
            )
        return Finding(
            "does without",
            f"The usage shows no cache for {input_tokens(first.reply.usage):,} tokens. Each "
            "request counts its whole history at the full price.",
        )


def in_order() -> dict[str, Feature]:
    """The features by name. Those with large requests come early, while those still fit."""
    cache = CacheTrial()
    return {
        "replies": replies,
        "limit headers": limit_headers,
        "cache": cache.reading,
        "keeping it warm": cache.keeping_warm,
        "tool rounds": tool_rounds,
        "threads": threads,
        "thinking": thinking,
        "background calls": background_calls,
        "typed output": typed_output,
    }


@dataclass
class _Product:
    first_factor: int
    second_factor: int
    product: int


class _Lockers:
    """Owns the codes that its tool has given out."""

    def __init__(self) -> None:
        self.codes: dict[int, str] = {}

    def tool(
        self,
        before: Callable[[], Awaitable[None]] | None = None,
        background_after: float | None = None,
    ) -> Tool[None]:
        async def look_up(locker: int) -> str:
            """Look up the code of a locker."""
            if before:
                await before()
            code = self.codes.setdefault(locker, _new_code())
            return f"Padding: {_filler(_PADDING)}\nThe code is {code}."

        return tool(look_up, background_after=background_after)

    def are_all_in(self, text: str) -> bool:
        return all(code in text for code in self.codes.values())


async def _why_no_call(probe: Probe, prompt: str) -> Finding:
    """The same prompt without the tool must count fewer tokens."""
    first = probe.exchanges[0].reply
    if first.stop_reason == "tool_use":
        return Finding("failed", "The reply stopped for a call, but held none.")
    with suppress(ReplyCutOff):
        await probe.agent(max_tokens=16).run(prompt)
    with_tools = input_tokens(first.usage)
    without = input_tokens(probe.last.reply.usage)
    if not without:
        return Finding("unsettled", "No call came, and no count shows whether the tool arrived.")
    if with_tools - without < _LEAST_TOOL_TOKENS:
        return Finding("failed", "The endpoint drops tools: it did not count their tokens.")
    return Finding("unsettled", "The tool reached the model, which did not call it.")


def _why_no_code(probe: Probe, what: str) -> Finding:
    """The request that first holds a result must count its padding."""
    for before, after in pairwise(probe.exchanges):
        if "The code is" in str(after.request.messages[len(before.request.messages) :]):
            counted = input_tokens(after.reply.usage)
            if not counted:
                break
            if counted - input_tokens(before.reply.usage) < _PADDING:
                return Finding("failed", f"The endpoint drops {what}: it did not count its tokens.")
            return Finding("unsettled", f"The model was given {what}, but did not repeat its code.")
    return Finding("unsettled", f"The answer lacks the code, and no count shows if {what} arrived.")


def _judge_thoughts(probe: Probe, exchanges: list[Exchange], kind: str) -> Finding:
    if not any(_thoughts(each.reply.content) for each in exchanges[:-1]):
        return Finding("unsettled", "The model thought, but not before a call, so none went back.")
    if any(_thoughts(message["content"]) for message in exchanges[-1].request.messages):
        return Finding("works", f"Thinking of the type {kind} came, and was accepted back.")
    return Finding(
        "does without",
        "The endpoint refuses its own thinking. fanloop asks again without it, which costs a "
        "rejected request, the model's earlier reasoning and the cached history.",
        "".join(map(str, probe.rejections[-1:])),
    )


def _judge_refresh(refresh: Refresh | None, *, cached: int) -> Finding:
    cost = "After a call of over five minutes, the history may be paid for again."
    if refresh is None:
        return Finding("failed", f"No refresh was answered in time. {cost}")
    if refresh.error == RequestRejected.__name__:
        return Finding("does without", f"The endpoint refuses max_tokens 0. {cost}")
    if refresh.was_too_busy:
        return Finding("unsettled", f"The endpoint was too busy for a refresh ({refresh.error}).")
    if refresh.error:
        return Finding("failed", f"The refresh failed ({refresh.error}). {cost}")
    read = refresh.usage.cache_read_input_tokens
    if read < cached * _MOST:
        return Finding("failed", f"The refresh was paid for, but missed the cache. {cost}")
    if refresh.usage.output_tokens > 1:
        return Finding(
            "failed", "The endpoint ignores max_tokens 0, so a refresh pays for a reply."
        )
    return Finding("works", f"A refresh read {read:,} tokens from the cache, and drew no reply.")


def _thoughts(content: object) -> bool:
    blocks = content if isinstance(content, list) else []
    return any(block["type"] in ("thinking", "redacted_thinking") for block in blocks)


def _declares_wait(request: ModelRequest) -> bool:
    return any(each.get("name") == "wait" for each in request.tools)


def _has_late_result(request: ModelRequest) -> bool:
    blocks = (block for message in request.messages for block in message["content"])
    return any(block.get("status") == "completed" for block in blocks)


def _read_from_cache(exchange: Exchange) -> int:
    return exchange.reply.usage.cache_read_input_tokens


def _in_cache(exchange: Exchange) -> int:
    return _read_from_cache(exchange) + exchange.reply.usage.cache_creation_input_tokens


def _new_code() -> str:
    return f"K{random.randrange(10_000, 100_000)}"


def _filler(words: int) -> str:
    return " ".join(islice(cycle(_SENTENCE.split()), words))
