"""The files of a DDP script's run, written from what this machine's ranks report."""

import contextlib
import os
import time
from typing import Any

from msgspec.structs import replace

from platoon_like.config.schema import Config
from platoon_like.config.settings import Settings
from platoon_like.controller.reporting import reporter
from platoon_like.errors import Error
from platoon_like.ipc.messages import Incident, RankStatus
from platoon_like.run import events
from platoon_like.run.directory import RunDir
from platoon_like.run.log import Log
from platoon_like.run.summary import State, StepSeconds, Summary, WorkerSummary


class Record:
    def __init__(self, run: RunDir, config: Config) -> None:
        self._run, self._log, self._summary = run, Log(run), run.read_summary()
        self._ranks: dict[int, RankStatus] = {}
        self._restarts: dict[int, int] = {}
        self._earlier_examples, self._began = 0, time.monotonic()
        self._summary_at = self._progress_at = 0.0
        self._log.event(events.Start(os.getpid(), config.run.devices, self._summary.sync, False, 0))
        self._tensorboard = None
        if config.run.tensorboard:
            from platoon_like.controller.reporting.tensorboard import TensorBoard  # needs the extra

            self._tensorboard = TensorBoard(run.path / "tensorboard", 0)

    @property
    def first(self) -> RankStatus | None:
        """The latest report of this machine's first rank."""
        return self._ranks[min(self._ranks)] if self._ranks else None

    def take(self, status: RankStatus) -> None:
        if not self._ranks:
            self._began = time.monotonic() - status.seconds
            self._summary = replace(self._summary, state="running")
        before, self._ranks[status.rank] = self._ranks.get(status.rank), status
        if before and before.process != status.process:  # its launcher has restarted it
            self._restarts[status.rank] = self._restarts.get(status.rank, 0) + 1
            self._earlier_examples, before = self._earlier_examples + before.examples, None
        if not before:
            self._log.event(events.Connected(status.rank, status.process.pid, status.device))
        if status is self.first:
            for incident in status.incidents[len(before.incidents) if before else 0 :]:
                self._note(incident)

    def summary(self) -> Summary:
        if not (first := self.first) or self._summary.ended:
            return self._summary
        return replace(
            self._summary,
            examples=self._earlier_examples + sum(rank.examples for rank in self._ranks.values()),
            seconds=time.monotonic() - self._began,
            sync=first.sync,
            workers=[self._worker(self._ranks[rank]) for rank in sorted(self._ranks)],
            step_seconds=StepSeconds(*first.step_seconds or ()),
            verdict=first.verdict,
        )

    def note_change(self, changes: dict[str, Any], sync: Settings) -> None:
        self._log.event(events.Set(self.summary().examples, changes, sync))
        self._log.write(f"now {sync}")

    def write_what_is_due(self) -> None:
        """Call it often."""
        if self._ranks and (now := time.monotonic()) >= min(self._summary_at, self._progress_at):
            summary = self.summary()
            if now >= self._summary_at:
                self._summary_at = now + reporter.SUMMARY_SECONDS
                with contextlib.suppress(Error):  # there may be room again by the end
                    self._run.write_summary(summary)
            if now >= self._progress_at:
                self._progress_at = now + max(1, reporter.SPARSEST_SHARE * summary.seconds)
                self._plot(summary)

    def end(self, state: State, reason: str) -> None:
        self._summary = summary = replace(self.summary(), state=state, reason=reason)
        self._run.write_summary(summary)
        self._plot(summary)
        self._log.event(events.End(state, reason))
        for line in summary.verdict or ():
            self._log.write(line)

    def _note(self, incident: Incident) -> None:
        now = self.summary()
        self._log.write(f"step {incident.step:,}: {incident.text}")
        if incident.kind == "switch":
            self._log.event(events.WarmedUp(now.examples, now.seconds, now.sync))
        elif incident.kind == "return":
            self._log.event(events.Returned(now.examples, incident.step, incident.text))
        elif incident.kind == "warning":
            self._log.event(events.Warned(incident.text))

    def _plot(self, summary: Summary) -> None:
        if summary.examples:
            self._log.event(events.Progress(summary.examples, summary.seconds, summary.workers))
            if self._tensorboard:
                self._tensorboard.progress(summary)

    def _worker(self, status: RankStatus) -> WorkerSummary:
        return WorkerSummary(
            rank=status.rank,
            pid=status.process.pid,
            device=status.device,
            steps=status.steps,
            syncs=status.exchanges,
            restarts=self._restarts.get(status.rank, 0),
            train_seconds=max(status.seconds - status.wait_seconds, 0),
            sync_seconds=0.0,
            wait_seconds=status.wait_seconds,
            validation_seconds=0.0,
            distance=None,
            staleness=0,
            metrics={},
        )
