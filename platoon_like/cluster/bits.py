"""The one-bit code. A block of 64 elements becomes their signs and their mean size, in ten bytes.

A code is a tensor of (blocks, 10) bytes. The size is a bfloat16, rounded down.
Float32 on a CPU goes through native/bits.h. All else goes through PyTorch, on its own device.
Decoding gives the same bits either way, so the machines' copies of a mean cannot drift apart.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from platoon_like.center import native

BLOCK = 64
SIGN_BYTES, BYTES = 8, 10
CHUNK_BLOCKS = 2**18  # blocks that PyTorch codes at once, for few launches and small temporaries


def encode(values: Tensor, base: Tensor | None = None) -> Tensor:
    """The code of `values - base`, in which whatever is not finite counts as 0."""
    code = torch.empty(len(values) // BLOCK, BYTES, dtype=torch.uint8, device=values.device)
    if _is_native(values):
        start = None if base is None else base.data_ptr()
        native.encode(values.data_ptr(), start, code.data_ptr(), len(code))
        return code
    for blocks, span in _chunks(len(code)):
        change = values[span] if base is None else values[span] - base[span]
        change = change.float().nan_to_num(0, 0, 0).view(-1, BLOCK)
        signs = change.signbit().view(-1, SIGN_BYTES, 8) * _bit_values(values.device)
        sizes = change.abs_().div_(BLOCK).sum(1, keepdim=True)
        code[blocks, :SIGN_BYTES] = signs.sum(2, dtype=torch.uint8)
        code[blocks, SIGN_BYTES:] = sizes.view(torch.uint8)[:, 2:]
    return code


def decode(codes: Tensor, factors: Sequence[float], base: Tensor, out: Tensor) -> None:
    """Set `out` to `base` plus each of the `codes` times its factor. `out` may be `base` itself."""
    codes = codes.view(len(factors), -1, BYTES).to(out.device)
    if _is_native(out):
        weights = torch.tensor(factors, dtype=torch.float32, device="cpu")
        given = codes.data_ptr(), weights.data_ptr(), len(factors)
        native.decode(*given, base.data_ptr(), out.data_ptr(), codes.size(1))
        return
    for blocks, span in _chunks(codes.size(1)):
        total = torch.zeros_like(out[span], dtype=torch.float32).view(-1, BLOCK)
        for code, weight in zip(codes[:, blocks], factors, strict=True):
            sizes = code[:, SIGN_BYTES:].contiguous().view(torch.bfloat16).float() * weight
            signs = code[:, :SIGN_BYTES, None] & _bit_values(out.device)
            total += torch.where(signs.view(-1, BLOCK) > 0, -sizes, sizes)
        torch.add(base[span], total.view(-1), out=out[span])


def _is_native(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32


def _bit_values(device: torch.device) -> Tensor:
    return 1 << torch.arange(8, dtype=torch.uint8, device=device)


def _chunks(blocks: int) -> list[tuple[slice, slice]]:
    """Cut a code into chunks. Each is given as a slice of blocks and as a slice of elements."""
    pairs = ((first, first + CHUNK_BLOCKS) for first in range(0, blocks, CHUNK_BLOCKS))
    return [(slice(begin, end), slice(begin * BLOCK, end * BLOCK)) for begin, end in pairs]
