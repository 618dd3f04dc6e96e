"""What the other rules learn from the same examples. Deterministic runs need no spare cores."""

from crews import Crews
from msgspec.structs import replace
from trials import FASHION, Trial

TASK = replace(FASHION, steps=None, epochs=2)
WORKERS = (2, 4, 8)
HEAD = ["rule", "τ", "η", *(f"{workers} workers" for workers in WORKERS)]
SETTINGS = [
    ("easgd", 10, 0.03),
    ("easgd", 10, 0.12),
    ("easgd", 4, 0.12),
    ("local-sgd", 10, 0.12),
    ("asgd", 10, 0.0075),
    ("diloco", 10, 0.03),
]


def accuracies(crews: Crews, workers: int) -> list[str]:
    repeatable = (("run.deterministic", "true"),)
    trials = (
        Trial(TASK, rule, workers, eta, tau=tau, settings=repeatable) for rule, tau, eta in SETTINGS
    )
    return [f"{crews.run(trial).scores[-1].metrics['accuracy']:.1%}" for trial in trials]
