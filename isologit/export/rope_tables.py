"""RoPE's cos and sin at every position, as a graph stores them."""

from collections.abc import Callable

import torch
from torch import Tensor

from isologit.export.names import ROPE_TABLES
from isologit.formats.dtypes import FP32
from isologit.formats.lazy import LazyTensor, Tensors

Rotation = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From positions to cos and sin, each (positions, head_dim / 2)."""


def rope_tables(rope: Rotation, positions: int, head_size: int) -> Tensors:
    def table(which: int) -> LazyTensor:
        shape = (positions, head_size // 2)
        return LazyTensor(shape, FP32, lambda start, stop: rope(torch.arange(start, stop))[which].contiguous().numpy())

    return {name: table(which) for which, name in enumerate(ROPE_TABLES)}
