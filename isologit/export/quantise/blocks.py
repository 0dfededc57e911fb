"""The block format: each run of `block` weights in a row is small integers times one signed scale.

There are no zero points, which cost a third more time on a CPU. Signing the scale recovers most of their gain,
because it puts the block's largest weight on the side that has one more level.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from isologit.formats.dtypes import FP32, Array
from isologit.formats.lazy import LazyTensor


@dataclass(frozen=True)
class QuantisedMatrix:
    shape: tuple[int, ...]  # (out, in), before the last block is padded
    bits: int
    packed: LazyTensor  # uint8, (out, blocks, block x bits / 8); at 4 bits the first of two weights is the low half
    scales: LazyTensor  # (out, blocks)

    @property
    def block(self) -> int:
        return self.packed.shape[2] * 8 // self.bits

    def dequantised(self) -> LazyTensor:
        def read(start: int, stop: int) -> Array:
            codes = self.packed.read(start, stop)
            if self.bits == 4:
                codes = np.stack((codes & 15, codes >> 4), -1).reshape(stop - start, -1, self.block)
            scales = self.scales.read(start, stop).astype(FP32)[..., None]
            values: Array = (codes.astype(FP32) - (1 << self.bits - 1)) * scales
            return values.reshape(stop - start, -1)[:, : self.shape[1]]

        return LazyTensor(self.shape, FP32, read)


def block_size(width: int, largest: int = 32) -> int:
    """The largest that divides the width. If none does, the last block is padded."""
    return next((size for size in (64, 32, 16) if size <= largest and width % size == 0), 32)


def in_blocks(rows: Tensor, block: int) -> Tensor:
    spare = -rows.shape[-1] % block
    return (F.pad(rows, (0, spare)) if spare else rows).reshape(*rows.shape[:-1], -1, block)


def full_range_scales(blocks: Tensor, bits: int) -> Tensor:
    low, high = blocks.amin(-1, keepdim=True), blocks.amax(-1, keepdim=True)
    return torch.where(high > -low, high, low).div(-(1 << bits - 1))


def nearest_levels(values: Tensor, scales: Tensor, bits: int) -> Tensor:
    inverse: Tensor = scales.reciprocal().nan_to_num_(posinf=0.0, neginf=0.0)
    return values.mul(inverse).round_().clamp_(-(1 << bits - 1), (1 << bits - 1) - 1)


def pack(levels: Tensor, bits: int) -> Array:
    codes = (levels + (1 << bits - 1)).to(torch.uint8)
    return (codes[..., ::2] | codes[..., 1::2] << 4 if bits == 4 else codes).numpy(force=True)


def simulate(rows: Tensor, bits: int) -> Tensor:
    """What plain rounding does to each row."""
    blocks = in_blocks(rows, block_size(rows.shape[-1]))
    scales = full_range_scales(blocks, bits)
    return (nearest_levels(blocks, scales, bits) * scales).flatten(-2)[..., : rows.shape[-1]]
