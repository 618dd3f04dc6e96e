"""The example scripts, on data small enough to learn in seconds."""

import gzip
import re

import numpy as np
import pytest
from lab import ROOT


def example(lab, name, *flags):
    script, config = ROOT / f"workers/{name}.py", ROOT / f"controller/{name}.toml"
    return lab.cli("run", script, "-c", config, "--run-dir", lab.dir, *flags)


def write_stripes(lab):
    rng = np.random.default_rng(0)
    for part, count in ("train", 640), ("t10k", 100):
        labels = rng.integers(10, size=count, dtype=np.uint8)
        images = rng.integers(100, size=(count, 28, 28), dtype=np.uint8)
        images[np.arange(count), 2 * labels + 4] = 255
        for kind, header, data in ("images-idx3", 16, images), ("labels-idx1", 8, labels):
            path = lab.folder / f"{part}-{kind}-ubyte.gz"
            path.write_bytes(gzip.compress(bytes(header) + data.tobytes()))


@pytest.mark.parametrize("network", ["conv", "plain"])
@pytest.mark.slow
def test_fashion_learns_stripes(lab, network):
    write_stripes(lab)
    flags = [f"--set=user.data={lab.folder}", f"--set=user.network={network}", "--tau=2"]
    example(lab, "fashion", *flags).ends()
    assert lab.summary["best"]["metrics"]["accuracy"] > 0.9


@pytest.mark.slow
def test_fashion_learns_stripes_under_lightning(lab):
    write_stripes(lab)
    script = ROOT / "workers/fashion_lightning.py"
    flags = "--run-dir", lab.dir, "--standalone", "--nproc-per-node=2"
    process = lab.cli("torchrun", *flags, script, lab.folder).ends()
    (percent,) = re.findall(r"test accuracy ([\d.]+)%", process.out)
    assert float(percent) > 90


@pytest.mark.slow
def test_translate_learns_a_cipher_and_reports_bad_lines(lab):
    sentences = np.random.default_rng(0).integers(10, size=(400, 3))
    lines = ["\t".join(" ".join(f"{side}{n}" for n in s) for side in "añ") for s in sentences]
    lines[4:7] = ["", "no tab", "two\ttabs\there"]
    (lab.folder / "pairs.tsv").write_text("\n".join(lines), "utf-8-sig", newline="\r\n")
    flags = ["--set=user.width=32", "--set=user.batch_size=8", "--set=stop.target=2"]
    process = example(lab, "translate", *flags, "--", "pairs.tsv").ends()
    assert "397 pairs in pairs.tsv; 1 blank (first: line 5); 2 malformed" in process.out
    assert lab.summary["reason"] == "target" and process.out.count("model:     ñ") == 5


@pytest.mark.slow
def test_translate_finds_the_words_of_other_scripts_and_ignores_a_column_of_credits(lab):
    lines = ["मैं " * 24 + "\t" + "我" * 24 + "\tCC-BY", "a\t" + "我" * 25 + "\tCC-BY"]
    (lab.folder / "pairs.tsv").write_text("\n".join(lines), "utf-8")
    process = example(lab, "translate", "-n", 1, "--", "pairs.tsv")
    process.refuses(1, "1 pairs in pairs.tsv; 1 too long (first: line 2)")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lines", "counts"),
    [
        (['"a b c"\t"d"', '"""a"""\t"b"'], "2 pairs in pairs.tsv; at least"),
        (["a b c\td", '"""a"""\tb'], "2 pairs in pairs.tsv; at least"),
        (['"a b c"\t"d"', "a\tb"], "1 pairs in pairs.tsv; 1 too long"),
    ],
    ids=["all fields", "where needed", "a quotation"],
)
def test_translate_drops_the_quotes_that_a_spreadsheet_has_added(lab, lines, counts):
    (lab.folder / "pairs.tsv").write_text("\n".join(lines))
    process = example(lab, "translate", "-n", 1, "--set=user.longest=3", "--", "pairs.tsv")
    process.refuses(1, counts)


@pytest.mark.slow
def test_the_gpt_learns_a_text_that_repeats_on_both_sides_of_the_switch(lab):
    (lab.folder / "text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 4000)
    flags = "--set=user.data=text.txt", "--set=stop.examples=3200", "--set=sync.worth=0"
    process = example(lab, "gpt", *flags).ends()
    assert lab.summary["best"]["metrics"]["loss"] < 0.2
    assert 30 <= lab.summary["sync"]["switched_at"] < 190
    assert "because noise dominates the gradients" in process.err
