"""What a late step costs beside a plain one, apart from the link: python bench/late.py [DEVICE]

One rank trains, and takes the mean with itself. So this times our own work: the codes, the checks
of the loop, and the provisional step. On a GPU the model has 124M weights, and else 3M.
"""

import contextlib
import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
import transformer
from harness import side_by_side

from platoon_like.ddp.devices import device_of
from platoon_like.ddp.late.loop import PlainLoop
from platoon_like.ddp.late.stretch import Stretch
from platoon_like.ddp.peers import Peers

place = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
if on_gpu := place.type == "cuda":
    torch.cuda.set_device(place := torch.device("cuda", place.index or 0))
else:
    torch.set_num_threads(1)
    transformer.VOCABULARY, transformer.WIDTH, transformer.LAYERS = 256, 240, 4
dist.init_process_group("nccl" if on_gpu else "gloo", store=dist.HashStore(), rank=0, world_size=1)
peers = Peers(dist.group.WORLD, device_of(place), ["here"])
tokens = torch.randint(transformer.VOCABULARY, (8, 1025 if on_gpu else 65), device=place)


class Training:
    def __init__(self, bits: int | None) -> None:
        """Without `bits`, its steps are plain."""
        self._model = transformer.Transformer().to(place)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=1e-4, fused=True)
        self._loss().backward()  # type: ignore[no-untyped-call]
        self._loop = PlainLoop(list(self._model.parameters()), peers.device)
        self._stretch = Stretch(self._loop, peers, bits) if bits else None

    def step(self) -> None:
        loop, stretch = self._loop, self._stretch
        self._optimizer.step()
        if stretch:
            loop.after_optimizer(self._optimizer)
        self._optimizer.zero_grad()
        with stretch.forward() if stretch else contextlib.nullcontext():
            loss = self._loss()
        if stretch:
            loop.before_backward()
        with stretch.backward() if stretch else contextlib.nullcontext():
            loss.backward()  # type: ignore[no-untyped-call]
        if stretch:
            with torch.no_grad():
                stretch.hand_over(loop.fault())
                loop.begin_step()
            if stretch.why_ending:
                sys.exit(f"the mean came on time, because {stretch.why_ending}")

    def _loss(self) -> torch.Tensor:
        with torch.autocast(place.type, torch.bfloat16, enabled=on_gpu):
            logits = self._model(tokens[:, :-1])
            return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def five_steps(training: Training) -> Callable[[], None]:
    def run() -> None:
        for _ in range(5):
            training.step()
        peers.device.start(lambda: tokens).wait()  # which follows the last mean
        peers.device.synchronize()

    return run


ways = {"a plain step": None, "late, in 32 bits": 32, "late, in 8 bits": 8}
rivals = {name: five_steps(Training(bits)) for name, bits in ways.items()}
for name, seconds in (times := side_by_side(rivals, lambda: None, calls=1)).items():
    print(f"{name}: {seconds * 200:.1f} ms, {seconds / times['a plain step']:.2f} of a plain step")
peers.device.close()
dist.destroy_process_group()
