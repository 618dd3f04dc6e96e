"""The CUDA path. `cuda_lab` tests run twice: over the CuPy double, and on a GPU if there is one."""

import itertools
import platform
import re
from collections import defaultdict
from unittest.mock import ANY

import pytest
import scenarios
from safetensors.numpy import load_file
from scenarios import ON_GPU, ON_HOST, PATHS

from platoon_like.center import native
from platoon_like.hardware import driver


def spread_over_gpus(lab, workers, center):
    """Several GPUs where the center can be on the host, else one, which needs no peer access."""
    return [f"cuda:{rank % lab.gpus if center == 'host' else 0}" for rank in range(workers)]


def reaches(lab, gpu):
    """Whether that GPU and all before it have peer access to each other."""
    pairs = itertools.permutations(range(gpu + 1), 2)
    return "DOUBLE_KERNEL" in lab.env or all(driver.can_access(*pair) for pair in pairs)


@pytest.mark.parametrize("path", PATHS)
def test_every_dtype_matches_numpy(cuda_lab, path):
    where, center = PATHS[path]
    process = scenarios.match_numpy(cuda_lab, where, "cuda:0", sync__center=center)
    assert cuda_lab.summary["center"] == center
    assert ("cannot pin" in process.err) == (path == "staged-to-gpu")


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.slow
def test_contending_workers_conserve_x_plus_c(cuda_lab, path):
    where, center = PATHS[path]
    devices = spread_over_gpus(cuda_lab, 4, center)
    scenarios.contend(cuda_lab, where, devices, 500_000, sync__center=center)


@pytest.mark.parametrize("center", ["cuda:0", "host"])
@pytest.mark.slow
def test_no_snapshot_holds_half_an_exchange(cuda_lab, center):
    devices = spread_over_gpus(cuda_lab, 2, center)
    scenarios.snapshots_are_whole(cuda_lab, ON_GPU, devices, 800_000, sync__center=center)


@pytest.mark.parametrize("where", [ON_GPU, ON_HOST], ids=["on GPUs", "on the host"])
def test_shards_on_one_gpu_and_on_others_conserve_x_plus_c(cuda_lab, where):
    others = [gpu for gpu in range(cuda_lab.gpus) if not gpu or reaches(cuda_lab, gpu)]
    shards, devices = [f"cuda:{gpu}" for gpu in (0, 0, *others)], ["cuda:0", f"cuda:{others[-1]}"]
    scenarios.contend(cuda_lab, where, devices, 100_000, sync__center=shards)
    assert cuda_lab.summary["center"] == ",".join(shards)


def test_only_float32_loses_its_subnormals(cuda_lab):
    script = """
        worker = platoon_like.Worker()
        tiny = {kind: np.finfo(kind).smallest_subnormal * 4 for kind in ("float16", "float32")}
        worker.attach(model := {kind: put(np.zeros(1, kind)) for kind in tiny})
        for kind, value in tiny.items():
            fill(model[kind], [value])
        worker.sync()
        worker.pull()
        mark("shares", [float(get(model[kind])[0] / value) for kind, value in tiny.items()])
    """
    cuda_lab.run((ON_GPU, script), "--alpha=0.5", n=1)
    assert cuda_lab.value("shares") == [0.5, 0 if platform.machine() == "x86_64" else ANY]


@pytest.mark.slow
def test_divergence_names_the_tensor(cuda_lab):
    script = """
        worker = platoon_like.Worker()
        model = {name: put(np.zeros(50_000, "float32")) for name in "abc"}
        worker.attach(model)
        fill(model["b"], np.full(50_000, np.inf))
        worker.sync()
    """
    cuda_lab.launch((ON_GPU, script), n=1).refuses(1, "'b' holds NaN or infinity")


@pytest.mark.slow
def test_a_worker_killed_inside_a_pass_leaves_a_center_that_the_others_can_use(cuda_lab):
    script = """
        import threading
        worker = platoon_like.Worker()
        model, ones = {"w": put(np.zeros(16_000_000, "float32"))}, np.ones(16_000_000, "float32")
        worker.attach(model)
        walk = worker._participant.replica._pass

        def die_in_a_pass():
            while not 0 < walk.state.done < walk.stripes.count // 2: pass
            os.kill(os.getpid(), 9)

        worker.step()
        if worker.rank == 1 and worker.steps == 1:
            threading.Thread(target=die_in_a_pass).start()
            while True:
                fill(model["w"], ones)
                worker.sync()
        barrier("restarted")
        for _ in range(8):
            fill(model["w"], ones)
            worker.sync()
        worker.finish()
    """
    settings = {"sync__center": "cuda:0", "sync__stripe_mib": 1, "sync__alpha": 0.5}
    cuda_lab.run((ON_GPU, script), "--devices=cuda:0,cuda:0", n=None, **settings)
    assert [event["rank"] for event in cuda_lab.events("loss")] == [1]
    center = load_file(cuda_lab.dir / "center.safetensors")["w"]
    assert 0.99 < center.min() <= center.max() <= 1


def watch_locks(lab, kind, in_flight, make_pass):
    """For each kernel, its stripe and the locks held; then the locks and the work left over."""
    script = f"""
        import ctypes, cupy
        from platoon_like.system import shared_memory
        from platoon_like.center import cuda_passes, native, passes
        from platoon_like.ipc.block import Block
        from platoon_like.worker.adapters.arrays import ArrayModel

        name = f"/platoon-like-test-{{os.getpid()}}"
        block, host = Block.create(name), shared_memory.create(name + "c", 5 * 4096)
        shared_memory.remove(name), shared_memory.remove(name + "c")
        locks = ctypes.addressof(block.locks)
        on_gpu = "{kind}" == "KernelPass"
        center = cupy.cuda.Memory(5 * 4096).ptr if on_gpu else shared_memory.address(host)
        survey = ArrayModel({{"w": cupy.asarray(np.ones(5 * 1024, "float32"))}}).survey()
        stripes = passes.Stripes([center], 20480, 4096, locks, lambda: check(), 0, 1, {in_flight})
        walk = cuda_passes.{kind}(stripes, "cuda:0")
        walk.bind(survey.layout.rows(survey.addresses))
        runtime = cupy.cuda.runtime

        owner = lambda stripe: ctypes.c_int.from_address(locks + 64 * stripe).value
        held = lambda: [stripe for stripe in range(5) if owner(stripe)]
        seen, check = [], int
        cupy.before_kernel = lambda begin, end: seen.append([begin // 4096, held()])
    """
    end = 'mark("seen", [seen, held(), len(cupy.cuda.runtime.queue)])'
    lab.python(lab.script(script, make_pass, end)).ends()
    return lab.value("seen")


BLOCKING = """
    try:
        walk.run(native.Op.EXCHANGE, 0.5)
    except (KeyboardInterrupt, RuntimeError) as error:
        mark("error", str(error))
"""
IN_BACKGROUND = """
    from platoon_like.center.background import Background
    background = Background(block.address_of("halt"))
    background.start(walk, native.Op.EXCHANGE, 0.5, 0)
    try:
        background.finish()
    except RuntimeError as error:
        mark("error", str(error))
"""


EITHER = pytest.mark.parametrize("how", [BLOCKING, IN_BACKGROUND], ids=["blocking", "background"])


@EITHER
@pytest.mark.parametrize(
    ("kind", "in_flight"), [("KernelPass", 2), ("KernelPass", 8), ("PinnedPass", 3)]
)
def test_over_the_double_each_kernel_runs_under_its_lock(double_lab, how, kind, in_flight):
    locks = [[stripe, list(range(stripe, min(stripe + in_flight, 5)))] for stripe in range(5)]
    assert watch_locks(double_lab, kind, in_flight, how) == [locks, [], 0]


@EITHER
def test_over_the_double_a_staged_stripe_is_alone_under_its_lock(double_lab, how):
    double_lab.env["DOUBLE_REFUSES"] = "register"
    locks = [[stripe, [stripe]] for stripe in range(5)]
    assert watch_locks(double_lab, "PinnedPass", 2, how) == [locks, [], 0]


def test_over_the_double_ctrl_c_frees_the_locks_once_the_kernels_are_done(double_lab):
    script = """
    other = native.Walk(locks=locks, pid=1, ticket=-1)
    native.take(ctypes.addressof(other), 3)
    def check(): raise KeyboardInterrupt
    """
    seen = [[0, [0, 1, 3]], [1, [1, 2, 3]], [2, [2, 3]]]
    assert watch_locks(double_lab, "KernelPass", 2, script + BLOCKING) == [seen, [3], 0]


@EITHER
def test_over_the_double_a_failed_launch_frees_the_locks(double_lab, how):
    double_lab.env["DOUBLE_REFUSES"] = "launch"
    assert watch_locks(double_lab, "KernelPass", 2, how) == [[], [], 0]
    assert "CUDA error 700" in double_lab.value("error")


def test_over_the_double_a_background_pass_waits_for_one_stream_and_holds_no_lock(double_lab):
    script = """
    runtime.queue.append(lambda: seen.append(["backward", held()]))
    walk.follow(0)
    assert not seen
    """
    end = "    assert runtime.device_waits == 0"
    seen, _, _ = watch_locks(double_lab, "KernelPass", 2, script + IN_BACKGROUND + end)
    assert seen[:2] == [["backward", []], [0, [0, 1]]]


@pytest.mark.parametrize(
    ("where", "center"), [(ON_GPU, "cuda:1"), (ON_GPU, "host"), (ON_HOST, "cuda:1")]
)
def test_over_the_double_a_process_has_a_context_on_its_own_gpu_alone(double_lab, where, center):
    script = """
        from concurrent.futures import ThreadPoolExecutor
        worker = platoon_like.Worker()
        worker.attach({"w": put(np.ones(3))}, validate=lambda model: {"loss": 0})
        ThreadPoolExecutor().submit(worker.sync).result()
        worker.finish()
    """
    double_lab.env["DOUBLE_BUSES"] = "1A,1B,1C"
    double_lab.run((where, script), "--devices=cuda:1,cuda:2", sync__center=center)
    contexts = defaultdict(set)
    for path in double_lab.folder.glob("context-*"):
        _, pid, gpu = path.name.split("-")
        contexts[int(pid)].add(int(gpu))
    assert [contexts[worker["pid"]] for worker in double_lab.summary["workers"]] == [{1}, {2}]
    controller = double_lab.events("start")[0]["pid"]
    assert contexts.pop(controller, set()) == (set() if center == "host" else {1})
    assert all(gpus in ({1}, {2}) for gpus in contexts.values())  # the helpers' too


@pytest.mark.parametrize(
    ("where", "refuses", "center"),
    [(ON_GPU, "", "cuda:0"), (ON_GPU, "peer", "host"), (ON_HOST, "", "host")],
)
@pytest.mark.slow
def test_over_the_double_the_default_is_a_worker_a_gpu(double_lab, where, refuses, center):
    double_lab.env["DOUBLE_REFUSES"] = refuses
    double_lab.run((where, "platoon_like.Worker().attach({'w': put(np.ones(3))})"), n=None)
    assert double_lab.summary["center"] == center
    assert [worker["device"] for worker in double_lab.summary["workers"]] == ["cuda:0", "cuda:1"]


@pytest.mark.parametrize(
    ("refuses", "setup", "status", "message"),
    [
        ("ipc", "", 1, 'set sync.center = "host"'),
        ("peer", "", 2, "not every GPU can reach"),
        ("", "cupy.cuda.runtime.setDevice(0)", 1, "move it to worker.device"),
    ],
)
@pytest.mark.slow
def test_over_the_double_unusable_setups_are_refused(double_lab, refuses, setup, status, message):
    double_lab.env["DOUBLE_REFUSES"] = refuses
    script = f"""
        worker = platoon_like.Worker()
        {setup}
        worker.attach({{"w": put(np.ones(3))}})
    """
    double_lab.launch((ON_GPU, script), sync__center="spread").refuses(status, message)


class Compiled(Exception):
    """Carries the machine code and the PTX out of CuPy, before it would load them into a GPU."""


def compile_as_a_raw_kernel(architecture, monkeypatch):
    """Run CuPy's own compiler, so that NVRTC gets every option that CuPy adds to ours."""
    from cupy._core import core
    from cupy.cuda import compiler, nvrtc

    from platoon_like.center import cuda_passes

    def stop(program, get_cubin=nvrtc.getCUBIN):
        raise Compiled(get_cubin(program), nvrtc.getPTX(program).decode())

    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "1")
    monkeypatch.setattr(nvrtc, "getCUBIN", stop)
    choose_target = compiler._get_arch_for_options_for_nvrtc.__wrapped__  # its cache needs a GPU
    monkeypatch.setattr(compiler, "_get_arch_for_options_for_nvrtc", choose_target)
    with pytest.raises(Compiled) as compiled:
        source, options = native.kernel_source(), cuda_passes.OPTIONS
        core.compile_with_cache(source, options, architecture, prepend_cupy_headers=False)
    return compiled.value.args


@pytest.mark.parametrize(
    "architecture",
    ["90", *(pytest.param(n, marks=pytest.mark.slow) for n in ("75", "80", "100", "120"))],
    ids="sm_{}".format,
)
def test_cupy_compiles_the_kernel_and_the_launcher_fits_it(architecture, monkeypatch):
    cubin, ptx = compile_as_a_raw_kernel(architecture, monkeypatch)
    assert cubin.startswith(b"\x7fELF") and f".target sm_{architecture}\n" in ptx
    assert ".ftz." in ptx  # from an option that CuPy adds
    assert "fma." not in ptx and ".local" not in ptx

    declared = re.findall(r"\.param [\w. ]*?\.([bu]\d+) [\w. ]*kernel_param_\d(.*?),?\n", ptx)
    region_bytes = native.Walk.shards.offset
    assert declared == [("b8", f"[{region_bytes}]"), *[("u64", "")] * 3]


@pytest.mark.parametrize("path", PATHS)
def test_gradients_of_every_dtype_are_averaged_by_their_examples(cuda_lab, path):
    script = """
        worker = platoon_like.Worker()
        kinds = {"a": "float32", "b": "float16", "c": "float64"}
        model = {name: put(np.zeros(70_001, kind)) for name, kind in kinds.items()}
        worker.attach(model)
        ramp = np.arange(70_001) % 64
        while worker.running:
            examples, step = 1 + 2 * worker.rank, worker.steps + 1
            values = step * ramp * (1 + 4 * worker.rank)
            mine = {name: put(values.astype(kind)) for name, kind in kinds.items()}
            worker.average_gradients(mine, examples=examples)
            for name, mean in mine.items():
                assert np.array_equal(get(mean), step * 4 * ramp)
                fill(model[name], get(model[name]) - get(mean))
            worker.step(examples)
        worker.finish()
    """
    where, center = PATHS[path]
    devices = ",".join(spread_over_gpus(cuda_lab, 2, center))
    settings = {"sync__center": [center] * 2, "sync__stripe_mib": 0.2, "stop__examples": 12}
    cuda_lab.run((where, script), "--rule=allreduce", "--devices", devices, n=None, **settings)
    for weights in load_file(cuda_lab.dir / "center.safetensors").values():
        assert weights.tolist() == [-24 * (i % 64) for i in range(70_001)]
