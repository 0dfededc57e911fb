"""A thin layer over onnx-ir that names nodes after their modules and keeps every value's type."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from isologit.formats.dtypes import DType
from isologit.formats.lazy import LazyTensor

OPSET, IR_VERSION, MICROSOFT = 23, 11, "com.microsoft"
INT64, BOOL = np.dtype(np.int64), np.dtype(bool)
_COMPARISONS = {"Equal", "Less", "LessOrEqual"}

Operand = ir.Value | int | list[int] | None
"""Python integers become int64 constants."""


class Builder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="main")
        self.module = ""

    def input(self, name: str, dtype: DType, shape: Sequence[int | str]) -> ir.Value:
        value = ir.Value(name=name, type=_tensor_type(dtype), shape=ir.Shape(shape))
        self.graph.inputs.append(value)
        return value

    def output(self, value: ir.Value, name: str, shape: Sequence[int | str]) -> None:
        value.name, value.shape = name, ir.Shape(shape)
        self.graph.outputs.append(value)

    def constant(self, values: Any, dtype: DType = INT64) -> ir.Value:
        return self._initializer(f"{dtype.name} {values}", ir.Tensor(np.array(values, dtype)))

    def weight(self, name: str, placed: LazyTensor) -> ir.Value:
        """An initializer whose bytes are in the data file."""
        assert placed.extent
        location = os.path.relpath(placed.extent.path, self.folder)
        dtype, shape = ir.DataType.from_numpy(placed.dtype), ir.Shape(placed.shape)
        return self._initializer(
            name, ir.ExternalTensor(location, placed.extent.offset, placed.nbytes, dtype, shape=shape, name=name)
        )

    def _initializer(self, name: str, tensor: ir.Tensor[Any] | ir.ExternalTensor) -> ir.Value:
        if name not in self.graph.initializers:
            value = ir.Value(
                name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(list(tensor.shape)), const_value=tensor
            )
            self.graph.register_initializer(value)
        return self.graph.initializers[name]

    def __call__(self, op: str, *inputs: Operand, dtype: DType | None = None, **attributes: Any) -> ir.Value:
        return self.several(op, *inputs, count=1, dtype=dtype, **attributes)[0]

    def several(
        self, op: str, *inputs: Operand, count: int, dtype: DType | None = None, **attributes: Any
    ) -> list[ir.Value]:
        """Add a node, such as `Add` or `com.microsoft.FastGelu`. Results have the first input's type by default."""
        domain, _, op = op.rpartition(".")
        if domain:
            self.graph.opset_imports[domain] = 1
        values = [self.constant(each) if isinstance(each, int | list) else each for each in inputs]
        name = f"{self.module}/{op}_{len(self.graph)}"
        node = ir.node(op, values, attributes, domain=domain, num_outputs=count, name=name)
        dtype = BOOL if op in _COMPARISONS else dtype
        for index, output in enumerate(node.outputs):
            output.name = f"{name}:{index}"
            output.type = _tensor_type(dtype) if dtype else values[0].type if values[0] else None
        self.graph.append(node)
        return list(node.outputs)

    def cast(self, value: ir.Value, dtype: DType) -> ir.Value:
        kind = ir.DataType.from_numpy(dtype)
        return value if value.dtype == kind else self("Cast", value, dtype=dtype, to=int(kind))

    def axis_length(self, value: ir.Value, axis: int) -> ir.Value:
        return self("Shape", value, dtype=INT64, start=axis, end=axis + 1)

    def save(self, path: Path) -> None:
        for node in reversed(self.graph):
            if not any(output.uses() or output.is_graph_output() for output in node.outputs):
                self.graph.remove(node, safe=True)
        for name in [name for name, value in self.graph.initializers.items() if not value.uses()]:
            del self.graph.initializers[name]
        model = ir.Model(self.graph, ir_version=IR_VERSION, producer_name="isologit")
        path.write_bytes(ir.to_proto(model).SerializeToString())


def _tensor_type(dtype: DType) -> ir.TensorType:
    return ir.TensorType(ir.DataType.from_numpy(dtype))
