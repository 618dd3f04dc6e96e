"""The run's figures as a TensorBoard event file, with the examples as its steps."""

import contextlib
import io
import math
import os
import time
from pathlib import Path

from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from platoon_like.ipc.scores import Metrics, Score
from platoon_like.run.summary import Summary


class TensorBoard:
    """Appends each event at once, with no thread. A full disk loses the event and nothing else."""

    def __init__(self, folder: Path, examples: int) -> None:
        """The run starts, or is resumed, at `examples`."""
        self._file = folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._unwritten = io.BytesIO()  # a resume that is refused leaves no file
        self._add(0, file_version="brain.Event:2")
        # TensorBoard drops what an earlier attempt wrote from this step on.
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._add(examples + 1, session_log=start)

    def validation(self, score: Score) -> None:
        self._scalars(score.examples, {f"validation/{k}": v for k, v in score.metrics.items()})

    def progress(self, summary: Summary) -> None:
        sync = {key: getattr(summary.sync, key) for key in ("alpha", "beta", "tau", "eta", "rho")}
        values: Metrics = {f"sync/{key}": v for key, v in sync.items() if v is not None}
        for worker in (worker for worker in summary.workers if not worker.dead):
            figures: Metrics = {f"training/{k}": v for k, v in worker.metrics.items()}
            figures |= {f"time/{use}": share for use, share in worker.shares.items()}
            if worker.distance is not None:
                figures |= {"distance": worker.distance, "staleness": worker.staleness}
            values |= {f"{name}/worker-{worker.rank}": v for name, v in figures.items()}
        self._scalars(summary.examples, values)

    def _scalars(self, examples: int, values: Metrics) -> None:
        summary = summary_pb2.Summary()
        for tag, value in values.items():
            summary.value.add(tag=tag, simple_value=math.nan if value is None else value)
        self._add(examples, summary=summary)
        records, self._unwritten = self._unwritten.getvalue(), io.BytesIO()
        with contextlib.suppress(OSError):
            self._file.parent.mkdir(exist_ok=True)
            with self._file.open("ab") as file:
                file.write(records)

    def _add(self, step: int, **content: object) -> None:
        event = event_pb2.Event(wall_time=time.time(), step=step, **content)
        RecordWriter(self._unwritten).write(event.SerializeToString())
