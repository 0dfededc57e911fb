"""Append a lazy tensor's bytes to a file, a chunk at a time."""

import os
from collections.abc import Callable
from contextlib import suppress
from threading import Thread
from typing import BinaryIO

import numpy as np

from isologit.formats.lazy import CHUNK_BYTES, Extent, LazyTensor

_COPY_BYTES = 32 << 20


def write_tensor(
    file: BinaryIO, tensor: LazyTensor, advance: Callable[[float], None], chunk_bytes: int = CHUNK_BYTES
) -> None:
    start = file.tell()
    if not (tensor.extent and _copy_in_kernel(file, tensor.extent, tensor.nbytes, advance)):
        file.seek(start)
        for chunk in (tensor.read(*span) for span in tensor.spans(chunk_bytes)):
            file.write(np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data)
            _write_behind(file, file.tell(), chunk.nbytes)
            advance(chunk.nbytes)


def _write_behind(file: BinaryIO, end: int, count: int) -> None:
    """Now and then, start the disk on what is written and drop from the page cache what it has finished.

    The final flush then has little left to do, and the same few pages are used over and over.
    """
    if end % _COPY_BYTES < count and hasattr(os, "posix_fadvise"):
        Thread(target=_advise_and_close, args=(os.dup(file.fileno()),)).start()


def _advise_and_close(descriptor: int) -> None:
    with suppress(OSError):  # only advice; a real failure shows in the final flush
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    os.close(descriptor)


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
            _write_behind(file, start + done, copied)
            advance(copied)
    file.seek(start + done)
    return done == count
