"""Stage 2d: products with a stored matrix, and look-ups in one, whether it is a float, quantised or in two bands."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from isologit.export.builder import MICROSOFT, Builder
from isologit.export.data_file import DataFile
from isologit.export.names import PACKED, SCALES, band_rows, bands, parts
from isologit.export.quantise.blocks import QuantisedMatrix
from isologit.export.target import Target
from isologit.formats.lazy import Tensors, concatenate, filled


class MatrixLowering:
    def __init__(
        self, op: Builder, target: Target, data: DataFile, tensors: Tensors, quantised: Mapping[str, QuantisedMatrix]
    ) -> None:
        self.op, self.target, self.data, self.tensors, self.quantised = op, target, data, tensors, quantised
        self.cuts = {parts(name)[0]: rows.start or rows.stop for name in quantised if (rows := band_rows(name))}

    def weight(self, name: str) -> ir.Value:
        return self.op.weight(name, self.data.stacked(name, self.tensors))

    def product(self, x: ir.Value, name: str) -> ir.Value:
        """Matrices stay (out, in), so a tied one is shared as it is and none is transposed on the way."""
        op = self.op
        if name in self.cuts:
            return op("Concat", *(self.product(x, band) for band in self._bands(name)), axis=-1)
        if matrix := self.quantised.get(name):
            packed, scales, rows = self._quantised_inputs(name, matrix)
            exactness = 4 if self.target.name == "cpu" else 0  # 4 rounds activations to int8: four times as fast
            shape: dict[str, Any] = {"K": matrix.shape[1], "N": rows, "bits": matrix.bits, "block_size": matrix.block}
            out = op(f"{MICROSOFT}.MatMulNBits", x, packed, scales, accuracy_level=exactness, **shape)
            return out if rows == matrix.shape[0] else op("Slice", out, [0], [matrix.shape[0]], [-1])
        if self.target.runtime_operators:
            return op(f"{MICROSOFT}.FusedMatMul", x, self.weight(name), transB=1)
        return op("MatMul", x, op("Transpose", self.weight(name), perm=[1, 0]))

    def look_up(self, ids: ir.Value, name: str) -> ir.Value:
        op = self.op
        if cut := self.cuts.get(name):
            first, second = self._bands(name)
            rows = (
                self.look_up(op("Min", ids, cut - 1), first),
                self.look_up(op("Sub", op("Max", ids, cut), cut), second),
            )
            return op("Where", op("Unsqueeze", op("LessOrEqual", ids, cut - 1), [-1]), *rows, dtype=self.target.dtype)
        if not (matrix := self.quantised.get(name)):
            return op("Gather", self.weight(name), ids)
        packed, scales, count = self._quantised_inputs(name, matrix)
        blocks = matrix.scales.shape[1]
        # CUDA's kernel is silently wrong without explicit zero points, or with part of a block.
        midpoints = op.constant([0x88 if matrix.bits == 4 else 0x80], np.dtype(np.uint8))
        zero_points = op("Expand", midpoints, [count, -(-blocks * matrix.bits // 8)])
        layout = {"bits": matrix.bits, "block_size": matrix.block, "gather_axis": 0, "quantize_axis": 1}
        flat = op("Reshape", packed, [count, -1])
        out = op(f"{MICROSOFT}.GatherBlockQuantized", flat, ids, scales, zero_points, dtype=self.target.dtype, **layout)
        return out if blocks * matrix.block == matrix.shape[1] else op("Slice", out, [0], [matrix.shape[1]], [-1])

    def _bands(self, name: str) -> list[str]:
        return bands(name, self.cuts[name], self.tensors[name].shape[0])

    def _quantised_inputs(self, name: str, matrix: QuantisedMatrix) -> tuple[ir.Value, ir.Value, int]:
        spare = -matrix.shape[0] % 8 if self.target.name == "cuda" else 0  # its fast kernels take rows in eights
        stored = {name + PACKED: matrix.packed, name + SCALES: matrix.scales}
        padded = {key: concatenate([t, filled((spare, *t.shape[1:]), t.dtype)]) for key, t in stored.items()}
        packed, scales = (self.op.weight(key, self.data.add(key, tensor)) for key, tensor in padded.items())
        return packed, self.op.cast(scales, self.target.dtype), matrix.shape[0] + spare
