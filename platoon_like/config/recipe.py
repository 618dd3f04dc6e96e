"""What `sync.rule = "auto"` chooses. docs/auto.md gives the reasons."""

import math

ALPHA = 0.5


def rate_factor(workers: int, own_share: float, elsewhere: int = 0) -> float:
    """The factor on the learning rate once the workers no longer average gradients.

    A worker's own gradient is √p times as noisy as the mean was, and Adam divides by that noise.
    `own_share` is how much of Adam's divisor comes from the worker's own gradients by now. It is 0
    for an optimizer whose steps grow with the gradient.

    The factor also makes up for the center, which does not train: the steps of p workers are shared
    among p + 1 copies. Workers `elsewhere`, on other machines, add to the noise only.
    """
    return math.sqrt(1 + (workers + elsewhere - 1) * own_share) * (workers + 1) / workers
