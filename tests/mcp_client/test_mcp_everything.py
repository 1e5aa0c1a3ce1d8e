"""The published npm package @modelcontextprotocol/server-everything, which .ci/run installs."""

import json
import subprocess
from functools import partial

import pytest
from mcp_support import IGNORE_UNCLOSED_STREAMS, asking, npm_server
from support import scripted
from tool_support import use

from fanloop.testing import call
from fanloop_tools.mcp import Server, ServerError, server_instructions

pytestmark = [pytest.mark.slow, IGNORE_UNCLOSED_STREAMS]

FORM = "all__trigger-elicitation-request"
VISIT = "all__trigger-url-elicitation"
PAGE = "http://127.0.0.1/sign-in"  # only ever shown

# By itself the server would listen on every interface, and not say which free port it got.
ON_LOOPBACK = """
const { prototype } = require("net").Server, { listen } = prototype;
prototype.listen = function () {
    return listen.call(this, 0, "127.0.0.1", () => console.error(this.address().port));
};
import(process.argv[1].replace("index.js", "transports/streamableHttp.js"));
"""


@pytest.fixture(scope="module", params=["stdio", "http"])
def everything(request):
    node, main = npm_server("everything")
    if request.param == "stdio":
        yield partial(Server, "all", command=node, args=[main])
        return
    with subprocess.Popen(
        [node, "-e", ON_LOOPBACK, main], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as process:
        try:
            port = int(process.stderr.readline())
            yield partial(Server, "all", url=f"http://127.0.0.1:{port}/mcp")
        finally:
            process.kill()


def received(told):
    """The answer that reached the server, which ends its result."""
    return json.loads(told.partition("Raw result:")[2])


async def test_by_default_there_are_no_further_tools_and_no_questions(everything):
    async with everything() as plain, everything(resources=True, elicitation=True) as full:
        names = {tool.name for tool in plain.tools}
        added = {tool.name for tool in full.tools} - names
    assert "all__echo" in names
    assert added == {FORM, VISIT, "all_list_resources", "all_read_resource"}


async def test_a_program_gets_instructions_resources_and_prompts(everything):
    async with everything() as server:
        resources = await server.list_resources()
        [document] = await server.read_resource(resources[0].uri)
        text, blob = await server.list_resource_templates()
        [part] = await server.read_resource(blob.uri_template.replace("{resourceId}", "7"))
        prompts = {prompt.name: prompt for prompt in await server.list_prompts()}
        prompt = await server.get_prompt(
            "resource-prompt", {"resourceType": "Text", "resourceId": "3"}
        )
        with pytest.raises(ServerError, match=r"'all'.*not found"):
            await server.read_resource("demo://nothing")
        with pytest.raises(ServerError, match="city"):
            await server.get_prompt("args-prompt")
    assert document.data.startswith("# Everything Server")
    assert part.data.startswith(b"Resource 7") and "text" in text.uri_template
    assert [each.name for each in prompts["args-prompt"].arguments] == ["city", "state"]

    agent, model = scripted("Done.", system=server_instructions([server]))
    await agent.run(prompt.content)
    assert "Server Instructions" in server.instructions
    assert server.instructions.strip() in model.requests[0]["system"][0]["text"]
    assert "Resource 3" in model.requests[0]["messages"][0]["content"][1]["text"]


async def test_the_model_lists_and_reads_resources(everything):
    async with everything(resources=True, only=["echo"]) as server:
        listed, read, missing = await use(
            server.tools,
            call("all_list_resources"),
            call("all_read_resource", uri="demo://resource/dynamic/text/5"),
            call("all_read_resource", uri="demo://nothing"),
        )
    first, *_, last = map(json.loads, listed.splitlines())
    assert "{resourceId}" in first["uriTemplate"] and last["uri"].startswith("demo://")
    assert "Resource 5" in read
    assert missing.startswith("error: ") and "not found" in missing


async def test_a_form_is_checked_and_answered_or_declined(everything):
    async with asking(everything(elicitation=True)) as start:
        asked = start(FORM)
        form = await asked.question()
        assert (form.kind, form.name, form.schema["required"]) == ("question", FORM, ["name"])
        for wrong in [{}, {"name": "Ada", "integer": 101}, {"name": "Ada", "nmae": "Ada"}, "Ada"]:
            with pytest.raises(ValueError, match="cannot take this answer"):
                await asked.conversation.answer(form.id, wrong)
        await asked.conversation.answer(form.id, {"name": "Ada", "birthdate": "1815-02-30"})
        right = {
            "name": "Ada",
            "check": True,
            "number": 2.5,
            "titledMultipleSelectEnum": ["fish-2"],
        }
        await asked.answer(right)
        assert received(await asked.result()) == {"action": "accept", "content": right}

        asked = start(FORM)
        await asked.conversation.deny((await asked.question()).id)
        assert received(await asked.result()) == {"action": "decline"}


async def test_a_form_that_nobody_sees_is_cancelled(everything):
    async with everything(elicitation=True, question_timeout=0.05) as server:
        [told] = await use(server.tools, call(FORM))
    assert received(told) == {"action": "cancel"}


async def test_a_person_is_sent_to_a_url(everything):
    async with asking(everything(elicitation=True)) as start:
        for answer, action in [(True, "accept"), (False, "decline")]:
            asked = start(VISIT, url=PAGE, message="Sign in.")
            visit = await asked.question()
            assert visit.info.startswith("Sign in.") and visit.info.endswith(f"\n{PAGE}")
            await asked.conversation.answer(visit.id, answer)
            assert received(await asked.result()) == {"action": action}

        assert "must be http or https" in await start(VISIT, url="javascript:1").result()

        for answer, told in [(True, "make the call again"), (False, "has not done")]:
            asked = start(VISIT, url=f"{PAGE}?{answer}", errorPath=True)
            await asked.answer(answer)
            assert told in await asked.result()


async def test_overlapping_questions_reach_their_own_conversation_or_none(everything):
    async with asking(everything(elicitation=True)) as start:
        first = start(VISIT, url=f"{PAGE}/1")
        visit = await first.question()
        second = start(VISIT, url=f"{PAGE}/2")
        if "url" in everything.keywords:
            await second.answer(True)
            assert f"{PAGE}/2" in await second.result()
        else:
            assert "cannot tell which of its calls" in await second.result()
        assert first.conversation.pending == [visit]
        await first.conversation.answer(visit.id, True)
        assert f"{PAGE}/1" in await first.result()
