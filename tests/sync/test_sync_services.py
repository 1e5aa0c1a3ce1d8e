"""`SyncStore` and `SyncRuns`, on both databases."""

import contextvars
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import anyio
import pytest
from services import address, store_maker
from support import contents, scripted

from fanloop import Agent, Context, ConversationBusy, Run, StoreError, sync, tool
from fanloop.runs import Runs
from fanloop.stores import SQLiteStore, Store
from fanloop.sync import SyncRun, SyncRuns, SyncStore
from fanloop.testing import call


@pytest.fixture(params=["sqlite", "postgres"])
def new_store(request, tmp_path):
    with store_maker(request.param, tmp_path) as maker:
        yield maker


@pytest.mark.parametrize(
    ("face", "original", "left_out"),
    [(SyncRun, Run, {"buffered"}), (SyncStore, Store, {"turns"}), (SyncRuns, Runs, set())],
)
def test_each_method_has_its_sync_form(face, original, left_out):
    for name in {name for name in dir(original) if not name.startswith("_")} - left_out:
        method = getattr(face, name)
        if callable(method):
            theirs = inspect.signature(getattr(original, name)).parameters
            assert inspect.signature(method).parameters == theirs


@pytest.mark.parametrize("name", ["run", "stream"])
def test_an_agents_sync_methods_take_the_same_arguments(name):
    ours = inspect.signature(getattr(Agent, f"{name}_sync")).parameters
    assert ours == inspect.signature(getattr(Agent, name)).parameters


def test_a_stored_conversation_is_run_listed_and_read(new_store):
    agent, _ = scripted("One.", "Two.")
    with SyncStore(new_store()) as store:
        for _ in range(2):
            with store.open("chat") as conversation:
                agent.run_sync("Go", conversation=conversation)
                with pytest.raises(ConversationBusy), store.open("chat"):
                    pass
        assert [each.id for each in store.list(status="answered")] == ["chat"]
        assert store.summary("chat").status == "answered"
        assert len(store.read("chat").messages) == 4
        with pytest.raises(KeyError):
            store.read("other")


def test_an_exception_in_the_block_gives_the_conversation_back(new_store):
    with SyncStore(new_store()) as store:
        for error in (KeyError, KeyboardInterrupt, KeyError):
            with pytest.raises(error), store.open("chat"):
                raise error


def test_a_caller_starts_watches_and_decides_the_turn_of_a_worker(new_store):
    @tool(approval=True)
    def pay() -> str:
        return "paid"

    @tool(idempotent=True)
    async def ask(ctx: Context[None]) -> str:
        return await ctx.ask("Which?")

    agent, model = scripted([call("pay"), call("pay"), call("ask")], "Done.", tools=[pay, ask])
    with SyncRuns(Runs(new_store(), None)) as caller, SyncRuns(Runs(new_store(), agent)):
        caller.start("chat", "Go")
        cursor, last = list(caller.watch("chat"))[-1]
        assert last.outcome == "paused"
        first, second, question = caller.read("chat").pending
        caller.send("chat", "Hurry.")
        caller.approve("chat", first.id)
        caller.deny("chat", second.id, "Once is enough.")
        caller.answer("chat", question.id, "That one.")
        assert caller.wait("chat").status == "answered"
        assert list(caller.watch("chat", after=cursor))[-1][1].outcome == "answered"
    paid, denied, answer = contents(model.requests[-1])
    assert (paid, answer) == ("paid", "That one.")
    assert "Once is enough." in denied


def test_leaving_a_watch_leaves_the_turn_and_cancel_ends_it(new_store):
    agent, _ = scripted(call("pay"), tools=[tool(lambda: None, name="pay", approval=True)])
    with SyncRuns(Runs(new_store(), agent)) as runs:
        runs.start("chat", "Go")
        for _ in runs.watch("chat"):
            break
        assert runs.wait("chat").status == "paused"
        runs.cancel("chat")
        assert runs.read("chat").status == "cancelled"
        with pytest.raises(KeyError):
            next(runs.watch("other"))


def test_globals_open_at_their_first_use_and_share_their_store(new_store):
    user = contextvars.ContextVar("user", default="nobody")

    def look() -> str:
        return f"{user.get()} {len(store.list()) > 0}"

    def respond(request):
        return contents(request)[0] if request["messages"][1:] else call("look")

    def view(id):
        user.set(id)
        runs.start(id, "Go")
        return runs.wait(id).messages[-1]["content"][0]["text"]

    shared = new_store()
    store = SyncStore(shared)
    runs = SyncRuns(Runs(shared, scripted(respond=respond, tools=[look])[0]))
    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(view, "abcdefgh")) == {"nobody True"}
    with store.open("a") as conversation:
        runs.close()
        scripted("Still open.")[0].run_sync("Go", conversation=conversation)
    store.close()
    with pytest.raises(StoreError, match="not open"):
        _ = shared.turns
    with store:
        assert len(store.list()) == 8


def test_a_tool_can_call_the_worker_that_waits_for_it_to_close(new_store):
    began = threading.Semaphore(0)
    is_closing = threading.Event()

    @tool(read_only=True)
    async def look() -> None:
        began.release()
        try:
            await anyio.sleep_forever()
        finally:
            is_closing.set()

    def pay() -> str:
        began.release()
        is_closing.wait(20)
        return f"paid while {runs.read('pay').status}"

    def respond(request):
        return call(request["messages"][0]["content"][0]["text"])

    shared = new_store()
    runs = SyncRuns(Runs(shared, scripted(respond=respond, tools=[look, pay])[0], grace=5))
    for name in ("look", "pay"):
        runs.start(name, name)
        assert began.acquire(timeout=20)
    runs.close()
    with pytest.raises(StoreError, match="not open"):
        _ = shared.turns
    with SyncStore(shared) as store:
        assert "paid while unfinished" in store.read("pay").to_json()


def test_the_last_of_overlapping_blocks_closes_the_store(new_store):
    shared = new_store()
    store = SyncStore(shared)
    with store, store.open("chat") as conversation:
        with store:
            store.list()
        assert scripted("Hi.")[0].run_sync("Go", conversation=conversation).text == "Hi."
    with pytest.raises(StoreError, match="not open"):
        _ = shared.turns


def test_a_subagent_has_a_stored_conversation_only_on_the_shared_event_loop(new_store):
    def ask() -> str:
        with store.open("inner") as conversation:
            try:
                return scripted("Hi.")[0].run_sync("Go", conversation=conversation).text
            except StoreError as error:
                return str(error)

    agent, model = scripted(*[call("ask"), "Done."] * 2, tools=[ask])
    with SyncStore(new_store()) as store:
        anyio.run(agent.run, "Go")
        assert "a sub-agent is on its parent's" in contents(model.requests[-1])[0]
        assert store.list() == []
        agent.run_sync("Go")
        assert contents(model.requests[-1]) == ["Hi."]
        assert len(store.read("inner").messages) == 2


@pytest.mark.slow
def test_temporals_runs_has_the_same_sync_form(new_store):
    from temporalio.client import Client

    from fanloop import temporal

    client = sync.call(Client.connect, address("FANLOOP_TEST_TEMPORAL"))
    with SyncRuns(temporal.Runs(client, new_store(), uuid4().hex, scripted("Hi.")[0])) as runs:
        id = uuid4().hex
        runs.start(id, "Go")
        assert list(runs.watch(id))[-1][1].outcome == "answered"


def test_a_store_that_could_not_open_is_tried_again(tmp_path):
    store = SyncStore(SQLiteStore(tmp_path / "later" / "store.db"))
    with pytest.raises(StoreError, match="could not be opened"):
        store.list()
    (tmp_path / "later").mkdir()
    with store:
        assert store.list() == []


def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match="SQLiteStore"):
        SyncStore("store.db")
    with pytest.raises(TypeError, match=r"Runs\(store, agent\)"):
        SyncRuns(SQLiteStore(":memory:"))
