"""The few lines that `platoon-like torchrun` adds to a script's output."""

import math
import time
from collections.abc import Callable

from platoon_like.cluster.timer import ONE_BIT
from platoon_like.controller.context import Context
from platoon_like.controller.reporting.reporter import Reporter
from platoon_like.run import events
from platoon_like.run.log import Log
from platoon_like.run.summary import Summary

NO_DDP = "the script trains no DistributedDataParallel module over all its ranks"
NOTICE_SECONDS = 10  # a run that ends sooner says why it has stayed only once


class QuietLog(Log):
    def inform(self, text: str) -> None:
        self.write(text)


class DDPReporter(Reporter):
    def __init__(self, context: Context, summary: Callable[[], Summary]) -> None:
        super().__init__(context, summary)
        self._notice_at, self._reason = math.inf, ""
        self._apart_from = ""  # the steps that the run has taken without DDP

    def start(self, resumed: bool) -> None:
        super().start(resumed)
        self.record()

    def stays(self, reason: str, for_good: bool) -> None:
        if for_good or reason.split()[:3] != self._reason.split()[:3]:  # not just another figure
            self.inform(f"with DDP, because {reason}")
        self._reason = reason
        self._notice_at = time.monotonic() + NOTICE_SECONDS if for_good else math.inf

    def switched(self, why: str) -> None:
        summary, self._notice_at, self._apart_from = self._summary(), math.inf, ""
        self._log.event(events.WarmedUp(summary.examples, summary.seconds, summary.sync))
        because = f", because {why}" if why else ""
        self.say(f"leaving DDP at step {summary.sync.switched_at:,}{because}")
        self.record()

    def timed(self, one_bit: bool) -> None:
        if one_bit and self._config.cluster.bits == "auto":
            self.say(ONE_BIT)
        if gain := self._summary().speed_up:
            self.say(gain)

    def returned(self, since: int | None, step: int, why: str) -> None:
        summary, self._apart_from = self._summary(), f", apart from steps {since:,} to {step:,}"
        self._log.event(events.Returned(summary.examples, step, why))
        self.say(f"going back to DDP at step {step:,}, because {why}")

    def restarted(self) -> None:
        self._apart_from = ""
        self.inform("torchrun has restarted the ranks")

    def progress(self) -> None:
        if time.monotonic() > self._notice_at:
            self._notice_at = math.inf
            self.say(self._verdict(self._summary(), "stays"))
        super().progress()

    def end(self) -> None:
        super().end()
        if (summary := self._summary()).workers or summary.state == "finished":
            self.say(self._verdict(summary, "stayed"))

    def _announce(self, summary: Summary) -> None:
        """The script has a log of its own."""

    def _verdict(self, summary: Summary, verb: str) -> str:
        if (why := summary.sync.staying) == NO_DDP:
            return f"{why}, so it is an ordinary torchrun job"
        if why:
            return f"{why}, so the run {verb} with DDP{self._apart_from}"
        left = f"the run left DDP at step {summary.sync.switched_at:,}"
        return summary.speed_up or f"{left}, with too few steps on one side to time them"
