"""The weights and settings that a written graph really holds, whatever its manifest says."""

from typing import Any

import onnx

from isologit.export.names import PACKED, SCALES, band_rows, parts
from isologit.export.quantise.blocks import QuantisedMatrix
from isologit.formats.lazy import Tensors
from isologit.formats.onnx_file import attributes
from isologit.parity.graph_surgery import Graph
from isologit.parity.weights import Stored


def stored_weights(graph: Graph, expected: Tensors) -> dict[str, Stored]:
    """Under native names: stacks are cut apart, bands joined, and padding dropped."""
    initializers, widths = graph.initializers(), _bit_widths(graph.model.graph)
    found: dict[str, Stored] = {}
    banded: dict[str, dict[int, Stored]] = {}
    for name, tensor in initializers.items():
        if name.endswith(SCALES):
            continue
        shapes, band = [expected.get(part, tensor).shape for part in parts(name)], band_rows(name)
        rows, bits = len(band) if band else sum(shape[0] for shape in shapes), widths.get(name)
        if bits and name.endswith(PACKED):
            scales = initializers[name.removesuffix(PACKED) + SCALES]
            tensor = QuantisedMatrix((min(rows, tensor.shape[0]), shapes[0][-1]), bits, tensor, scales).dequantised()
        if band:
            banded.setdefault(parts(name)[0], {})[band.start] = Stored(tensor, bits)
            continue
        start = 0
        for part, shape in zip(parts(name), shapes, strict=True):
            found[part] = Stored(tensor.rows(start, start + shape[0]) if tensor.shape[0] == rows else tensor, bits)
            start += shape[0]
    return found | {name: Stored.of_bands([at[row] for row in sorted(at)]) for name, at in banded.items()}


def _bit_widths(graph: onnx.GraphProto) -> dict[str, int]:
    """Of each packed initializer, as the node that reads it takes them."""
    reshaped = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Reshape"}
    readers = (node for node in graph.node if node.op_type in ("MatMulNBits", "GatherBlockQuantized"))
    return {reshaped.get(name, name): attributes(node)["bits"] for node in readers for name in node.input[:2]}


def stored_settings(graph: onnx.GraphProto, claimed_eps: float) -> dict[str, Any]:
    nodes = [(node.op_type, attributes(node)) for node in graph.node]
    epsilons = {values.get("epsilon", 1e-5) for kind, values in nodes if kind.endswith("Normalization")}
    fused = [values.get("local_window_size", -1) for kind, values in nodes if kind == "GroupQueryAttention"]
    return {
        "norm_eps": max(epsilons, key=lambda eps: abs(eps - claimed_eps), default=0.0),
        "windows": [window if window > 0 else None for window in fused] or _mask_windows(graph),
    }


def _mask_windows(graph: onnx.GraphProto) -> list[int | None]:
    """The bound of the one `Less` that each standard attention's mask is made with, if any."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    windows: dict[str, int | None] = {}
    for node in graph.node:
        window = next((windows[name] for name in node.input if windows.get(name)), None)
        if node.op_type == "Less" and node.input[1] in constants:
            window = int(onnx.numpy_helper.to_array(constants[node.input[1]]))
        if node.op_type != "Attention":
            windows |= dict.fromkeys(node.output, window)
    return [windows.get(node.input[3]) for node in graph.node if node.op_type == "Attention"]
