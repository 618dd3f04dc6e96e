import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from platoon_like import Controller, Error
from platoon_like.config import entries, resolve
from platoon_like.config.schema import Sync
from platoon_like.config.settings import next_change, settings_at
from platoon_like.hardware import driver

CLEAN = '[sync]\nrule = "easgd"\ntau = 4\n[stop]\nexamples = 1000000\n[user]\nName = "Été"\n'


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(driver, "gpu_count", lambda: 0)


def read(tmp_path, text, *flags):
    path = tmp_path / "run.toml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    layer = [entries.checked(*entries.parse_assignment(flag)) for flag in flags]
    return resolve.resolve(entries.from_file(path), layer)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("easgd", "EASGD"),
        CLEAN.replace("1000000", "1e6"),
        CLEAN.replace("= 4", "= 4.0"),
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, text):
    config = read(tmp_path, text)
    assert config == read(tmp_path, CLEAN)
    assert (config.sync.tau, config.stop.examples, config.user) == (4, 10**6, {"Name": "Été"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[sync]\ntau = = 3\n", "line 2"),
        ('[sync]\n\nrule = "easgd', "line 3"),
        ("[sync]\ntua = 3", "unknown key sync.tua; the nearest is sync.tau"),
        ("[sync]\nlr = 3", "the nearest is sync.eta"),
        ("[stop]\npatience = 3", "the nearest is validation.patience"),
        ("tau = 3", "unknown key tau; the nearest is sync.tau"),
        ("[valid]\nevery = 3", "unknown section [valid]; the nearest is [validation]"),
        ("sync = 3", "sync must be a section"),
        ('[sync]\ntau = "4"', "sync.tau must be a whole number"),
        ("[sync]\ntau = 0", "sync.tau must be a whole number, at least 1"),
        ("[sync]\ntau = 2.5", "not 2.5"),
        ("[sync]\ntau = true", "not true"),
        ("[sync]\nalpha = 1.5", "sync.alpha must be a number from 0 to 1"),
        ("[sync]\nalpha = nan", "sync.alpha"),
        ("[sync]\neta = inf", "sync.eta"),
        ("[sync]\nalpha = 0.1\nrho = 1", "sync.alpha and sync.rho"),
        ("[sync]\nbeta = 3", "sync.beta gives alpha = beta / 2 workers = 1.5"),
        ("[sync]\nrho = 1\neta = [[0, 0.01], [5, 0.2]]", "rho * tau * eta = 2"),
        ("[sync]\ntau = [[5, 1]]", "must start at 0 and rise"),
        ("[sync]\ntau = [[0, 1], [9, 2], [9, 3]]", "must start at 0 and rise"),
        ("[sync]\ntau = [[0, 0]]", "sync.tau"),
        ('[sync]\nrule = "sgd"', "sync.rule must be one of easgd, asgd"),
        ('sync.center = ["host", "cuda:0"]', "sync.center mixes the host with GPUs"),
        ("sync.center = []", "or a list of up to 64 shards"),
        ('[sync]\ncenter = "cuda:0"', "sync.center needs cuda:0, which is not there"),
        ('[run]\ndevices = ["cuda:7"]', "run.devices needs cuda:7"),
        ("[run]\ndevices = [0, 1]", 'like "cuda:0"'),
        ('[run]\nworkers = 3\ndevices = ["cpu"]', "run.workers is 3 but run.devices lists 1"),
        ("[run]\nworkers = 1e9", "from 1 to 256"),
        ("[stop]\nexamples = 1e300", "stop.examples"),
        ("[sync]".encode("utf-16"), "line 1 is not UTF-8"),
        pytest.param("#" * 2**21, "1 MiB at most", id="huge"),
    ],
)
def test_a_bad_config_names_the_cause(tmp_path, text, message):
    with pytest.raises(Error) as raised:
        read(tmp_path, text)
    assert message in str(raised.value)
    assert raised.value.exit_status == 2


def test_flags_override_the_file_and_replace_its_alternatives(tmp_path):
    text = (
        '[sync]\nbeta = 0.5\n[run]\ndevices = ["cpu"]\n[user]\na = 1\n"b.c" = 2\n[user.net]\nx = 1'
    )
    config = read(tmp_path, text, "sync.alpha=.25", "run.workers=3", "user.net.y=wide")
    assert (config.sync.alpha, config.sync.beta) == (0.25, None)
    assert config.run.devices == ["cpu"] * 3
    assert config.user == {"a": 1, "b.c": 2, "net": {"x": 1, "y": "wide"}}


@given(st.dictionaries(st.text(), st.text() | st.integers(-99, 99) | st.floats(allow_nan=False)))
def test_the_resolved_config_reads_back_the_same(user):
    config = resolve.resolve(entries.from_tables({"sync": {"tau": [[0, 9], [5, 2]]}, "user": user}))
    assert resolve.load(resolve.dump(config)) == config


def test_a_controller_refuses_a_bad_config_before_writing_anything(tmp_path):
    with pytest.raises(Error, match=r"sync\.tau"):
        Controller(tmp_path / "run", {"sync": {"tau": 0}})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("strength", [{"alpha": 0.225}, {"beta": 0.9}, {"rho": 0.45}])
def test_alpha_beta_and_rho_say_the_same(strength):
    now = settings_at(Sync(tau=10, eta=0.05, **strength), 0, workers=4, rate=7.0)
    assert (now.alpha, now.beta, now.rho) == pytest.approx((0.225, 0.9, 0.45))


def test_schedules_move_on_at_their_examples():
    sync = Sync(rho=1.0, tau=[(0, 64), (1000, 4)], eta=[(0, 0.01), (50, 0.001)])
    alphas = [settings_at(sync, n, 2, None).alpha for n in (49, 50, 999, 1000)]
    assert alphas == pytest.approx([0.64, 0.064, 0.064, 0.004])
    assert [next_change(sync, n) for n in (0, 50)] == [50, 1000]


def test_numpys_values_count_as_pythons():
    tables = {"sync": {"tau": np.array([[0, 8], [99, 2]]), "alpha": np.float32(0.5)}}
    tables["run"] = {"deterministic": np.True_}
    config = resolve.resolve(*entries.from_arguments(tables, np.int64(3)))
    assert (config.sync.tau, config.sync.alpha) == ([(0, 8), (99, 2)], 0.5)
    assert config.run.deterministic is True and config.run.devices == ["cpu"] * 3
