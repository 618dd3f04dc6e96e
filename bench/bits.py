"""The one-bit coding of joins, beside a copy of the same weights: python bench/bits.py [DEVICE]"""

import sys

import torch
from harness import side_by_side

from platoon_like.cluster import bits

WEIGHTS = 2**26

torch.set_num_threads(1)
device = sys.argv[1] if sys.argv[1:] else "cpu"
own, mean = torch.randn(2, WEIGHTS, device=device)
code = bits.encode(own, mean)
codes = torch.stack([code, code])
rivals = {
    "a copy": lambda: mean.copy_(own),
    "encoding a difference": lambda: bits.encode(own, mean),
    "decoding one code": lambda: bits.decode(code, [1], mean, out=own),
    "adding two codes": lambda: bits.decode(codes, [0.5, 0.5], mean, out=mean),
}
finishing = {
    name: lambda call=call: (call(), torch.get_device_module(device).synchronize())
    for name, call in rivals.items()
}
for name, seconds in (times := side_by_side(finishing, lambda: None, calls=1)).items():
    print(f"{name}: {seconds * 1000:.1f} ms, {seconds / times['a copy']:.2f} of a copy's time")
