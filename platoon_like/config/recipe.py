"""What `sync.rule = "auto"` chooses. docs/auto.md gives the reasons."""

import math

ALPHA = 0.5


def rate_factor(workers: int, own_share: float, elsewhere: int = 0) -> float:
    """What the learning rate is multiplied by once the workers no longer average gradients.

    A worker's own gradient is √p times as noisy as the mean was, and Adam divides by that noise.
    `own_share` is how much of what it divides by comes from its own gradients by now. It is 0
    for an optimizer whose steps grow with the gradient.

    Besides, the steps of p workers are shared among p + 1, since the center does not train.
    Workers `elsewhere`, on other machines, add to the noise only.
    """
    return math.sqrt(1 + (workers + elsewhere - 1) * own_share) * (workers + 1) / workers
