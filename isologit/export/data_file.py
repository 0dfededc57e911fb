"""Stages 3 and 4 for weights: give each its place in the data file, and stream it there in the background."""

import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from types import TracebackType
from typing import Self

from isologit.export.names import band_rows, named_rows, parts
from isologit.formats.lazy import LazyTensor, Tensors, from_file
from isologit.formats.stream import write_tensor

_ALIGNMENT = 64
_CHUNK_BYTES = 6 << 20  # each step on a chunk waits for the interpreter lock, which the capture holds


class DataFile:
    def __init__(self, path: Path, advance: Callable[[float], None] = lambda _: None) -> None:
        self.path, self.advance = path, advance
        self.placed: Tensors = {}
        self._end = 0
        self._writes: list[Future[None]] = []

    def __enter__(self) -> Self:
        self._file = self.path.open("wb")
        self._writer = ThreadPoolExecutor(1)
        self._switch_interval = sys.getswitchinterval()
        sys.setswitchinterval(3e-5)  # or each step of the writer waits 5 ms behind the capture
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        try:
            if error is None:
                for write in self._writes:
                    write.result()
        finally:
            self._writer.shutdown(cancel_futures=True)
            sys.setswitchinterval(self._switch_interval)
            self._file.close()

    def write_ahead(self, tensors: Tensors) -> None:
        """Start before the graph is known. Stacking rows is only a matter of lying side by side in the file."""
        for name, tensor in sorted(tensors.items(), key=lambda item: -len(item[1].shape)):
            self.add(name, tensor, aligned=False)

    def add(self, name: str, tensor: LazyTensor, aligned: bool = True) -> LazyTensor:
        """Return the tensor as it will lie in the file."""
        if name not in self.placed:
            offset = self._end + (-self._end % _ALIGNMENT if aligned else 0)
            self._end = offset + tensor.nbytes
            self._writes.append(self._writer.submit(self._write, offset, tensor))
            self.placed[name] = from_file(self.path, offset, tensor.shape, tensor.dtype)
        return self.placed[name]

    def stacked(self, name: str, tensors: Tensors) -> LazyTensor:
        """The initializer `a+b`: the bytes that are already there, if they are neighbours."""
        whole = named_rows(name, tensors)
        spans = [(t.extent.offset, t.nbytes) for part in parts(name) if (t := self.placed.get(part)) and t.extent]
        are_neighbours = len(spans) == len(parts(name)) and all(sum(a) == b[0] for a, b in pairwise(spans))
        if are_neighbours and not band_rows(name):
            return from_file(self.path, spans[0][0], whole.shape, whole.dtype)
        return self.add(name, whole)

    def _write(self, offset: int, tensor: LazyTensor) -> None:
        self._file.seek(offset)
        write_tensor(self._file, tensor, self.advance, _CHUNK_BYTES)
