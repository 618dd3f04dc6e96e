"""Writes and reads best.safetensors. Its score is in its header, so the two never disagree."""

from pathlib import Path

import msgspec

from platoon_like.center.layout import Layout
from platoon_like.ipc.scores import Metrics, Score
from platoon_like.run import weights as files


def write(path: Path, score: Score, weights: files.HostWeights) -> None:
    metrics = msgspec.json.encode(score.metrics).decode()
    files.write(path, weights.blobs(), {"examples": str(score.examples), "metrics": metrics})


def score(path: Path, metric: str) -> Score | None:
    """The score in the file's header, or None if there is no file or it lacks `metric`."""
    found = files.read_header(path)[0]
    metrics = msgspec.json.decode(found.get("metrics", "{}"), type=Metrics)
    return None if metrics.get(metric) is None else Score(int(found["examples"]), metrics)


def fits(path: Path, layout: Layout) -> bool:
    """Whether the file is missing, or has exactly the tensors and shapes of `layout`."""
    return files.read_header(path)[1] in ({}, {t.name: t.shape for t in layout.tensors})
