"""Floats in 32, 16, 8 or 1 bits. A code is a tensor of bytes, with a row for each block of 64.

- 32 and 16 bits are float32 and bfloat16.
- With 8 bits, an element is r|r| times its block's scale, for a whole r from -127 to 127. Even
  steps would lose whatever is under 1/254 of the block's largest element, and Adam would then
  never train those weights. Squares keep all that is over 1/64,000 of it.
- One bit is the code of cluster/bits.py.

An infinity or a NaN leaves at least its own element not finite. Decoding rounds alike on every
device, so ranks that decode the same bytes are equal to the bit.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from platoon_like.center import native
from platoon_like.cluster import bits as one_bit
from platoon_like.cluster.bits import BLOCK

BLOCK_BYTES = {32: 4 * BLOCK, 16: 2 * BLOCK, 8: BLOCK + 2, 1: one_bit.BYTES}
CHUNK_BLOCKS = 2**17  # that are worked on at once, which bounds the temporary tensors to 32 MiB
LARGEST_ROOT = 127

_BITS = {size: bits for bits, size in BLOCK_BYTES.items()}
_FLOATS = {32: torch.float32, 16: torch.bfloat16}


def blocks_of(elements: int) -> int:
    return -(-elements // BLOCK)


def empty(blocks: int, bits: int, device: torch.device) -> Tensor:
    return torch.empty(blocks, BLOCK_BYTES[bits], dtype=torch.uint8, device=device)


def encode(values: Tensor, code: Tensor) -> None:
    """Fill `code`, whose width gives the bits, from flat `values`. Zeros fill their last block."""
    for blocks, part in _chunks(values):
        if missing := -len(part) % BLOCK:
            part = torch.nn.functional.pad(part, (0, missing))
        _encode_blocks(part.float().view(-1, BLOCK), code[blocks])


def decode(codes: Tensor, out: Tensor, factor: float = 1.0) -> None:
    """Fill the flat `out` with `factor` times the sum of `codes` over their first axis."""
    for blocks, part in _chunks(out):
        if part.dtype == torch.float32 and not len(part) % BLOCK:
            _decode_blocks(codes[:, blocks], part.view(-1, BLOCK), factor)
        else:
            whole = part.new_empty(blocks_of(len(part)), BLOCK, dtype=torch.float32)
            _decode_blocks(codes[:, blocks], whole, factor)
            part.copy_(whole.view(-1)[: len(part)])


def _chunks(values: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Stretches of whole blocks, and then any part of a block, each with its rows in a code."""
    whole = len(values) // BLOCK
    for first in range(0, whole, CHUNK_BLOCKS):
        end = min(first + CHUNK_BLOCKS, whole)
        yield slice(first, end), values[first * BLOCK : end * BLOCK]
    if len(values) % BLOCK:
        yield slice(whole, whole + 1), values[whole * BLOCK :]


def _encode_blocks(values: Tensor, code: Tensor) -> None:
    bits = _BITS[code.size(-1)]
    if bits in _FLOATS:
        code.view(_FLOATS[bits]).copy_(values)
    elif bits == 1:
        code.copy_(one_bit.encode(values.view(-1)))
        sizes = code[:, one_bit.SIGN_BYTES :].view(torch.bfloat16)
        sizes += values.sum(1, keepdim=True).mul_(0)  # which is NaN unless all are finite
    elif _is_native(values):
        native.encode_bytes(values.data_ptr(), code.data_ptr(), len(code))
    else:
        sizes, scales = values.abs(), code[:, BLOCK:].view(torch.bfloat16)
        # A little too large, so that it is large enough after it has been rounded.
        exact = sizes.amax(1, keepdim=True).mul_((1 + 2**-7) / LARGEST_ROOT**2)
        scales.copy_(exact.clamp_(min=torch.finfo(torch.float32).tiny))
        code[:, :BLOCK].view(torch.int8).copy_(
            sizes.div_(scales).sqrt_().round_().copysign_(values)
        )


def _decode_blocks(codes: Tensor, out: Tensor, factor: float) -> None:
    bits = _BITS[codes.size(-1)]
    if bits == 8 and _is_native(out):
        apart = codes.stride(0) // codes.size(-1)
        native.decode_bytes(codes.data_ptr(), len(codes), apart, factor, out.data_ptr(), len(out))
        return
    if bits == 1:
        flat = out.zero_().view(-1)
        one_bit.decode(codes.contiguous(), [1.0] * len(codes), flat, out=flat)
    elif bits == 8:
        out.zero_()
        for code in codes:
            roots, scales = code[:, :BLOCK].view(torch.int8), code[:, BLOCK:].view(torch.bfloat16)
            out.addcmul_(roots * scales.float(), roots.abs())  # the product is exact
    else:
        first, *others = codes.view(_FLOATS[bits])
        out.copy_(first)
        for code in others:
            out += code
    if factor != 1:
        out *= factor


def _is_native(values: Tensor) -> bool:
    return values.is_cpu
