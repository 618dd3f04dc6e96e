"""The host center under real, contending processes."""

import scenarios
from scenarios import ON_HOST


def test_x_plus_c_is_conserved_under_four_contending_workers(lab):
    scenarios.contend(lab, ON_HOST, ["cpu"] * 4, 1_500_000)


def test_every_dtype_and_odd_length_matches_numpy(lab):
    scenarios.match_numpy(lab, ON_HOST, "cpu")


def test_no_snapshot_holds_half_an_exchange(lab):
    scenarios.snapshots_are_whole(lab, ON_HOST, ["cpu"] * 2, 2_000_000)
