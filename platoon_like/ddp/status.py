"""What a rank knows of its run, for the controller and for the run's last lines."""

import contextlib
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from platoon_like.config.schema import Config
from platoon_like.config.settings import Settings, settings_at
from platoon_like.ddp.choice import AS_DDP
from platoon_like.ddp.late.choice import EXAMPLES
from platoon_like.ipc.messages import Incident, IncidentKind


class Status:
    """The thread that trains writes it, and the one that reports reads it."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.rank, self.ranks, self.device = 0, 1, "cpu"
        self.steps = self.exchanges = 0
        self.other_steps = 0  # that were not as DDP's
        self.examples = self.all_examples = 0  # this rank's, and all ranks' at the latest review
        self.wait_seconds = 0.0
        self.scales_loss = False  # the script has used a GradScaler
        self.has_cuda_graphs = False
        self.incidents: list[Incident] = []
        self.changes = deque[dict[str, Any]]()  # from `set`, that the ranks have yet to adopt
        self.is_save_due = False
        self.save_failure: str | None = None

        # While the ranks average gradients:
        self._why_ddp: str | None = "DDP has averaged no gradients"
        self._bits = AS_DDP
        self._speed_up: str | None = None
        self.advice: str | None = None
        self.step_seconds: tuple[float, float] | None = None  # as DDP's, and in the chosen bits

        # Under `equal`, about the mean that comes one step late:
        self.is_late, self.late_steps = False, 0
        self.late_speed_up: str | None = None
        self.why_on_time: str | None = None

        # Under `auto` and `easgd`:
        self.warming_up = False
        self.why_equal: str | None = None
        self.switched_at: int | None = None
        self.elastic_lines: list[str] = []
        self.rate: float | None = None  # the first optimizer's default
        self.measured_tau = 1

    def follow_ddp(
        self,
        why: str | None,
        bits: int = AS_DDP,
        speed_up: str | None = None,
        advice: str | None = None,
    ) -> None:
        """Record that gradients are averaged in `bits`, or else `why` they go as under DDP."""
        self._why_ddp, self._bits, self._speed_up, self.advice = why, bits, speed_up, advice
        self.step_seconds = self.switched_at = None

    def announce(self, text: str, kind: IncidentKind = "note") -> None:
        """Log something that changes the training, and have rank 0 print it, once."""
        is_new = all(incident.text != text for incident in self.incidents)
        if is_new:
            self.incidents.append(Incident(kind, self.steps, text))
        if is_new and self.rank == 0:
            when = "warning" if kind == "warning" else f"step {self.steps:,}"
            say(f"{when}: {text}")

    def settings(self) -> Settings:
        now = settings_at(
            self._config.sync, self.all_examples, self.ranks, self.rate, self.measured_tau
        )
        is_equal = self.switched_at is None
        return replace(
            now,
            warming_up=self.warming_up,
            switched_at=self.switched_at,
            staying=(self.why_equal or self._why_ddp) if is_equal else None,
            bits=self._bits if is_equal and self._bits != AS_DDP else None,
            late=self.is_late,
        )

    def verdict(self) -> list[str]:
        """The run's last lines, if it ended now."""
        if self.switched_at is not None:
            return self.elastic_lines
        if self._why_ddp and self.late_steps:
            sent = f"{self._why_ddp}, so the run did not keep to fewer bits"
        elif self._why_ddp:
            apart = f", apart from {self.other_steps:,} steps" if self.other_steps else ""
            sent = f"{self._why_ddp}, so the run stayed with DDP{apart}"
        else:
            unmeasured = f"gradients went in {self._bits} bits, which was not timed against DDP"
            sent = self._speed_up or unmeasured
        equal = self.why_equal and f"the ranks averaged their gradients, because {self.why_equal}"
        return list(filter(None, [equal, sent, self.advice, *self._lateness()]))

    def _lateness(self) -> Iterator[str]:
        if self.why_on_time:
            when = "did not stay late" if self.late_steps else "came on time"
            yield f"the mean {when}, because {self.why_on_time}"
        if self.late_steps:
            cost = (EXAMPLES - 1) * self.late_steps / self.steps
            late = (
                f"the mean came one step late in {self.late_steps:,} of {self.steps:,} steps, "
                f"which costs about {cost:.1%} more examples"
            )
            yield "; ".join(filter(None, [late, self.late_speed_up]))


def say(text: str) -> None:
    """Print a line of ours. It begins a new one, since the script may be drawing a progress bar."""
    with contextlib.suppress(OSError, ValueError):  # the script may have closed it
        sys.stderr.write(f"\nplatoon-like: {text}\n")
