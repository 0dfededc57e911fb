"""A static check that ONNX Runtime's CUDA provider can run every node of a graph.

The table is the provider's kernel registry at opset 23 in onnxruntime 1.32, for the operators that exports use.
A GPU test compares it with the registry that is installed.
"""

from collections.abc import Iterator

import onnx
from onnx import TensorProto

from isologit.formats.onnx_file import attributes

_FLOATS = {TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16}
_HALVES = _FLOATS - {TensorProto.FLOAT}
_INTEGERS = {TensorProto.INT32, TensorProto.INT64}
_ANY = _FLOATS | _INTEGERS | {TensorProto.BOOL, TensorProto.UINT8}
_GROUPS: list[tuple[str, set[TensorProto.DataType]]] = [
    ("Cast Concat Expand Gather GatherElements Reshape ScatterElements Shape", _ANY),
    ("Slice Split Squeeze Transpose Unsqueeze", _ANY),
    ("Abs Add Div Max Min Mul Neg ReduceSum Sub Where", _FLOATS | _INTEGERS),
    ("CumSum Equal Less LessOrEqual ReduceMax", {TensorProto.FLOAT, TensorProto.FLOAT16} | _INTEGERS),
    ("Clip", {TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.INT64}),
    ("Range", {TensorProto.FLOAT} | _INTEGERS),
    ("And Or", {TensorProto.BOOL}),
    ("Attention Gelu LayerNormalization MatMul RMSNormalization Relu RotaryEmbedding Sigmoid Tanh", _FLOATS),
    (
        "BiasGelu FastGelu FusedMatMul MatMulNBits QuickGelu SkipLayerNormalization SkipSimplifiedLayerNormalization",
        _FLOATS,
    ),
    ("GatherBlockQuantized", {TensorProto.UINT8}),
    ("GroupQueryAttention", _HALVES),
]
KERNELS = {operator: types for operators, types in _GROUPS for operator in operators.split()}
"""The types that each operator takes for its data input."""


def cuda_problems(model: onnx.ModelProto) -> list[str]:
    graph = model.graph
    declared = {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info, *graph.output)}
    types = {name: kind.elem_type for name, kind in declared.items()} | {t.name: t.data_type for t in graph.initializer}
    problems = []
    for node in graph.node:
        kind = types.get(node.input[1 if node.op_type == "Where" else 0], TensorProto.UNDEFINED)
        if kind not in KERNELS.get(node.op_type, ()):
            problems.append(f"{node.name}: CUDA has no {node.op_type} for {TensorProto.DataType.Name(kind).lower()}")
        else:
            problems += [f"{node.name}: {rule}" for rule in _broken_rules(node, declared)]
    return problems


def _broken_rules(node: onnx.NodeProto, declared: dict[str, onnx.TypeProto.Tensor]) -> Iterator[str]:
    values = attributes(node)
    if node.op_type == "GroupQueryAttention":
        size, multiple = declared[node.input[3]].shape.dim[3].dim_value, 16 if values.get("do_rotary") else 8
        if size % multiple or size > 256:
            yield f"the head size {size} must be a multiple of {multiple}, and at most 256"
        if values["num_heads"] % values["kv_num_heads"]:
            yield "the key heads must divide the query heads"
    if node.op_type in ("MatMulNBits", "GatherBlockQuantized") and (
        values["bits"] not in (4, 8) or values["block_size"] not in (16, 32, 64, 128)
    ):
        yield "it takes 4 or 8 bits, in blocks of 16 to 128"
    if node.op_type == "MatMulNBits" and (values["N"] % 8 or any(node.input[4:])):
        yield "the fast kernel needs N divisible by 8, and no g_idx or bias"
    if node.op_type == "GatherBlockQuantized" and not any(node.input[3:]):
        yield "it needs explicit zero points"
