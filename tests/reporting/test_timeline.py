"""trace.json."""

import json
from itertools import pairwise

import pytest

from platoon_like.run.timeline import MAX_EVENTS

SCRIPT = """
    worker = platoon_like.Worker()
    worker.attach({"w": np.ones(3 << 18, "float32")}, validate=lambda _: {"loss": 0})
    for step in range(%d):
        %s
        worker.step()
    worker.finish()
"""


def read(lab):
    events = json.loads((lab.dir / "trace.json").read_text())["traceEvents"]
    rows = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    return rows, [event for event in events if event["ph"] == "X"]


@pytest.mark.slow
def test_each_worker_has_a_row_and_all_share_a_clock(lab):
    lab.run(SCRIPT % (6, "time.sleep(0.02 * worker.rank)"), "--trace", "--tau=2")
    rows, events = read(lab)
    assert sorted(rows.values()) == ["worker 0 (cpu)", "worker 1 (cpu)"]
    assert {"train", "stripe", "validate"} <= {event["name"] for event in events}
    for pid, name in rows.items():
        own = sorted((e for e in events if e["pid"] == pid), key=lambda e: (e["ts"], -e["dur"]))
        steps = [event for event in own if event["name"] == "train"]
        assert len(steps) == 5
        assert all(step["dur"] >= 19_999 for step in steps) or "0" in name
        flat = [event for event in own if event["name"] != "validate"]
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(flat))
    for stripe in range(3):  # its lock admits one worker at a time
        visits = [e for e in events if e["name"] == "stripe" and e["args"]["stripe"] == stripe]
        assert len(visits) >= 6
        visits.sort(key=lambda event: event["ts"])
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(visits))


@pytest.mark.slow
def test_the_quick_worker_waits_under_a_synchronous_rule(lab):
    script = SCRIPT % (4, "time.sleep(0.2 * worker.rank)")
    lab.run(script, "--trace", "--tau=1", sync__rule="local-sgd")
    rows, events = read(lab)
    waits = [e["dur"] for e in events if e["name"] == "wait" and "0" in rows[e["pid"]]]
    assert sum(waits) > 500_000


@pytest.mark.slow
def test_a_long_run_gives_a_bounded_file_and_says_so(lab):
    process = lab.run(SCRIPT % (MAX_EVENTS, "pass"), "--trace", "--tau=1000")
    assert len(read(lab)[1]) == MAX_EVENTS
    assert process.err.count("ends before the run does") == 1


@pytest.mark.slow
def test_a_killed_workers_events_are_kept(lab):
    script = SCRIPT % (9, "step == 4 and os.kill(os.getpid(), signal.SIGKILL)")
    lab.launch(script, "--trace", n=1, run__max_restarts=0).ends(1)
    assert [event["name"] for event in read(lab)[1]].count("train") == 3


@pytest.mark.slow
def test_without_the_flag_nothing_is_written(lab):
    lab.run(SCRIPT % (2, "pass"))
    assert not list(lab.dir.glob("*trace*"))
