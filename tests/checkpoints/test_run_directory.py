"""A run directory speaks for its own run alone, and outlasts a full disk."""

import errno
import os
import shutil
import threading
from pathlib import Path

import pytest
import runs
from lab import until

from platoon_like import Client, Controller, Error
from platoon_like.controller.dispatch import Dispatcher
from platoon_like.ipc import messages
from platoon_like.run import weights
from platoon_like.run.directory import RunDir
from platoon_like.run.opening import opening

NO_SPACE = os.strerror(errno.ENOSPC)


@pytest.fixture
def serve(tmp_path):
    """Start a controller in a thread. Returns a function that waits for its exit status."""
    threads = []

    def serve(**options):
        controller, status = Controller(tmp_path / "run", workers=1, **options), []
        threads.append(threading.Thread(target=lambda: status.append(controller.serve())))
        threads[-1].start()
        until(RunDir(tmp_path / "run").address)
        return lambda: until(lambda: status)[0]

    yield serve
    Client(tmp_path / "run").stop()
    for thread in threads:
        thread.join()


def test_a_run_that_is_being_resumed_does_not_answer_from_its_old_summary(tmp_path, serve):
    run, answers = runs.write(tmp_path / "run"), []
    asking = threading.Thread(target=lambda: answers.append(Client(run.path).status()["state"]))
    with run.locked():  # as a resume does, while it checks a large checkpoint
        asking.start()
        asking.join(0.2)
        assert not answers
        run.claim(run.read_config())
    serve(resume=True)
    asking.join()
    assert answers == ["starting"]


def test_a_copy_of_a_live_run_does_not_control_the_original(tmp_path, serve):
    serve()
    copy = Client(shutil.copytree(tmp_path / "run", tmp_path / "copy"))
    assert copy.stop()["reason"] == "a copy of a run that was live"
    assert Client(tmp_path / "run").status()["reason"] is None
    with opening(RunDir(tmp_path / "copy"), None, [], resume=True):
        assert Client(tmp_path / "run").status()["state"] == "starting"


def test_a_bug_in_a_handler_fails_the_run_with_its_traceback(tmp_path, serve, monkeypatch):
    monkeypatch.setattr(Dispatcher, "_serve_user", lambda *_: 1 / 0)
    status = serve()
    summary = Client(tmp_path / "run").status()
    assert status() == 1 and "the controller failed: ZeroDivisionError" in summary["reason"]
    assert "Traceback" in RunDir(tmp_path / "run").controller_log.read_text()


@pytest.mark.parametrize("value", [None, [], [[]], "x", -1, 1e999, {"a": 1}, [[0, None]], 2**63])
@pytest.mark.parametrize("key", ["tau", "beta", "user.x", ""])
def test_a_bad_setting_is_refused_and_is_no_bug(sim, key, value):
    with pytest.raises(Error):
        sim.start().send(messages.Set({key: value})).value()


def fill_the_disk(patch):
    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, NO_SPACE)

    patch.setattr(weights.safetensors, "serialize_file", refuse)
    return refuse


def test_a_full_disk_is_named_and_the_run_goes_on_once_there_is_room(sim, monkeypatch):
    sim.start(validation__every=1000)
    with monkeypatch.context() as patch:
        fill_the_disk(patch)
        assert sim.end().state == "failed" and NO_SPACE in sim.summary.reason
    assert sim.start().end().state == "finished"


def test_a_directory_that_a_full_disk_kept_from_starting_can_be_used_again(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fill_the_disk(patch))
        with pytest.raises(Error, match=NO_SPACE), opening(RunDir(tmp_path), None, [], False):
            pass
    with opening(RunDir(tmp_path), None, [], resume=False) as opened:
        assert opened.run.claimed()
