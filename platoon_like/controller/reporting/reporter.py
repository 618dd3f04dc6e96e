"""Gathers the run's figures from the control block, and writes its log, events and summary."""

import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from platoon_like.center.layout import Layout
from platoon_like.center.store import Handle
from platoon_like.config.schema import Config, Stop, Sync
from platoon_like.config.settings import Settings
from platoon_like.controller.context import Context, Part
from platoon_like.controller.members.roster import Member, Mode
from platoon_like.controller.reporting import advice
from platoon_like.errors import Error
from platoon_like.hardware.machine import format_ranges
from platoon_like.ipc import messages
from platoon_like.ipc.block import Block
from platoon_like.ipc.environment import RUN
from platoon_like.ipc.scores import Score, describe
from platoon_like.run import events
from platoon_like.run.summary import Summary, WorkerSummary

if TYPE_CHECKING:
    from platoon_like.controller.reporting.tensorboard import TensorBoard

SUMMARY_SECONDS = 5
DENSEST_SECONDS = 0.2  # the shortest gap between progress events
SPARSEST_SHARE = 0.01  # later the gap is this share of the run, so a week has some 1,100 events
ANNOUNCE_SECONDS = 30


def summarise(member: Member, block: Block) -> WorkerSummary:
    slot = block.slots[member.rank]
    overheads = slot.sync_seconds + slot.wait_seconds + slot.validation_seconds
    return WorkerSummary(
        rank=member.rank,
        pid=member.process.pid,
        device=member.device,
        steps=slot.steps,
        syncs=slot.syncs,
        restarts=member.restarts,
        train_seconds=max(0.0, member.seconds_so_far() - overheads),
        sync_seconds=slot.sync_seconds,
        wait_seconds=slot.wait_seconds,
        validation_seconds=slot.validation_seconds,
        distance=slot.distance if slot.syncs else None,
        staleness=slot.staleness,
        metrics=member.metrics,
        absent=member.absent,
        persistence=slot.persistence or None,
        steps_irregularly=bool(slot.steps_irregularly),
    )


class Reporter(Part):
    def __init__(self, context: Context, summary: Callable[[], Summary]) -> None:
        super().__init__(context)
        self._summary, log = summary, self._log
        self.say, self.inform, self.warn = log.say, log.inform, log.warn
        self._scripts: dict[int, messages.FirstStep] = {}
        self._tensorboard: TensorBoard | None = None
        self._warned_of_data = False
        self._summarised = self._announced = self._due_at = time.monotonic()

    def start(self, resumed: bool) -> None:
        config, summary = self._config, self._summary()
        self._log.event(
            events.Start(os.getpid(), config.run.devices, summary.sync, resumed, summary.examples)
        )
        if config.run.tensorboard:
            from platoon_like.controller.reporting.tensorboard import TensorBoard  # needs the extra

            self._tensorboard = TensorBoard(self._run.path / "tensorboard", summary.examples)
        since = f", resumed at {summary.examples:,} examples" if resumed else ""
        self.inform(f"run in {self._run}{since}")
        self.inform(f"rule: {_describe_rule(config)}")
        if (machines := self._machines).several:
            first, count = machines.rank(0), len(machines.workers)
            ranks = format_ranges(range(first, first + machines.own))
            self.say(f"machine {machines.index} of {count}, with ranks {ranks} of {machines.size}")
        if config.stop == Stop() and not config.stops_on_scores:
            self.inform("no [stop] is set: the run goes on until its script ends or it is stopped")
        if self._roster.mode is Mode.BY_HAND:
            self.say(f"waiting for workers; start each with {RUN}={self._run}")

    def connected(self, member: Member) -> None:
        self._log.event(events.Connected(member.rank, member.process.pid, member.device))
        if self._roster.mode is Mode.BY_HAND:
            self.say(f"{self._roster.name(member)} connected on {member.device}")

    def center(self, handle: Handle, layout: Layout) -> None:
        self._log.event(events.Center(handle.location, handle.size))
        self.inform(f"center: {handle.size / 1e6:,.2f} MB on {handle.location}")
        if frozen := len(layout.frozen):
            text = f"frozen tensors, which are in neither the center nor its files: {frozen}"
            self.inform(text)

    def first_step(self, script: messages.FirstStep, sync: Settings) -> None:
        """Announce the settings at the first step, which shows the rate and the batch size.

        `sync` is for all the run's workers, although some may have yet to be started by hand.
        """
        if not self._scripts:
            workers, batch = self._machines.size, script.batch
            text = str(sync)
            if self._config.sync.kind.outer:
                text += " outer_lr={:g} outer_momentum={:g}".format(*self._config.sync.outer)
            text += f"; effective batch {workers * batch} ({workers} x {batch})"
            self._log.event(events.FirstStep(sync, batch))
            self.inform(text)
            if (now := self._summary().sync).beta != sync.beta or now.alpha != sync.alpha:
                share = f"{self._block.training} of {self._machines.own} workers"
                self.inform(f"for now, with {share} training: {now}")
            for remark in advice.opening(self._config, self._machines, script):
                self.inform(remark)
        self._scripts[script.rank] = script

    def warmed_up(self, why: str | None) -> None:
        summary = self._summary()
        self._log.event(events.WarmedUp(summary.examples, summary.seconds, summary.sync))
        because = f", because {why}" if why else ""
        self.say(f"the warm-up is over after {_pace(summary)}{because}; now {summary.sync}")

    def returned(self, why: str) -> None:
        summary = self._summary()
        self._log.event(events.Returned(summary.examples, summary.sync.returned_at or 0, why))
        self.say(f"back in lockstep after {_pace(summary)}, because {why}")

    def set(self, changes: dict[str, Any]) -> None:
        summary = self._summary()
        self._log.event(events.Set(summary.examples, changes, summary.sync))
        self.say(f"now {summary.sync}")

    def advise(self, sync: Sync) -> list[str]:
        """Log and return the warnings that apply under the live settings `sync`."""
        warnings = list(advice.warnings(self._config, sync, self._scripts.values()))
        for text in warnings:
            self.warn(text)
        return warnings

    def closing_advice(self) -> None:
        for text in advice.closing(self._config, self._summary(), self._block):
            self.warn(text)

    def validation(self, score: Score, best: bool) -> None:
        seconds = self._summary().seconds
        self._log.event(events.Validation(score.examples, seconds, score.metrics, best))
        if self._tensorboard:
            self._tensorboard.validation(score)
        self.say(f"validation: {score}" + (" (best)" if best else ""))

    def leave(self, member: Member, problem: messages.Problem | None) -> None:
        self._log.event(events.Leave(member.rank, problem.message if problem else None))

    def worker_lost(self, member: Member, problem: messages.Problem, restarted: bool) -> None:
        now = self._summary()
        self._log.event(
            events.WorkerLost(member.rank, problem.message, restarted, now.examples, now.seconds)
        )

    def recovery(
        self,
        member: Member,
        problem: messages.Problem,
        losses: tuple[int, int] | None,
        successor: Member | None,
    ) -> None:
        """Say that the run goes on after a worker was lost, and what that has cost."""
        allowed = self._config.run.max_restarts
        lost = "; steps lost: {}, batches passed on: {}".format(*losses) if losses else ""
        fate = (
            f"restart {successor.relaunches} of {allowed}" if successor else "going on without it"
        )
        self.say(f"warning: {self._roster.name(member)}: {problem.message}{lost}; {fate}")
        if successor and self._config.run.deterministic and not member.is_validator:
            self.warn("after a restart, this run will not repeat bit for bit")

    def record(self) -> None:
        """Write summary.json. A full disk only warns, as there may be room again by the end."""
        try:
            self._run.write_summary(self._summary())
        except Error as error:
            self.warn(str(error))

    def progress(self) -> None:
        """Write the summary, a progress event or a line of the log, whichever are due."""
        if (now := time.monotonic()) >= self._summarised + SUMMARY_SECONDS:
            self._summarised = now
            self.record()
        if not self._block.started:
            return
        if now >= self._due_at and not (summary := self._summary()).ended:
            self._due_at = now + max(DENSEST_SECONDS, SPARSEST_SHARE * summary.seconds)
            self._plot(summary)
            self._block.notify()  # so that workers send fresh metrics before the next event
        if now > self._announced + ANNOUNCE_SECONDS and not (summary := self._summary()).ended:
            self._announced = now
            self._announce(summary)

    def end(self) -> None:
        self.record()
        if (summary := self._summary()).examples:
            self._plot(summary)
        self._log.event(events.End(summary.state, summary.reason))
        if summary.sync.staying:
            again = " again" if summary.sync.returned_at else ""
            self.inform(f"the run has not left lockstep{again}, because {summary.sync.staying}")
        if summary.state == "finished":
            self.inform(f"finished ({summary.reason}): {_pace(summary)}")
        else:
            self.inform(f"{summary.state}: {summary.reason}")
        if summary.best and summary.state != "failed":
            path = self._run.lead(self._machines).best
            self.inform(f"best: {summary.best}, in {path}")

    def _announce(self, summary: Summary) -> None:
        shown = (w for w in summary.workers if w.absent or w.metrics)
        latest = (f"[{w.rank}] {w.absent or describe(w.metrics)}" for w in shown)
        self.say("; ".join([_pace(summary), *latest]))

    def _plot(self, summary: Summary) -> None:
        self._log.event(events.Progress(summary.examples, summary.seconds, summary.workers))
        if not self._warned_of_data and (finding := summary.unlike_data):
            self._warned_of_data = True  # the log would repeat it with each new figure
            self.warn(finding)
        if self._tensorboard and self._scripts:
            self._tensorboard.progress(summary)


def _describe_rule(config: Config) -> str:
    if config.sync.rule == "allreduce":
        waits = "synchronous: workers average their gradients at every step"
    elif config.sync.kind.synchronous:
        waits = "synchronous: workers wait for each other at every exchange"
    elif config.run.deterministic:
        waits = "workers wait for each other, and exchange in rank order"
    else:
        waits = "asynchronous: no worker waits for another"
    if config.sync.has_warmup:
        waits = f"after its warm-up {waits}"
    return f"{config.sync.rule}, {'deterministic, ' * config.run.deterministic}{waits}"


def _pace(summary: Summary) -> str:
    return f"{summary.examples:,} examples in {summary.seconds:.1f} s"
