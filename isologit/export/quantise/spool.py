"""Quantised matrices wait on disk until the graph is written."""

from pathlib import Path

import numpy as np
import torch

from isologit.errors import InputError
from isologit.export.quantise.blocks import QuantisedMatrix, block_size, pack
from isologit.export.quantise.rounding import Feedback, round_plainly
from isologit.formats.dtypes import DType, to_numpy, to_torch, torch_dtype
from isologit.formats.lazy import LazyTensor, from_file


class Spool:
    def __init__(self, path: Path, scale_type: DType, device: torch.device) -> None:
        self.path, self.scale_type, self.device = path, scale_type, device
        path.touch()

    def quantise(self, name: str, matrix: LazyTensor, bits: int, feedback: Feedback | None = None) -> QuantisedMatrix:
        """Rows are independent, so they go a chunk at a time."""
        rows, width = matrix.shape
        # Error feedback loops over columns, so it wants many rows at once. Plain rounding wants to stay in cache.
        rounding, chunk_values = (feedback.round, 1 << 22) if feedback else (round_plainly, 1 << 19)
        # Blocks of 64 decode a seventh faster than those of 32, and only calibration can afford them.
        block, scale_type = block_size(width, 64 if feedback else 32), torch_dtype(self.scale_type)
        blocks = -(-width // block)
        packed = from_file(self.path, self.path.stat().st_size, (rows, blocks, block * bits // 8), np.dtype(np.uint8))
        scales = torch.empty(rows, blocks, dtype=scale_type)
        with self.path.open("ab") as file:
            for start, stop in matrix.spans(chunk_values * matrix.dtype.itemsize):
                values = to_torch(matrix.read(start, stop)).to(self.device, torch.float32)
                levels, steps = rounding(values, bits, block, scale_type)
                if not steps.isfinite().all():
                    raise InputError(
                        f"{name} has weights that are not finite or too large to quantise. Export it as fp32."
                    )
                file.write(np.ascontiguousarray(pack(levels, bits)).data)
                scales[start:stop] = steps.squeeze(-1)
            offset = file.tell()
            file.write(to_numpy(scales).view(np.uint8).data)
        return QuantisedMatrix(
            matrix.shape, bits, packed, from_file(self.path, offset, (rows, blocks), self.scale_type)
        )
