"""Calls that run at once each keep their own timeout."""

from support import Held, contents, scripted

from fanloop.testing import call


async def test_a_short_timeout_holds_beside_a_longer_one_that_began_first():
    patient = Held("patient", timeout=3600)
    hasty = Held("hasty", timeout=0.02)
    hastier = Held("hastier", timeout=0.01)
    timed_out = []

    def watch(event):
        if event.type == "tool_finished" and event.outcome == "timeout":
            timed_out.append(event.name)
            if len(timed_out) == 2:
                patient.release.set()

    tools = [patient.tool, hasty.tool, hastier.tool]
    calls = [call(each.name) for each in tools]
    agent, model = scripted(calls, "Done.", tools=tools, observers=[watch])
    await agent.run("Go.")
    assert sorted(timed_out) == ["hastier", "hasty"]
    assert contents(model.requests[1])[0] == "patient done"
