"""Tensors that know their shape and type, and read a range of rows on demand."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from isologit.errors import InputError
from isologit.formats.casts import cast
from isologit.formats.dtypes import FP32, FP64, Array, DType

CHUNK_BYTES = 1 << 20  # a chunk and its temporaries stay in the processor's cache
_KEPT_BYTES = 64 << 20

# Once glibc has seen a block this large freed, it keeps freed chunks for reuse and does not fault them in afresh.
np.empty(16 << 20, np.uint8)


class Extent(NamedTuple):
    """Where a tensor's bytes lie, whole and in order."""

    path: Path
    offset: int


@dataclass(frozen=True)
class LazyTensor:
    shape: tuple[int, ...]
    dtype: DType
    read: Callable[[int, int], Array]
    extent: Extent | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def spans(self, chunk_bytes: int = CHUNK_BYTES) -> Iterator[tuple[int, int]]:
        step = max(1, chunk_bytes // max(1, self.row_bytes))
        if step > 64:
            step -= step % 64  # whole attention heads, so that a reorder reads nothing twice
        for start in range(0, self.shape[0], step):
            yield start, min(start + step, self.shape[0])

    def whole(self) -> Array:
        return self.read(0, self.shape[0])

    def rows(self, start: int, stop: int) -> "LazyTensor":
        extent = self.extent and Extent(self.extent.path, self.extent.offset + start * self.row_bytes)
        shape = (stop - start, *self.shape[1:])
        return LazyTensor(shape, self.dtype, lambda a, b: self.read(start + a, start + b), extent)

    def map(self, function: Callable[[Array], Array], dtype: DType | None = None, group: int = 1) -> "LazyTensor":
        """Apply a function that keeps the shape, and treats each group of rows on its own."""

        def read(start: int, stop: int) -> Array:
            first, last = start - start % group, stop + -stop % group
            return function(self.read(first, last))[start - first : stop - first]

        return LazyTensor(self.shape, dtype or self.dtype, read)

    def transposed(self) -> "LazyTensor":
        def read(start: int, stop: int) -> Array:
            out = np.empty((stop - start, self.shape[0]), self.dtype)
            source = from_array(_last_whole(self)) if self.nbytes <= _KEPT_BYTES else self
            for first, last in self.spans():  # tiles that fit the processor's cache
                out[:, first:last] = source.read(first, last)[:, start:stop].T
            return out

        return LazyTensor(self.shape[::-1], self.dtype, read)

    def unstacked(self) -> "LazyTensor":
        """With the first two axes joined."""

        def member(index: int) -> LazyTensor:
            alone = self.rows(index, index + 1)
            return LazyTensor(self.shape[1:], self.dtype, lambda start, stop: _last_whole(alone)[0, start:stop])

        return concatenate([member(index) for index in range(self.shape[0])])

    def cast(self, dtype: DType, name: str = "a tensor") -> "LazyTensor":
        """Round to another type. A finite value that would become infinite is an error."""
        return self if dtype == self.dtype else self.map(lambda values: cast(values, dtype, name), dtype)


Tensors = dict[str, LazyTensor]


@lru_cache(maxsize=1)
def _last_whole(tensor: LazyTensor) -> Array:
    """For views in which each row needs a read of the whole source."""
    return tensor.whole()


def from_array(array: Array) -> LazyTensor:
    return LazyTensor(array.shape, array.dtype, lambda start, stop: array[start:stop])


def deferred(shape: tuple[int, ...], dtype: DType, compute: Callable[[], Array]) -> LazyTensor:
    """A small tensor that is computed whole, once, when it is first read."""
    once = cache(compute)
    return LazyTensor(shape, dtype, lambda start, stop: once()[start:stop])


def filled(shape: tuple[int, ...], dtype: DType, value: float = 0) -> LazyTensor:
    return LazyTensor(shape, dtype, lambda start, stop: np.full((stop - start, *shape[1:]), value, dtype))


def from_file(path: Path, offset: int, shape: tuple[int, ...], dtype: DType) -> LazyTensor:
    width = math.prod(shape[1:])

    def read(start: int, stop: int) -> Array:
        out = np.empty((stop - start, *shape[1:]), dtype)
        with path.open("rb") as file:
            file.seek(offset + start * width * dtype.itemsize)
            if file.readinto(out.reshape(-1).view(np.uint8).data) != out.nbytes:
                raise cut_short(path)
        return out

    return LazyTensor(shape, dtype, read, Extent(path, offset))


def cut_short(path: Path) -> InputError:
    return InputError(f"{path} ends before its last tensor does. Copy or download it again.")


def concatenate(parts: Sequence[LazyTensor], axis: int = 0) -> LazyTensor:
    if len(parts) == 1:
        return parts[0]
    dtypes = {part.dtype for part in parts}
    dtype = dtypes.pop() if len(dtypes) == 1 else FP64 if FP64 in dtypes else FP32
    parts = [part.cast(dtype) for part in parts]
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)

    def read(start: int, stop: int) -> Array:
        if axis:
            return np.concatenate([part.read(start, stop) for part in parts], axis)
        pieces = []
        for part in parts:
            if start < part.shape[0] and stop > 0:
                pieces.append(part.read(max(start, 0), min(stop, part.shape[0])))
            start, stop = start - part.shape[0], stop - part.shape[0]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    return LazyTensor(tuple(shape), dtype, read)


def differing_rows(first: LazyTensor, second: LazyTensor) -> Iterator[int]:
    """The rows in which two tensors of one shape hold different values, whatever their types."""
    for start, stop in first.spans():
        a, b = (np.ascontiguousarray(side.read(start, stop)).reshape(stop - start, -1) for side in (first, second))
        if a.dtype != b.dtype:
            wide = FP64 if FP64 in (a.dtype, b.dtype) else FP32
            a, b = a.astype(wide), b.astype(wide)
        bits = f"u{a.itemsize}"
        if not np.array_equal(a.view(bits), b.view(bits)):
            yield from (start + np.flatnonzero(((a.view(bits) != b.view(bits)) & (a != b)).any(1))).tolist()


def equal(first: LazyTensor, second: LazyTensor) -> bool:
    return first.shape == second.shape and next(differing_rows(first, second), None) is None
