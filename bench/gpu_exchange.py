"""The exchange on GPUs beside the card's own copy: python bench/gpu_exchange.py

Bandwidth counts bytes read and written: 16 a float32 weight for an exchange, 8 for a copy.
"""

import sys

import cupy
from harness import Barrier, in_workers, side_by_side, split

from platoon_like import Worker


def measure(worker: Worker, barrier: Barrier, n: int, dtype: str, calls: int) -> dict[str, float]:
    worker.attach({f"t{i}": cupy.ones(length, dtype) for i, length in enumerate(split(n, 128))})
    source, target = cupy.ones(n, "float32"), cupy.ones(n, "float32")

    def copy() -> None:
        target.data.copy_from_device(source.data, source.nbytes)
        cupy.cuda.runtime.deviceSynchronize()

    return side_by_side({"copy": copy, "ours": worker.sync}, barrier, calls, rounds=5)


def main() -> None:
    if not cupy.cuda.is_available():
        sys.exit("this benchmark needs a GPU")
    count = cupy.cuda.runtime.getDeviceCount()
    print(f"{count} × {cupy.cuda.runtime.getDeviceProperties(0)['name'].decode()}")
    alone, every = ["cuda:0"], [f"cuda:{index % count}" for index in range(max(count, 2))]
    print("weights  dtype    center  workers  copy GB/s  ours ms  ours GB/s  share of copy")
    for n, dtype, center, devices, calls in [
        (250_000_000, "float32", "cuda:0", alone, 20),
        (250_000_000, "float16", "cuda:0", alone, 20),
        (25_000_000, "float32", "cuda:0", alone, 50),
        (250_000_000, "float32", "auto", every, 5),
        (250_000_000, "float32", "spread" if count > 1 else ["cuda:0"] * 4, every, 5),
        (250_000_000, "float32", "host", alone, 2),
    ]:
        row = in_workers(measure, devices, n, dtype, calls, center=center)
        copy = 8 * n / row["copy"] / 1e9
        ours = 2 * (4 + cupy.dtype(dtype).itemsize) * n / row["ours"] / 1e9
        print(
            f"{n // 10**6:6}M  {dtype:8} {center!s:7.7} {len(devices):7} {copy:10.0f}"
            f" {row['ours'] * 1e3:8.2f} {ours:10.0f} {ours / copy:14.0%}",
            flush=True,
        )
    print("\nstripe MiB  in flight  share of copy")
    for mib, depth in [(4, 2), (4, 8), (16, 2), (16, 4), (64, 2), (64, 4)]:
        case = 250_000_000, "float32", 20
        row = in_workers(measure, alone, *case, stripe_mib=mib, stripes_in_flight=depth)
        print(f"{mib:10} {depth:10} {2 * row['copy'] / row['ours']:14.0%}", flush=True)


if __name__ == "__main__":
    main()
