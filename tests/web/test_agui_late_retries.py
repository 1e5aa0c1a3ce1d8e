"""A request that arrives again after later ones have changed its thread."""

from ag_ui.core import RunAgentInput
from agui_support import body, user
from support import scripted
from web_support import events_of

from fanloop import Conversation
from fanloop.web import AGUIResponse


async def test_a_late_retry_of_an_edit_takes_nothing_back():
    agent, _ = scripted(respond=lambda _: "Yes.")
    conversation = Conversation()
    first, edit, last = (
        RunAgentInput.model_validate(body(user(text, id="m")) | {"runId": text})
        for text in ("one", "uno", "eins")
    )
    for request in (first, edit, last, edit):
        await events_of(AGUIResponse(agent, request, conversation=conversation))
    assert [item.text for item in conversation.transcript()] == ["eins", "Yes."]
