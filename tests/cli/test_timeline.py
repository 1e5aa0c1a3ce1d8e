"""`fanloop timeline`."""

import re
from pathlib import Path
from xml.etree import ElementTree

from cli_support import DEFUSED, HOSTILE, assert_inert, fanloop

from fanloop import Usage
from fanloop.events import (
    CacheMissed,
    CacheRefreshed,
    CallTiming,
    RoundFinished,
    SubagentEvent,
    TextDelta,
    ToolBackgrounded,
    ToolStarted,
)


def round_of(*calls, run_id="run_a"):
    """Its reply streams from second 1 to 2. A call is a name, start, queue wait and duration."""
    timings = tuple(CallTiming(f"id_{name}", name, "ok", *times) for name, *times in calls)
    end = max([2, *(call.start + call.duration for call in timings)])
    return RoundFinished(run_id, 0, 1, 0, "tool_use", end, 1, 1, end - 2, timings, Usage())


def lines_of(*events):
    return "".join(event.to_json() + "\n" for event in events)


def test_the_timeline_draws_to_scale_and_names_the_call_that_held_each_round_up(monkeypatch):
    monkeypatch.setenv("COLUMNS", "54")
    events = lines_of(
        round_of(("early", 1, 0, 2), ("late", 2.5, 0.5, 1.5)),
        TextDelta("run_a", 1, 1, 0, "ignored"),
        round_of(("slow", 2, 0, 5), ("behind", 7, 5, 0.1)),
        round_of(("quick", 2, 0, 0.2), ("starved", 7, 5, 0.1)),
        round_of(("done", 1, 0, 0.5)),
        SubagentEvent("run_a", 2, 1, 0, "id_parent", round_of((HOSTILE, 2, 0, 1), run_id="run_b")),
    )
    code, out, err = fanloop("timeline", "-", stdin=events.encode())
    assert (code, err) == (0, "")
    assert out.splitlines()[3:6] == [
        "  model      ·····═════             2.00 s",
        "  early           ■■■■■■■■■■        2.00 s",
        "  late                 ···■■■■■■■   1.50 s",
    ]
    assert re.findall(r"held up by (.*): ", out) == ["late", "slow", "starved", DEFUSED]
    assert "no call held it up" in out and "Round 1 of the sub-agent in id_parent" in out
    assert_inert(out)


def test_the_timeline_gives_percentiles_by_tool_and_a_self_contained_picture():
    rounds = [
        round_of(("fetch", 2, 0.02, number / 1000), ("<b>&", 1, 0, 0.5))
        for number in range(200, 0, -1)
    ]
    Path("many").write_text(lines_of(*rounds))
    Path("one").write_text(lines_of(rounds[0]))
    _, out, _ = fanloop("timeline", "many", "--summary")
    picture = fanloop("timeline", "one", "--svg", "one.svg")
    assert " ".join(out.splitlines()[-1].split()) == "fetch 200 0 100 ms 198 ms 20 ms 200"
    assert picture == (0, "", "")
    assert "<b>&" in "".join(ElementTree.parse("one.svg").getroot().itertext())
    assert Path("one.svg").read_text().count("://") == 1  # the namespace


def test_the_timeline_reads_files_as_they_are_saved_or_says_why_not():
    good = lines_of(round_of(("fetch", 2, 0, 1)))
    files = {
        "clean": (good * 2).encode(),
        "windows": (good + "\n").replace("\n", "\r\n").encode("utf-8-sig") * 2,
        "cut": (good * 3)[:-20].encode(),
        "utf16": good.encode("utf-16"),
        "empty": b"",
        "log": f"{good}WARNING\n{good}".encode(),
        "array": f"[{good.strip()}]\n".encode(),
        "field": good.replace('"duration":3', '"duration":"3"').encode(),
    }
    for name, data in files.items():
        Path(name).write_bytes(data)
    clean, windows, cut, *bad = (fanloop("timeline", name) for name in files)
    assert clean == windows and clean[1].count("Round 1") == 2
    assert cut[:2] == clean[:2] and "line 3 is cut short" in cut[2]
    for (code, out, err), cause in zip(
        bad, ["UTF-8", "no round_finished", "line 2", "line 1", "$.duration"], strict=True
    ):
        assert (code, out, err.count("\n")) == (2, "", 1) and cause in err


def test_a_background_call_is_drawn_in_each_round_that_it_runs_in(monkeypatch):
    def round_ending(time, *calls):
        return RoundFinished("run", 0, 1, time, "tool_use", 4, 1, 1, 2, calls, Usage())

    monkeypatch.setenv("COLUMNS", "54")
    events = lines_of(
        ToolStarted("run", 0, 1, 102, "id_tests", "tests", {}),
        ToolBackgrounded("run", 0, 1, 104, "id_tests", "tests"),
        round_ending(104),
        round_ending(108, CallTiming("id_edit", "edit", "paused", 2, 0, 2)),
        round_ending(112, CallTiming("id_tests", "tests", "ok", -6, 0, 10)),
    )
    code, out, _ = fanloop("timeline", "-", stdin=events.encode())
    assert code == 0
    assert [line for line in out.splitlines() if line.startswith("  tests")] == [
        "  tests                ■■■■■■■■■>   2.00 s so far",
        "  tests      <■■■■■■■■■■■■■■■■■■>   6.00 s so far",
        "  tests      <■■■■■■■■■■■■■■■■■■■  10.00 s",
    ]
    assert re.findall(r"held up by (.*): ", out) == ["tests", "edit", "tests"]
    assert re.search(r"^edit +1 +0 ", out, re.M)


def test_the_timeline_draws_the_queue_apart_and_names_a_cache_miss(monkeypatch):
    monkeypatch.setenv("COLUMNS", "54")
    calls = (CallTiming("id", "early", "ok", 3, 0, 0.5),)
    events = lines_of(
        CacheRefreshed("run_a", 0, 1, 0, "model", Usage(), 1, 0.01),
        CacheMissed("run_a", 1, 1, 0, "model_changed", 8000, 0.0276),
        RoundFinished("run_a", 2, 1, 0, "tool_use", 4, 1, 1, 0, calls, Usage(), queued=2),
        round_of(),
    )
    _, out, _ = fanloop("timeline", "-", stdin=events.encode())
    miss = "cache miss (model changed): 8,000 tokens paid for again, $0.0276 more"
    assert out.splitlines()[3:8] == [
        "  queued     ··········             2.00 s",
        "  model                ·····═════   2.00 s",
        "  early                     ■■■     500 ms",
        "  no call held it up after the reply",
        f"  {miss}",
    ]
    assert out.count("Round 1") == 2
    summary = f"queued in 1 of 2 rounds: 2.00 s in all, and 2.00 s at most {miss}"
    assert " ".join(out.split()).endswith(summary)


def test_the_timeline_reads_rounds_that_have_no_time_in_the_queue():
    line = lines_of(round_of())
    older = line.replace('"queued":0,', "").replace(',"queued":0', "")
    assert "queued" not in older
    assert fanloop("timeline", "-", stdin=older.encode()) == fanloop(
        "timeline", "-", stdin=line.encode()
    )
