"""The scripted model, in a process of its own, over plain HTTP and over TLS.

It prints the variables that lead to it as a line of JSON, and serves until its input closes.
"""

import gc
import json
import sys

import anyio

from fanloop.testing import Reply, ScriptedModel, call

from . import link, scenarios, script, tls_server
from .workloads import DELTA_SIZE, LINK_MBIT, filler


def respond(body):
    messages = body["messages"]
    text = script.prompt_text(messages)
    # A summary repeats the prompt, inside words of the runtime's own.
    prompt, _ = json.JSONDecoder().raw_decode(text, text.index("{"))
    if "scenario" in prompt:
        return scenarios.respond(body, prompt)
    if "report" in prompt:
        return Reply(json.dumps(script.report(prompt["report"])), delta_size=sys.maxsize)
    conversation = script.conversation_for(prompt)
    if not body.get("stream") or len(messages) != 2 * conversation.requests + 1:
        raise ValueError(
            f"request {conversation.requests + 1} does not stream, or has {len(messages)} messages"
        )
    shape = conversation.shape
    return Reply(
        filler(shape.text_deltas * DELTA_SIZE),
        *(call(name, **input) for name, input in conversation.reply_to(messages[-1])),
        first_token=shape.first_token,
        delta_delay=shape.delta_delay,
        delta_size=DELTA_SIZE,
        # Otherwise the largest workloads would set off a contender's compaction, which is another job.
        usage={"input_tokens": 1000},
    )


async def main():
    model = ScriptedModel(respond=respond, record=False, strict="--strict" in sys.argv)
    async with (
        model.serve() as url,
        tls_server.serve() as (tls_url, authority),
        link.serve(tls_url, mbit=LINK_MBIT) as link_url,
    ):
        variables = {
            "ANTHROPIC_BASE_URL": url,
            "BENCHMARK_PLAIN_URL": url,
            "BENCHMARK_TLS_URL": tls_url,
            "BENCHMARK_LINK_URL": link_url,
            "BENCHMARK_AUTHORITY": authority,
        }
        print(json.dumps(variables), flush=True)
        await anyio.to_thread.run_sync(sys.stdin.read)


if __name__ == "__main__":
    gc.freeze()
    gc.set_threshold(200_000)  # A collection in the server would count as the contender's latency.
    anyio.run(main, backend_options={"use_uvloop": True})
