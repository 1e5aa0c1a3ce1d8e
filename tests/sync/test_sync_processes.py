"""Signals, the exit, forks and gevent, each in a real process."""

import signal

import pytest
from services import empty_schema

from fanloop import Agent
from fanloop.stores import SQLiteStore
from fanloop.sync import SyncStore

pytestmark = pytest.mark.slow
with_and_without_gevent = pytest.mark.parametrize(
    "gevent", [False, True], ids=["threads", "gevent"]
)


@pytest.mark.parametrize("way", ["run", "on_event", "stream"])
def test_ctrl_c_cancels_the_run_and_its_conversation_goes_on(start, way):
    program = start("interrupted", way)
    assert program.line() == "began"
    program.send_signal(signal.SIGINT)
    assert program.finish() == ["cleaned up", "interrupted", "Next."]


@with_and_without_gevent
def test_ctrl_c_that_lands_in_the_event_loop_reaches_the_caller(start, gevent):
    lines = start("interrupted", "midway", gevent=gevent).finish()
    assert lines == ["began", "cleaned up", "interrupted", "Next."]


@pytest.mark.parametrize("way", ["twice", "twice in a stream"])
def test_a_second_ctrl_c_waits_for_no_tool_and_neither_does_the_exit(start, way):
    program = start("interrupted", way)
    for _ in range(2):
        assert program.line() == "still here"
        program.send_signal(signal.SIGINT)
    assert program.finish()[:2] == ["interrupted", "Next."]


@with_and_without_gevent
def test_the_exit_cancels_runs_and_hands_turns_on(start, tmp_path, gevent):
    assert start("exiting", gevent=gevent).finish() == ["cleaned up"]
    # The program's lease was for ten minutes, so it has been given back.
    with SyncStore(SQLiteStore(tmp_path / "store.db")) as store, store.open("chat") as conversation:
        assert "paid while unfinished" in conversation.to_json()


def test_an_exit_handler_can_join_daemon_threads_that_were_calling(start):
    assert start("joining").finish() == ["joined"]


def test_one_connection_serves_call_after_call(front, environment, monkeypatch):
    for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "SSL_CERT_FILE"):
        monkeypatch.setenv(name, environment[name])
    for prompt in ("One.", "Two.", "Three."):
        assert Agent("claude-sonnet-5-6").run_sync(prompt).text == prompt
    assert len(front.connections) == 1


@pytest.fixture(params=["sqlite", "postgres"])
def database(request):
    if request.param == "sqlite":
        yield "store.db"
    else:
        with empty_schema() as dsn:
            yield dsn


@with_and_without_gevent
def test_a_child_starts_afresh_and_leaves_its_parent_unharmed(start, front, database, gevent):
    expected = [
        "Turn of the parent.",
        "Child.",
        "goes on only in the parent process",
        "Make the client after the fork",
        "Turn of the child.",
        "held",
        "released",
        "Parent.",
        "Turn of the survivor.",
        "reconnections 0",
        "Turn of the late child.",
        "A tool's child.",
        "status 0",
    ]
    lines = start("forking", database, gevent=gevent).finish()
    assert len(lines) == len(expected), lines
    assert all(part in line for part, line in zip(expected, lines, strict=True)), lines
    assert len(front.connections) == 5  # one for each of the parent's clients, and three children


def test_no_write_is_lost_when_a_busy_process_forks_and_then_closes_its_file(start):
    assert start("forking_busily").finish() == ["children kept 8", "parent lost 0"]


def test_greenlets_overlap_and_can_be_killed(start):
    assert start("greenlets", gevent=True).finish() == [
        *["{'met'}"] * 2,
        "heard",
        *["cleaned up", "Timeout"],
        *["cleaned up", "GreenletExit"],
        "Next.",
    ]


def test_another_event_loop_in_a_greenlet_disturbs_no_run(start):
    assert start("other_loop", gevent=True).finish() == ["no running event loop", "Still held."]


def test_patching_too_late_is_refused(start):
    [line] = start("patched_late").finish()
    assert "patch_all() first" in line
