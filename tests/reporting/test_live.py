import contextlib
import os
import select
import subprocess
import sys
import termios
from pathlib import Path

import pyte
import pytest
import runs
from lab import TIMEOUT, until
from rich.text import Text

from platoon_like.cli.live import view
from platoon_like.cli.live.pace import Pace
from platoon_like.cli.live.screen import Screen

SCRIPT = """
    worker = platoon_like.Worker()
    worker.attach({"w": np.ones(4)}, validate=lambda _: {"loss": 0.25})
    print("to standard output")
    print("to standard error", file=sys.stderr)
    worker.step(examples=500, loss=1.5)
    while worker.running:
        worker.step(examples=0)
        time.sleep(0.01)
    worker.finish()
"""
RUN = ("run", "train.py", "--run-dir", "run", "-n", "1", "--set=stop.examples=1000")


class Terminal:
    """A pseudo-terminal, and an emulator that shows what a person would see on it."""

    def __init__(self, rows=40, columns=100):
        self._master, self.fd = os.openpty()
        termios.tcsetwinsize(self.fd, (rows, columns))
        self._screen = pyte.HistoryScreen(columns, rows)
        self._stream = pyte.ByteStream(self._screen)

    def start(self, lab, *arguments, **streams):
        command = ["setsid", "--ctty", sys.executable, "-m", "platoon_like", *arguments]
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.fd) | streams
        return subprocess.Popen(command, cwd=lab.folder, env=lab.env | {"TERM": "xterm"}, **streams)

    def press(self, keys):
        os.write(self._master, keys)

    def lines(self):
        """What has scrolled off the top, and then what is in the window."""
        while select.select([self._master], [], [], 0)[0]:
            self._stream.feed(os.read(self._master, 1 << 16))
        gone = ["".join(c.data for c in line.values()) for line in self._screen.history.top]
        return "\n".join(line.rstrip() for line in gone + self._screen.display).strip().splitlines()

    def shows(self, *words):
        def text():
            seen = "\n".join(self.lines())
            return all(word in seen for word in words) and seen

        return until(text)

    def close(self):
        os.close(self._master)
        os.close(self.fd)


def command_of(pid):
    return Path(f"/proc/{pid}/cmdline").read_bytes()


@pytest.fixture
def terminal():
    with contextlib.closing(Terminal()) as terminal:
        yield terminal


def test_a_runs_output_scrolls_above_the_view_which_goes_at_ctrl_c(lab, terminal):
    lab.script(SCRIPT)
    process = terminal.start(lab, *RUN)
    lab.training(1)
    lab.client.valid()
    text = terminal.shows("[0] to standard output", "[0] to standard error", "50%", "loss=1.5")
    assert text.index("[0] to standard error") < text.index("running ")
    terminal.shows("best     loss=0.25 at 500 examples")
    terminal.press(b"\x03")
    terminal.shows("interrupted: SIGINT")
    assert process.wait(TIMEOUT) == 130
    until(lambda: not any("distance" in line for line in terminal.lines()))


def test_there_is_no_view_when_output_is_piped(lab, terminal):
    lab.script(SCRIPT)
    process = terminal.start(lab, *RUN, stdout=subprocess.PIPE)
    lab.training(1)
    assert not [pid for pid in lab.processes() if b"platoon_like.cli.live" in command_of(pid)]
    lab.client.stop()
    assert process.communicate(timeout=TIMEOUT)[0] == b"[0] to standard output\n"
    assert "to standard output" not in terminal.shows("to standard error", "finished (stop)")


@pytest.mark.slow
def test_watching_from_a_terminal_and_from_a_pipe(lab, terminal):
    process = lab.launch(SCRIPT, n=1, stop__examples=1000)
    lab.training(1)
    watcher, piped = (
        terminal.start(lab, "status", "run", "--watch"),
        lab.cli("status", "run", "--watch"),
    )
    terminal.shows("50%", "loss=1.5")
    until(lambda: piped.out)
    lab.client.stop()
    assert watcher.wait(TIMEOUT) == 0
    assert "progress" not in terminal.shows("finished (stop)")
    assert piped.ends().out.startswith("running: 500 examples in ")
    assert "finished (stop)" in piped.out
    assert "\x1b" not in piped.out + process.ends().out + process.err
    lab.cli("status", "run", "--watch", "--json").refuses(2, "does not go with --watch")
    lab.cli("status", "nowhere", "--watch").refuses(2, "there is no run")


def test_the_panel_leaves_no_trace_among_the_lines_that_scroll_by():
    with contextlib.closing(Terminal(rows=8, columns=20)) as terminal:
        screen = Screen(terminal.fd)
        for count in range(30):
            screen.show([b"too wide " * 9] * (count % 7))
            screen.scroll(b"line ")
            screen.scroll(b"%d\n" % count)
            terminal.lines()
        expected = [f"line {count}" for count in range(30)]
        screen.show([b"panel"])
        screen.scroll(b"bar 10%\rbar 20%\r")
        until(lambda: terminal.lines() == [*expected, "bar 20%", "panel"])
        screen.close()
        until(lambda: terminal.lines() == [*expected, "bar 20%"])


def test_the_pace_is_that_of_the_last_half_minute():
    pace = Pace()
    for seconds in range(1, 101):
        examples = min(seconds, 50) * 90 + seconds * 10
        pace.observe(runs.summary(seconds=seconds, examples=examples, progress=examples / 10_000))
    assert pace.examples_a_second == 10
    assert pace.seconds_left == pytest.approx(450)
    pace.observe(runs.summary(seconds=20, examples=2000))  # resumed, from a checkpoint
    assert (pace.examples_a_second, pace.seconds_left) == (100, None)


def plain_panel(summary, columns=80, rows=12):
    pace = Pace()
    pace.observe(summary)
    return [
        Text.from_ansi(line).plain for line in view.panel(summary, pace, columns, rows, "utf-8")
    ]


def test_the_panel_has_each_workers_figures():
    figures = {"sync_seconds": 6, "wait_seconds": 4, "distance": 0.125, "staleness": 3}
    summary = runs.summary(state="running", progress=0.25, workers=[runs.worker(0, **figures)])
    first, progress, *_, last = plain_panel(summary)
    assert first.rstrip() == "running  1,000 examples in 10.0 s, 100 a second"
    assert "25%, 30.0 s left" in progress
    assert " ".join(last.split()) == "0 cpu 100 50% 30% 20% 0% 0.125 3 loss=1"


@pytest.mark.parametrize(("columns", "rows"), [(120, 12), (30, 5), (1, 1)])
def test_the_panel_fits_and_users_words_stay_text(columns, rows):
    metrics = {"[red]\x1b[2J\n:smile:": None}
    workers = [runs.worker(rank, metrics=metrics) for rank in range(64)]
    summary = runs.summary(workers=workers, best={"examples": 1, "metrics": metrics})
    lines = plain_panel(summary, columns, rows)
    assert 0 < len(lines) <= rows
    assert max(map(len, lines)) <= columns
    assert "[red]\\x1b[2J\\n:smile:=nan" in view.line(summary, Pace())
    if columns == 120:
        assert "[red]\\x1b[2J\\n:smile:=nan" in lines[-2]
        assert lines[-1].split() == ["+57", "more"]
