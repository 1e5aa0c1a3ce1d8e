"""What listeners hear of a call that a crash left without a result."""

from support import contents, scripted

from fanloop import Conversation
from fanloop.testing import call


async def test_the_run_that_closes_a_call_as_unknown_reports_its_end():
    conversation = Conversation()
    at_the_crash = []

    async def pay() -> str:
        at_the_crash.append(Conversation.from_entries(conversation.entries))
        return "paid"

    agent, model = scripted(call("pay"), "Paid.", "Unsure.", tools=[pay])
    await agent.run("Pay.", conversation=conversation)
    events = []
    await agent.run(conversation=at_the_crash[0], on_event=events.append)

    [item] = [item for item in at_the_crash[0].transcript() if item.type == "call"]
    [finished] = [event for event in events if event.type.startswith("tool_")]
    assert (finished.call_id, finished.outcome, item.state) == (item.id, "interrupted", "unknown")
    assert contents(model.requests[-1]) == [finished.content] == [item.content]
    assert len(at_the_crash) == 1
