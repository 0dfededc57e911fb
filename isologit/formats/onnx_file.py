"""ONNX graphs and their external data, without loading the weights."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError, Message

from isologit.errors import InputError
from isologit.formats.files import member
from isologit.formats.lazy import LazyTensor, cut_short, from_array, from_file


def read_graph(path: Path) -> onnx.ModelProto:
    """Parse a graph, and check that all of its external data is there and inside its folder."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        raise InputError(f"{path} is not a whole ONNX file. Copy it again, or export it again.") from None
    ends: dict[str, int] = {}
    for tensor in _tensors(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            name, offset, length = _placement(tensor, path)
            ends[name] = max(ends.get(name, 0), offset + length)
    for name, end in ends.items():
        if member(path.parent, name).stat().st_size < end:
            raise cut_short(path.parent / name)
    return model


def _tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """Every tensor, also in attributes, subgraphs and functions."""
    if isinstance(message, onnx.TensorProto):
        yield message
    elif not isinstance(message, onnx.ValueInfoProto):
        for field, value in message.ListFields():
            if field.message_type:
                for child in [value] if isinstance(value, Message) else value:
                    yield from _tensors(child)


def _placement(tensor: onnx.TensorProto, path: Path) -> tuple[str, int, int]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    numbers = [entries.get(key, "0") for key in ("offset", "length")]
    if len(entries) != len(tensor.external_data) or not all(n.isdecimal() and len(n) < 20 for n in numbers):
        raise InputError(f"{path} places {tensor.name!r:.200} nowhere that can be read. Export it again.")
    return entries.get("location", ""), int(numbers[0]), int(numbers[1])


def lazy_initializer(tensor: onnx.TensorProto, path: Path) -> LazyTensor:
    """An initializer of the graph at `path`, which `read_graph` has checked."""
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return from_array(onnx.numpy_helper.to_array(tensor))
    name, offset, _ = _placement(tensor, path)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return from_file(path.parent / name, offset, tuple(tensor.dims), dtype)


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
