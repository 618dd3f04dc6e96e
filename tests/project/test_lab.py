"""The checks that every other test relies on can themselves fail."""

import pytest
from lab import Lab


def test_an_assertion_in_a_worker_fails_the_test_though_a_restart_saves_the_run(tmp_path):
    lab = Lab(tmp_path)
    script = """
    worker = platoon_like.Worker()
    worker.attach({"w": np.zeros(1)})
    worker.step()
    if not marked("once"):
        mark("once")
        assert worker.rank == 7, "no such rank"
    worker.finish()
    """
    lab.run(script, n=1)
    assert lab.summary["state"] == "finished"
    with pytest.raises(AssertionError, match="no such rank"):
        lab.close()
