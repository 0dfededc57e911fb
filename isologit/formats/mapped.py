"""Between lazy tensors and torch tensors that are mapped from files."""

import ctypes
import mmap
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from isologit.errors import InputError
from isologit.formats.dtypes import Array, to_numpy, to_torch, torch_dtype
from isologit.formats.lazy import LazyTensor, Tensors

_FAULT_AROUND_BYTES = 2 << 20  # the kernel maps neighbouring pages along with the one that is read


def mapped_tensors(tensors: Tensors) -> dict[str, torch.Tensor]:
    """Map what lies whole in a file, and read the rest. Mappings are private, so training never changes the file."""
    files: dict[Path, torch.UntypedStorage] = {}

    def load(tensor: LazyTensor) -> torch.Tensor:
        if not tensor.extent or tensor.extent.offset % tensor.dtype.itemsize:
            return to_torch(tensor.whole()).contiguous()
        path, offset = tensor.extent
        if path not in files:
            files[path] = torch.from_file(str(path), False, path.stat().st_size, dtype=torch.uint8).untyped_storage()
        storage = files[path][offset : offset + tensor.nbytes]
        return torch.empty(0, dtype=torch_dtype(tensor.dtype)).set_(storage).view(tensor.shape)

    return {name: load(tensor) for name, tensor in tensors.items()}


def lazy_views(tensors: Mapping[str, torch.Tensor], release: bool = True) -> Tensors:
    """Each read hands its pages back to the kernel, so that reading a whole model leaves none of it resident.

    That would undo changes made in place, so pass `release=False` if there may have been any.
    """
    mappings = _file_mappings({tensor.data_ptr() for tensor in tensors.values()}) if release else {}
    return {name: _view(name, tensor.detach(), mappings.get(tensor.data_ptr())) for name, tensor in tensors.items()}


def _view(name: str, tensor: torch.Tensor, mapping: range | None) -> LazyTensor:
    def read(start: int, stop: int) -> Array:
        rows = tensor[start:stop]
        values = to_numpy(rows).copy()
        if mapping:
            reach = sum((length - 1) * stride for length, stride in zip(rows.shape, rows.stride(), strict=True))
            first = max(mapping.start, (rows.data_ptr() - _FAULT_AROUND_BYTES) // mmap.PAGESIZE * mmap.PAGESIZE)
            last = min(mapping.stop, rows.data_ptr() + reach * rows.itemsize + _FAULT_AROUND_BYTES)
            _LIBC.madvise(ctypes.c_void_p(first), ctypes.c_size_t(last - first), mmap.MADV_DONTNEED)
        return values

    try:
        dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    except TypeError:
        raise InputError(f"{name!r} has the type {tensor.dtype}. Use the unquantised model.") from None
    return LazyTensor(tuple(tensor.shape), dtype, read)


if sys.platform == "linux":
    _LIBC = ctypes.CDLL(None)


def _file_mappings(addresses: set[int]) -> dict[int, range]:
    """The private file mapping around each address. Only such pages come back from the file after being dropped."""
    if sys.platform != "linux":
        return {}
    found: dict[int, range] = {}
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, _, _, inode, *path = line.split(maxsplit=5)
        if inode != b"0" and permissions.endswith(b"p") and path and b".so" not in path[0][-16:]:
            pages = range(*(int(bound, 16) for bound in span.split(b"-")))
            found |= {address: pages for address in addresses if address in pages}
    return found
