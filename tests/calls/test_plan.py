"""The order of calls: the plan by itself, and groups in a run."""

import anyio
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Held, contents, finish, noting, scripted

from fanloop import tool
from fanloop._calls.plan import Access, Plan
from fanloop.testing import call

accesses = st.builds(Access, st.booleans(), st.sampled_from([None, "a", "b"]))


@settings(max_examples=150)
@given(st.lists(accesses, max_size=10), st.integers(1, 4), st.sets(st.integers(0, 9)), st.randoms())
def test_a_call_starts_once_and_never_before_an_earlier_one_that_it_conflicts_with(
    calls, max_parallel, parked, random
):
    plan = Plan(max_parallel)
    for number, access in enumerate(calls):
        plan.add(number, access)
        if number in parked:
            plan.park(number)

    def is_blocked(number):
        earlier = set(range(number)) - finished
        return any(calls[each].conflicts_with(calls[number]) for each in earlier)

    finished = set()
    while True:
        for number in plan.take():
            assert number not in finished | parked and not is_blocked(number)
        assert len(plan.running) <= max_parallel
        left = set(range(len(calls))) - finished - parked - plan.running
        assert len(plan.running) == max_parallel or all(map(is_blocked, left))
        if not plan.running:
            break
        number = random.choice(sorted(plan.running))
        plan.finish(number)
        finished.add(number)


async def test_a_group_keeps_the_models_order_while_other_tools_overlap_it():
    ran = []
    write = Held("write", exclusive=True, group="disk")
    tools = [
        write.tool,
        noting("read", ran, read_only=True, group="disk"),
        noting("mail", ran),
        noting("insert", ran, exclusive=True, group="database"),
    ]
    agent, _ = scripted([call(each.name) for each in tools], "Done.", tools=tools)
    async with agent.stream("Go.") as run:
        await write.began.wait()
        await anyio.wait_all_tasks_blocked()
        assert ran == ["mail", "insert"]
        write.release.set()
        await finish(run)
    assert ran == ["mail", "insert", "read"]


def delegating(shared, **options):
    """An agent that calls `shared` itself, and through two sub-agents."""
    child, _ = scripted(
        respond=lambda request: "Done." if request["messages"][1:] else call(shared.name),
        tools=[shared],
    )
    calls = [call("helper", task="A"), call("helper", task="B"), call(shared.name)]
    return scripted(calls, "Done.", tools=[child.as_tool("helper", "Helps.", **options), shared])


async def test_sub_agents_take_turns_at_a_group_and_lose_no_edit():
    document = [0]

    @tool(exclusive=True, group="disk")
    async def edit():
        version = document[0]
        await anyio.wait_all_tasks_blocked()
        document[0] = version + 1

    await delegating(edit)[0].run("Go.")
    assert document == [3]


async def test_a_sub_agent_that_holds_a_group_lends_it_to_its_own_calls():
    options = {"exclusive": True, "group": "disk"}
    agent, model = delegating(noting("edit", [], **options), **options)
    await agent.run("Go.")
    assert contents(model.requests[1]) == ["Done.", "Done.", "edit done"]
