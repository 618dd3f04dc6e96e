"""Whether the ranks' gradients differ by noise, which is when they may train apart.

Two figures come from a rank's own gradient g and the mean ḡ. Both are measured on evenly spaced
elements of each bucket, and stay on the device.
Autocast would round a product of matrices, so none is used.

- The **agreement** is |ḡ|² over |g|², for each tensor. It is 1 for equal gradients, and 1/p for
  noise.
- The **persistence** is the correlation of g − ḡ from one step to the next. It is 0 for noise, and
  near 1 where a rank has data of its own kind.
"""

import torch
import torch.distributed as dist
from torch import Tensor

SAMPLES = 2**16  # of a bucket, at least; a smaller one is measured whole
TINY = 1e-30


class BucketMeter:
    def __init__(self, bucket: dist.GradBucket) -> None:
        self._gradients = gradients = bucket.buffer()
        self._stride = len(gradients) // SAMPLES | 1  # odd, so that it meets every column
        self._sizes, first = [], 0  # how many samples each tensor has
        for parameter in bucket.parameters():
            end = first + parameter.numel()
            self._sizes.append(-(-end // self._stride) - -(-first // self._stride))
            first = end
        self._own: Tensor | None = None
        self._deviation: Tensor | None = None  # of the step before
        samples = len(gradients[:: self._stride])
        self._sums = gradients.new_zeros(3, samples, dtype=torch.float32)
        self._deviations = gradients.new_zeros(2, dtype=torch.float32)  # products, and squares

    def see_own(self) -> None:
        self._own = self._gradients[:: self._stride].to(torch.float32, copy=True)

    def see_mean(self) -> None:
        """A step that has overflowed counts for nothing."""
        if (own := self._own) is None:
            return
        both, self._own = torch.stack([own, self._gradients[:: self._stride].float()]), None
        own, mean = torch.where(both.sum().isfinite(), both, 0)
        self._sums[0].addcmul_(own, own)
        self._sums[1].addcmul_(mean, mean)
        self._sums[2] += mean != 0  # in an embedding, few rows have a gradient
        deviation, before = own - mean, self._deviation
        if before is not None:
            self._deviations += torch.stack(
                [(deviation * before).sum(), deviation.norm() * before.norm()]
            )
        self._deviation = deviation

    def totals(self) -> Tensor:
        """The weighted agreements, their weights, and the two sums of the persistence."""
        tensors = self._sums.split_with_sizes(self._sizes, dim=1)
        own, mean, used = torch.stack([each.sum(1) for each in tensors]).T
        weights = used * (own > 0) * self._stride
        agreements = (mean / (own + TINY)).clamp_(max=1)
        return torch.cat(
            [torch.stack([(agreements * weights).sum(), weights.sum()]), self._deviations]
        )


class Meter:
    """It measures one stretch of steps."""

    def __init__(self) -> None:
        self._buckets: dict[int, BucketMeter] = {}  # by the buffer, which each one keeps alive

    def see_own(self, bucket: dist.GradBucket) -> None:
        if (key := bucket.buffer().data_ptr()) not in self._buckets:
            self._buckets[key] = BucketMeter(bucket)
        self._buckets[key].see_own()

    def see_means(self) -> None:
        """Call it at the end of each step."""
        for bucket in self._buckets.values():
            bucket.see_mean()

    def figures(self, device: torch.device) -> Tensor:
        """The agreement and the persistence. The agreement is NaN if there was no gradient."""
        totals = torch.zeros(4, dtype=torch.float32, device=device)
        for bucket in self._buckets.values():
            totals += bucket.totals()
        return torch.stack([totals[0] / totals[1], totals[2] / (totals[3] + TINY)])
