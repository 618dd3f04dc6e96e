"""Coding weights in fewer bits, beside a copy of them: python bench/bits.py [DEVICE]"""

import functools
import sys

import torch
from harness import side_by_side

from platoon_like.cluster import bits as one_bit
from platoon_like.ddp import codes

WEIGHTS = 25_000_000

torch.set_num_threads(1)
device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
own, mean = torch.randn(2, WEIGHTS, device=device)
signs = one_bit.encode(own, mean)
two_codes = torch.stack([signs, signs])


def code_and_decode(code: torch.Tensor) -> None:
    codes.encode(own, code)
    codes.decode(code[None], mean)


rivals = {
    "a copy": lambda: mean.copy_(own),
    **{
        f"coding and decoding, {bits}-bit": functools.partial(
            code_and_decode, codes.empty(codes.blocks_of(WEIGHTS), bits, device)
        )
        for bits in (16, 8, 1)
    },
    "a join: encoding a difference": lambda: one_bit.encode(own, mean),
    "a join: decoding one code": lambda: one_bit.decode(signs, [1], mean, out=own),
    "a join: adding two codes": lambda: one_bit.decode(two_codes, [0.5, 0.5], mean, out=mean),
}
finishing = {
    name: lambda call=call: (call(), torch.get_device_module(device).synchronize())
    for name, call in rivals.items()
}
for name, seconds in (times := side_by_side(finishing, lambda: None, calls=1)).items():
    print(f"{name}: {seconds * 1000:.1f} ms, {seconds / times['a copy']:.2f} of a copy's time")
