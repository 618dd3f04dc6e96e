"""Checks of the center that hold wherever it and the weights lie.

A script gets `put(array)`, which moves a NumPy array to the weights' device, and `get` and `fill`.
"""

import shutil

import numpy as np
from safetensors.numpy import load_file

ON_HOST = """
    put, get = np.array, np.array
    def fill(array, values): array[...] = values
"""
ON_GPU = """
    import cupy
    put = cupy.asarray
    def get(array): return array.get()
    def fill(array, values): array.set(np.ascontiguousarray(values, array.dtype))
"""


def contend(lab, where, devices, weights, **settings):
    """Workers exchange without a pause: x + c is conserved, and no snapshot is torn.

    Each worker's weights are all one value. Under one global lock they stay so, and a pass that
    overtook another, or a snapshot of half an exchange, would show as two values.
    """
    script = f"""
        worker = platoon_like.Worker()
        sizes = [{weights} // 3, 1, {weights} // 2 + 1, 1001]
        model = {{f"t{{i}}": put(np.zeros(n)) for i, n in enumerate(sizes)}}

        def level(model):
            low, high = (f([f(get(a)) for a in model.values()]) for f in (np.min, np.max))
            return {{"loss": low, "spread": high - low}}

        worker.attach(model, validate=level)
        barrier("attached")
        added = 0
        for turn in range(8):
            now = level(model)
            assert now["spread"] == 0
            added += (gain := (worker.rank + 1) * (turn + 1))
            for array in model.values():
                fill(array, np.full(array.shape, now["loss"] + gain))
            for _ in range(5):
                worker.sync()
        mark(f"mass-{{worker.rank}}", [level(model)["loss"], added])
        barrier("done")
        worker.finish()
    """
    process = lab.launch((where, script), "--devices", ",".join(devices), n=None, **settings)
    process.ends()
    center = np.concatenate(list(load_file(lab.dir / "center.safetensors").values()))
    masses, added = zip(*(lab.value(f"mass-{rank}") for rank in range(len(devices))), strict=True)
    assert center.min() == center.max() > 0
    np.testing.assert_allclose(sum(masses) + center[0], sum(added), rtol=1e-12)
    assert [worker["syncs"] for worker in lab.summary["workers"]] == [40] * len(devices)
    return process


def match_numpy(lab, where, device, **settings):
    """One exchange of every dtype at odd lengths, then a validation and the saved files."""
    script = """
        from safetensors.numpy import save_file
        worker = platoon_like.Worker()
        rng = np.random.default_rng(0)
        draw = lambda: {
            f"{t}-{n}": rng.normal(size=n).astype(t)
            for t in ("float16", "float32", "float64") for n in (1, 3, 255, 8193, 200_001)
        }
        c, x = draw(), draw()
        model = {name: put(array) for name, array in c.items()}
        worker.attach(model, validate=lambda m: {"loss": get(m["float64-1"])[0]})
        for name, array in model.items():
            fill(array, x[name])
        worker.step()
        for name, arrays in ("c", c), ("x", x), ("after", {k: get(v) for k, v in model.items()}):
            save_file(arrays, f"{name}.safetensors")
        worker.finish()
    """
    settings |= {"sync__alpha": 0.3, "sync__tau": 1, "validation__every": 1}
    process = lab.launch((where, script), "--devices", device, n=None, **settings).ends()
    c, x, after = (load_file(lab.folder / f"{name}.safetensors") for name in ("c", "x", "after"))
    center, best = (load_file(lab.dir / f"{name}.safetensors") for name in ("center", "best"))
    for name in c:
        if c[name].dtype == np.float16:
            wide_x, wide_c = x[name].astype(np.float32), c[name].astype(np.float32)
            exact = wide_x - np.float32(0.3) * (wide_x - wide_c)
            np.testing.assert_allclose(after[name], exact, rtol=2**-10, atol=2**-24)
            expected = (wide_c + (wide_x - after[name])).astype(np.float16)
        else:
            d = c[name].dtype.type(0.3) * (x[name] - c[name])
            np.testing.assert_array_equal(after[name], x[name] - d)
            expected = c[name] + d
        np.testing.assert_array_equal(center[name], expected)
        np.testing.assert_array_equal(best[name], expected)
    assert lab.summary["best"]["metrics"]["loss"] == center["float64-1"][0]
    return process


def snapshots_are_whole(lab, where, devices, weights, **settings):
    """A validator takes 25 snapshots while workers keep changing the center."""
    script = f"""
        worker = platoon_like.Worker()
        model = {{"w": put(np.zeros({weights}, "float32"))}}
        spread = lambda m: {{"loss": get(m["w"])[0], "spread": np.ptp(get(m["w"]))}}
        worker.attach(model, validate=spread)
        while worker.running:
            fill(model["w"], np.full({weights}, np.random.rand()))
            for _ in range(5):
                worker.step()
        worker.finish()
    """
    settings |= {"sync__tau": 1, "validation__device": devices[0]}
    process = lab.launch((where, script), "--devices", ",".join(devices), n=None, **settings)
    lab.training(len(devices))
    levels = set()
    while len(levels) < 25:
        metrics = lab.client.valid()["metrics"]
        assert metrics["spread"] == 0
        levels.add(metrics["loss"])
    lab.client.stop()
    process.ends()


def pytorch_repeats_across_a_resume(lab, device):
    """With an optimizer, a scheduler, running statistics, dropout and a loader's process."""
    script = """
        import torch
        worker, nn = platoon_like.Worker(), torch.nn
        data = torch.utils.data.TensorDataset(torch.randn(203, 6), torch.randn(203, 1))
        model = nn.Sequential(nn.Linear(6, 9), nn.BatchNorm1d(9), nn.Dropout(), nn.Linear(9, 1))
        optimizer = torch.optim.AdamW(model.to(worker.device).parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        worker.attach(model, optimizer, state={"scheduler": scheduler})
        loader = worker.loader(data, 4, num_workers=1)
        for epoch in worker.epochs():
            for x, y in loader:
                optimizer.zero_grad()
                (model(x.to(worker.device)) - y.to(worker.device)).square().mean().backward()
                optimizer.step()
                worker.step()
            scheduler.step()
        worker.finish()
    """

    def center_after(examples, *flags):
        devices = f"--devices={device},{device}"
        lab.run(script, devices, *flags, n=None, run__deterministic=True, stop__examples=examples)
        return (lab.dir / "center.safetensors").read_bytes()

    expected = center_after(700)
    shutil.rmtree(lab.dir)
    assert center_after(300) != expected
    assert center_after(700, "--resume") == expected


FORBID_PINNING = """
    import cupy
    def refuse(*_): raise cupy.cuda.runtime.CUDARuntimeError(1)
    cupy.cuda.runtime.hostRegister = refuse
"""
# Where the weights are, and where the center is.
PATHS = {
    "ipc": (ON_GPU, "cuda:0"),
    "pinned": (ON_GPU, "host"),
    "staged-to-gpu": (ON_GPU + FORBID_PINNING, "host"),
    "staged-to-host": (ON_HOST, "cuda:0"),
}
