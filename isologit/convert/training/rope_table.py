"""ezpz's `freqs_cis`: the unit number at each position's angle, kept in the state dict."""

import ml_dtypes
import numpy as np
import torch

from isologit.formats.lazy import LazyTensor
from isologit.models.config import ModelArgs
from isologit.models.rope import Rope


def rope_table(rope: Rope, positions: torch.Tensor) -> torch.Tensor:
    return torch.complex(*rope(positions))


def stored_theta(table: LazyTensor) -> float | None:
    """The theta of a plain, complex table."""
    if table.dtype.kind != "c" or min(table.shape) < 2:
        return None
    size = 2 * table.shape[1]
    slowest = float(np.angle(table.read(1, 2)[0, -1].astype(np.complex128)))
    if not 1e-14 < slowest < 0.99:
        return None
    theta = float(f"{slowest ** (-size / (size - 2)):.6g}")
    return theta if _is_table_of(table, Rope(size, theta)) else None


def table_fits(table: LazyTensor, config: ModelArgs) -> bool:
    rope = Rope(config.head_size, config.rope_theta, config.rope_scaling)
    return table.shape[1:] == (config.head_size // 2,) and _is_table_of(table, rope)


def _is_table_of(table: LazyTensor, rope: Rope) -> bool:
    rounding = 4 * float(ml_dtypes.finfo(table.dtype).eps) if table.dtype.kind not in "iub" else 0.0
    for start, stop in table.spans():
        positions = torch.arange(start, stop)
        wanted, stored = rope_table(rope, positions).numpy(), table.read(start, stop)
        allowed = rounding + 2e-6 * np.outer(positions.numpy(), rope.frequencies)
        if not (
            np.abs(stored - wanted if table.dtype.kind == "c" else stored.astype(np.float32) - wanted.real) <= allowed
        ).all():
            return False
    return True
