"""The manual's calculated figures follow from what the code chooses today."""

import runpy

import pytest
from lab import ROOT


@pytest.mark.parametrize("page", ["auto.md", "machines.md"])
def test_the_page_has_the_table_that_the_script_prints(page):
    table = runpy.run_path(ROOT / "bench/gpu_estimate.py")["tables"]()[page]
    assert table in (ROOT / "docs" / page).read_text(), "paste in bench/gpu_estimate.py's output"
