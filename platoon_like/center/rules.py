"""The built-in rules. Each is a line here, and its updates are in native/rules.h."""

from dataclasses import dataclass

from platoon_like.center.native import Op, Role


@dataclass(frozen=True)
class Rule:
    """Which updates an exchange applies, and what memory they need.

    An asynchronous rule has only `op`. A synchronous rule's `op` only sums into the spare center.
    The round's last worker applies `closing` in its place, and every worker applies `after` once
    the round is committed.
    """

    op: Op
    closing: Op | None = None
    after: Op | None = None
    outer: tuple[float, float] | None = None  # the defaults of outer_lr and outer_momentum
    warmed_up: bool = False  # the run begins with allreduce, which needs a spare center

    @property
    def synchronous(self) -> bool:
        return self.after is not None

    @property
    def elastic(self) -> bool:
        """Whether α sets how far a worker moves. Otherwise it takes the center itself."""
        return self.op in (Op.EXCHANGE, Op.CORRECTED_EXCHANGE, Op.OFFER)

    @property
    def corrected(self) -> bool:
        """Whether joins with other machines correct the center.

        The sum of those corrections is kept in the momentum's plane.
        """
        return self.op is Op.CORRECTED_EXCHANGE

    @property
    def anchored(self) -> bool:
        """Whether a worker keeps an anchor x₀, which is a copy of what it last pulled."""
        return self.op is Op.DOWNPOUR

    @property
    def anchored_roles(self) -> set[Role]:
        """The roles of the tensors for which a worker keeps an anchor x₀.

        A synchronous rule needs none, since the center itself serves as a buffer's anchor.
        """
        if self.synchronous:
            return set()
        return {Role.BUFFER, Role.TRAINED} if self.anchored or self.corrected else {Role.BUFFER}

    def anchoring(self, to_center: bool) -> Op:
        """The update that resets x₀ after a worker's weights were replaced.

        `to_center` says whether they were replaced by the center, and not by other weights.
        """
        if not self.corrected:
            return Op.ANCHOR
        return Op.ANCHOR_CORRECTED if to_center else Op.ANCHOR_UNCORRECTED

    @property
    def after_plane(self) -> int:
        """The plane that the update `after` reads as its center.

        A recoil needs the center from before the round, which the commit has made the spare.
        """
        return int(self.after is Op.RECOIL)

    @property
    def has_spare(self) -> bool:
        return self.synchronous or self.warmed_up

    @property
    def momentum_plane(self) -> int:
        """The index of the momentum's plane, which follows the center and any spare center."""
        return 1 + self.has_spare

    def planes(self, momentum: float) -> int:
        """How many model-sized buffers the center's memory holds."""
        return self.momentum_plane * (2 if momentum or self.corrected else 1)


RULES = {
    "easgd": Rule(Op.EXCHANGE),
    "asgd": Rule(Op.DOWNPOUR, outer=(1.0, 0.0)),
    "easgd-sync": Rule(Op.OFFER, after=Op.RECOIL),
    "local-sgd": Rule(Op.SUM, closing=Op.OUTER, after=Op.PULL_SHARED),
    "diloco": Rule(Op.SUM, closing=Op.OUTER, after=Op.PULL_SHARED, outer=(0.7, 0.9)),
    # Its gradients are averaged at every step. These updates bring the center up to date.
    "allreduce": Rule(Op.SUM, closing=Op.MEAN, after=Op.PULL_SHARED),
}
