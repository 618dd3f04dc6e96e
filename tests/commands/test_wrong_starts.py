"""A script that is started the wrong way is told so at once, with the right command."""

import pytest
import torch

from platoon_like.errors import UsageError
from platoon_like.launcher.script import Script

GUARD = 'import os, helper\nmain = os.environ.get("RANK", "0") == "0"\n'


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "helper").mkdir()
    (tmp_path / "helper/__init__.py").write_text("import json, inner")
    (tmp_path / "inner.py").write_text("")
    return tmp_path


@pytest.mark.parametrize(
    ("script", "command"),
    [(Script("train.py", ["a b"]), "train.py 'a b'"), (Script("train", [], True), "-m train")],
)
def test_a_script_for_torchrun_is_refused(folder, script, command):
    (folder / "train.py").write_text(GUARD)
    with pytest.raises(UsageError, match=f"`platoon-like torchrun --nproc-per-node N {command}`"):
        script.require_a_worker()


def test_a_worker_may_be_made_by_anything_that_the_script_imports(folder, capsys):
    (folder / "train.py").write_text(GUARD)
    (folder / "inner.py").write_text("from platoon_like import Worker")
    Script("train.py", []).require_a_worker()
    assert not capsys.readouterr().err


def test_a_module_may_import_its_worker_from_its_own_package(folder, capsys):
    (folder / "helper/train.py").write_text("from . import loop\n'RANK'")
    (folder / "helper/loop.py").write_text("import platoon_like")
    Script("helper.train", [], True).require_a_worker()
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "text", ["import helper", GUARD + "import elsewhere", GUARD + "sys.path.append('lib')"]
)
def test_another_script_that_seems_to_make_no_worker_gets_a_warning(folder, capsys, text):
    (folder / "train.py").write_text(text)
    Script("train.py", []).require_a_worker()
    warning = capsys.readouterr().err
    assert "train.py does not seem to make a platoon_like.Worker" in warning
    assert "a trainer's script with `platoon-like torchrun --nproc-per-node N train.py`" in warning


def test_a_worker_under_torchrun_is_refused(lab):
    script = lab.script("platoon_like.Worker()")
    process = lab.python(script, "--lr", 1, WORLD_SIZE="8", LOCAL_WORLD_SIZE="4", LOCAL_RANK="1")
    process.refuses(2, "`platoon-like run train.py -n 4 -- --lr 1`")


def test_training_before_attach_brings_a_warning(join):
    join()
    optimizer = torch.optim.SGD([torch.zeros(1)])
    with pytest.warns(UserWarning, match="trains a model that is not attached"):
        for _ in range(10):
            optimizer.step()
