"""Variants of a written graph: its fp32 twin, and one whose modules can be fed from outside."""

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path

import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from isologit.export.names import PACKED, is_within, module_of
from isologit.formats.dtypes import FP32
from isologit.formats.lazy import LazyTensor, Tensors, concatenate, filled
from isologit.formats.onnx_file import attributes, lazy_initializer

_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


@dataclass
class Graph:
    """A graph whose weights may be replaced by lazy tensors, which are then fed as inputs."""

    path: Path
    model: onnx.ModelProto
    fed: Tensors = field(default_factory=dict)

    def initializers(self) -> Tensors:
        """Those in the data file."""
        external = (t for t in self.model.graph.initializer if t.data_location == TensorProto.EXTERNAL)
        return {tensor.name: lazy_initializer(tensor, self.path) for tensor in external}

    def with_nodes(self, nodes: Iterable[NodeProto]) -> "Graph":
        changed = Graph(self.path, deepcopy(self.model), dict(self.fed))
        nodes = list(nodes)
        changed.model.graph.ClearField("node")
        changed.model.graph.node.extend(nodes)
        return changed


def widened(graph: Graph) -> Graph:
    """The same stored values, with every half-precision type turned into fp32."""
    model = deepcopy(graph.model)
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        if value.type.tensor_type.elem_type in _HALVES:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for attribute in (a for node in model.graph.node if node.op_type == "Cast" for a in node.attribute):
        if attribute.name == "to" and attribute.i in _HALVES:
            attribute.i = TensorProto.FLOAT
    fed, stored = dict(graph.fed), graph.initializers()
    for tensor in model.graph.initializer:
        if tensor.data_type in _HALVES and tensor.name in stored:
            fed.setdefault(tensor.name, stored[tensor.name].cast(FP32))
        elif tensor.data_type in _HALVES:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(FP32), tensor.name))
    return Graph(graph.path, model, fed)


def exact_twin(graph: Graph, exact: Tensors) -> Graph:
    """The graph in fp32 with other weights, given by initializer name. Quantised operators become plain ones."""
    wide, stored = widened(graph), graph.initializers()
    producers = {name: node for node in wide.model.graph.node for name in node.output}
    fed = {name: tensor.cast(FP32) for name, tensor in exact.items()}

    def plain(node: NodeProto) -> NodeProto:
        if node.op_type == "MatMulNBits":
            name, shape = node.input[1].removesuffix(PACKED), attributes(node)
            if name in fed:
                fed[f"{name}:rows"] = _padded(fed[name], shape["N"], shape["K"])
                inputs = [node.input[0], f"{name}:rows"]
                return helper.make_node("FusedMatMul", inputs, node.output, node.name, domain=node.domain, transB=1)
        elif node.op_type == "GatherBlockQuantized" and node.input[0] in producers:
            packed = producers[node.input[0]].input[0]
            if (name := packed.removesuffix(PACKED)) in fed:
                width = stored[packed].shape[1] * attributes(node)["block_size"]
                fed[f"{name}:blocks"] = _padded(fed[name], fed[name].shape[0], width)
                return helper.make_node("Gather", [f"{name}:blocks", node.input[1]], node.output, node.name)
        return node

    twin = wide.with_nodes(map(plain, wide.model.graph.node))
    twin.fed |= fed
    return twin


def _padded(matrix: LazyTensor, rows: int, width: int) -> LazyTensor:
    if width > matrix.shape[1]:
        matrix = concatenate([matrix, filled((matrix.shape[0], width - matrix.shape[1]), FP32)], axis=1)
    return concatenate([matrix, filled((rows - matrix.shape[0], width), FP32)]) if rows > matrix.shape[0] else matrix


def cut_at_sites(graph: Graph, sites: Iterable[str]) -> tuple[Graph, dict[str, str], set[str]]:
    """Make each site's result an output, and have its consumers read the input `forced SITE` instead.

    Also returns the output of each site, and the sites that run after the last attention.
    """
    nodes = _with_biases_unfolded(graph.model.graph.node)
    last = {site: index for site in sites for index, node in enumerate(nodes) if is_within(module_of(node.name), site)}
    outputs = {site: nodes[index].output[0] for site, index in last.items()}
    forced = {name: f"forced {site}" for site, name in outputs.items()}
    for node in nodes:
        node.input[:] = [forced.get(name, name) for name in node.input]
    cut = graph.with_nodes(nodes)
    cut.model.graph.input.extend(
        helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in forced.values()
    )
    final = max(index for index, node in enumerate(nodes) if node.op_type.endswith("Attention"))
    return cut, outputs, {site for site, index in last.items() if index > final}


def _with_biases_unfolded(nodes: Iterable[NodeProto]) -> list[NodeProto]:
    """A layer norm may add the bias of the module before it. Give it back, so that the module's result is whole."""
    unfolded: list[NodeProto] = []
    for node in map(deepcopy, nodes):
        if node.op_type == "SkipLayerNormalization" and len(node.input) == 5:
            owner = next(earlier.name for earlier in reversed(unfolded) if node.input[0] in earlier.output)
            unfolded.append(
                helper.make_node("Add", [node.input[0], node.input.pop()], [f"{owner}+bias"], f"{owner}+bias")
            )
            node.input[0] = f"{owner}+bias"
        unfolded.append(node)
    return unfolded
