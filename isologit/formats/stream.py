"""Append a lazy tensor's bytes to a file, a chunk at a time."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

import numpy as np

from isologit.formats.lazy import Extent, LazyTensor

_COPY_BYTES = 64 << 20


def write_tensor(file: BinaryIO, tensor: LazyTensor, advance: Callable[[float], None]) -> None:
    start = file.tell()
    if not (tensor.extent and _copy_in_kernel(file, tensor.extent, tensor.nbytes, advance)):
        file.seek(start)
        for chunk in tensor.chunks():
            file.write(np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data)
            advance(chunk.nbytes)


def _copy_in_kernel(file: BinaryIO, extent: Extent, count: int, advance: Callable[[float], None]) -> bool:
    """False where the system cannot do it, as between two file systems."""
    file.flush()
    start, done = file.tell(), 0
    with extent.path.open("rb") as source, suppress(AttributeError, OSError):
        while done < count and (
            copied := os.copy_file_range(
                source.fileno(), file.fileno(), min(count - done, _COPY_BYTES), extent.offset + done, start + done
            )
        ):
            done += copied
            advance(copied)
    file.seek(start + done)
    return done == count
