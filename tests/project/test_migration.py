"""The manual's DDP script, run under torchrun and, with its diff applied, under us."""

import re

import pytest
import torch
from lab import ROOT

(DIFF,) = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/migrating.md").read_text(), re.DOTALL)
SAME_ORDER = "worker.loader(train, 32, sampler=DistributedSampler(train, 1, 0))"


def side(left_out):
    return "\n".join(line[1:] for line in DIFF.splitlines() if not line.startswith(left_out))


def result(lab, process):
    (accuracy,) = re.findall(r"accuracy (\S+)", process.ends().out)
    return float(accuracy), torch.load(lab.folder / "model.pt")


@pytest.mark.parametrize("exactly", [True, False])
def test_it_gives_ddps_weights_under_allreduce_and_as_good_a_model_under_auto(lab, exactly):
    ours = side("-")
    if exactly:
        ours = ours.replace("worker.loader(train, 32)", SAME_ORDER)
        ours = f"from torch.utils.data import DistributedSampler\n{ours}"
    (lab.folder / "ddp.py").write_text(side("+"))
    (lab.folder / "ours.py").write_text(ours)
    lab.env["GLOO_SOCKET_IFNAME"] = "lo"
    ddp = lab.plain_torchrun(
        "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "ddp.py"
    )
    theirs = result(lab, ddp)
    rule = "allreduce" if exactly else "auto"
    accuracy, weights = result(lab, lab.cli("run", "ours.py", "-n2", "--rule", rule))
    assert theirs[0] > 0.9 and accuracy == pytest.approx(theirs[0], abs=0.03)
    if exactly:
        torch.testing.assert_close(weights, theirs[1], rtol=0, atol=1e-3)
