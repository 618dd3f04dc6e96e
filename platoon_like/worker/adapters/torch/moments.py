"""An optimizer's averages of its gradients, under the names that PyTorch and its imitators use."""

from typing import Any

import torch

# The power of the gradient that each one averages.
POWERS = dict.fromkeys(("exp_avg", "exp_inf", "grad_avg"), 1)
POWERS |= dict.fromkeys(("exp_avg_sq", "max_exp_avg_sq", "square_avg", "sum"), 2)
POWERS |= dict.fromkeys(("variance", "row_var", "col_var", "exp_avg_sq_row", "exp_avg_sq_col"), 2)


def shrink(state: dict[str, Any], factor: float) -> None:
    """Make one weight's state what gradients that were smaller by `factor` would have left.

    State of an unknown kind stays as it is, which only shortens the next steps.
    """
    for name, power in POWERS.items():
        if type(average := state.get(name)) is torch.Tensor and average.is_floating_point():
            average.div_(factor**power)
