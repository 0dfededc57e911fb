"""safetensors files, as lazy tensors. The library's own writer needs every tensor in memory."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from isologit.errors import InputError
from isologit.formats.dtypes import BF16, FP16, FP32, FP64, DType
from isologit.formats.files import MAX_JSON_BYTES, parse_json
from isologit.formats.lazy import LazyTensor, Tensors, from_file
from isologit.formats.stream import write_tensor

DTYPES: dict[str, DType] = {
    "F64": FP64,
    "F32": FP32,
    "F16": FP16,
    "BF16": BF16,
    "C64": np.dtype(np.complex64),
    "BOOL": np.dtype(bool),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    **{f"{kind}{8 * size}": np.dtype(f"{kind.lower()}{size}") for kind in "IU" for size in (1, 2, 4, 8)},
}
_CODES = {dtype: code for code, dtype in DTYPES.items()}


def read_safetensors(path: Path) -> Tensors:
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > MAX_JSON_BYTES:
            raise _damaged(path, f"its header claims {length} bytes, over the limit of 16 MiB")
        if 8 + length > size:
            raise _damaged(path, "it is cut short inside its header")
        header = parse_json(file.read(length), f"The header of {path}")
    header.pop("__metadata__", None)
    tensors = {name: _entry(path, 8 + length, name, entry) for name, entry in header.items()}

    end = 0
    for first, last in sorted(entry["data_offsets"] for entry in header.values()):
        if first != end:
            raise _damaged(path, "its tensors overlap or leave a gap")
        end = last
    if missing := 8 + length + end - size:
        raise _damaged(path, f"it is {abs(missing)} byte(s) {'short' if missing > 0 else 'too long'}")
    return tensors


def _entry(path: Path, data_start: int, name: str, entry: Any) -> LazyTensor:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(first), int(last)]}:
            if code not in DTYPES:
                raise InputError(f"{name!r:.200} in {path} has the type {code!r:.20}. Use the unquantised model.")
            plausible = len(shape) <= 8 and all(type(axis) is int and 0 <= axis < 1 << 40 for axis in shape)
            if plausible and math.prod(shape) * DTYPES[code].itemsize == last - first:
                return from_file(path, data_start + first, tuple(shape), DTYPES[code])
    raise _damaged(path, f"the shape and offsets of {name!r:.200} do not agree")


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is not a whole safetensors file: {cause}. Copy or download it again.")


def write_safetensors(path: Path, tensors: Tensors, advance: Callable[[float], None] = lambda _: None) -> None:
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)  # keeps every tensor aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in ordered:
        header[name] = {
            "dtype": _CODES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [end, end + tensor.nbytes],
        }
        end += tensor.nbytes
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-(8 + len(encoded)) % 64)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for _, tensor in ordered:
            write_tensor(file, tensor, advance)
