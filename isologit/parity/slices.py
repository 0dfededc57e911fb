"""Run a written graph a few layers at a time, so that memory does not grow with depth."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import onnxruntime as ort
from onnx import NodeProto, TypeProto, helper

from isologit.export.names import module_of
from isologit.formats.dtypes import Array
from isologit.formats.lazy import LazyTensor
from isologit.parity.graph_surgery import Graph
from isologit.runtime.onnx_runner import PAST, PRESENT
from isologit.runtime.sessions import open_session, runtime_errors

SLICE_WEIGHTS = 64 << 20  # a slice ends at the first layer boundary beyond this many

Values = dict[str, Array]


def run_in_slices(graph: Graph, scripts: Sequence[Sequence[Values]], wanted: Sequence[str]) -> list[list[Values]]:
    """Each script is the inputs of successive calls that share a cache. Returns the `wanted` values of each call."""
    proto = graph.model.graph
    caches = {value.name: value.type.tensor_type for value in proto.input if value.name.startswith(PAST)}
    nodes = _needed(proto.node, {*wanted, *(name.replace(PAST, PRESENT) for name in caches)})
    calls = [[dict(inputs) for inputs in script] for script in scripts]
    done = 0
    for piece in _slices(nodes, {**graph.initializers(), **graph.fed}):
        done += len(piece)
        later = {*wanted, *(name for node in nodes[done:] for name in node.input)}
        made = {name for node in piece for name in node.output if name}
        read = list(dict.fromkeys(name for node in piece for name in node.input if name and name not in made))
        outputs = sorted(name for name in made if name in later or name.startswith(PRESENT))
        weights = {name: _whole(graph.fed[name]) for name in read if name in graph.fed}
        session = None
        for script in calls:
            batch = len(script[0]["input_ids"])
            cache = {name: _empty_cache(kind, batch) for name, kind in caches.items() if name in read}
            for values in script:
                feed = {name: values[name] for name in read if name in values} | weights | cache
                session = session or _open_slice(graph, piece, feed, outputs)
                with runtime_errors("run"):
                    values |= zip(outputs, session.run(outputs, feed), strict=True)
                cache = {name: values[name.replace(PAST, PRESENT)] for name in cache}
                for name in values.keys() - later - {"input_ids"}:
                    del values[name]
        weights, feed, session = {}, {}, None
    return calls


def _empty_cache(kind: TypeProto.Tensor, batch: int) -> Array:
    _, heads, _, size = (axis.dim_value for axis in kind.shape.dim)
    return np.zeros((batch, heads, 0, size), helper.tensor_dtype_to_np_dtype(kind.elem_type))


def _open_slice(graph: Graph, nodes: list[NodeProto], feed: Values, outputs: list[str]) -> ort.InferenceSession:
    read = {name for node in nodes for name in node.input} - feed.keys()
    # Other inputs change size from call to call. Without their ranks, onnxruntime 1.30 takes q for a packed qkv.
    shapes = {name: values.shape if name in graph.fed else [None] * values.ndim for name, values in feed.items()}
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(values.dtype), shapes[name])
        for name, values in feed.items()
    ]
    part = helper.make_graph(
        nodes,
        "slice",
        inputs,
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [tensor for tensor in graph.model.graph.initializer if tensor.name in read],
    )
    model = helper.make_model(part, opset_imports=graph.model.opset_import, ir_version=graph.model.ir_version)
    settings = {
        "model_external_initializers_file_folder_path": str(graph.path.parent),
        "force_spinning_stop": "1",
        # Packing floats does not pay for so few runs. Unpacked integers would take another kernel than users get.
        "disable_prepacking": "0" if any(node.op_type == "MatMulNBits" for node in nodes) else "1",
    }
    return open_session(model.SerializeToString(), settings=settings)


def _whole(tensor: LazyTensor) -> Array:
    """Filled in chunks, so that a cast never holds two copies."""
    values = np.empty(tensor.shape, tensor.dtype)
    for start, stop in tensor.spans():
        values[start:stop] = tensor.read(start, stop)
    return values


def _needed(nodes: Sequence[NodeProto], results: set[str]) -> list[NodeProto]:
    kept = []
    for node in reversed(nodes):
        if results.intersection(node.output):
            results |= set(node.input) - {""}
            kept.append(node)
    return kept[::-1]


def _slices(nodes: list[NodeProto], weights: dict[str, LazyTensor]) -> Iterator[list[NodeProto]]:
    piece: list[NodeProto] = []
    size, current = 0, None
    for node in nodes:
        module = module_of(node.name)
        layer = match[0] if (match := re.match(r"\w+\.\d+", module)) else "head" if module and current else current
        # The first layer stays with the nodes that read the mask, which also look at its cache.
        if current and layer != current and size > SLICE_WEIGHTS:
            yield piece
            piece, size = [], 0
        piece.append(node)
        size, current = size + sum(weights[name].size for name in node.input if name in weights), layer
    yield piece
