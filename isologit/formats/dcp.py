"""torch's distributed checkpoints. torch opens their `.metadata` with plain pickle, so we read it ourselves."""

import errno
import io
import math
import pickle
import pickletools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from isologit.errors import InputError, first_line
from isologit.formats.dtypes import Array, DType, to_numpy
from isologit.formats.files import member
from isologit.formats.lazy import LazyTensor, Tensors, cut_short

METADATA = ".metadata"
MAX_METADATA_BYTES = 256 << 20
_TRAINING_STATE = ("optimizer.", "optim.", "lr_scheduler.", "dataloader.", "train_state.", "ema.")
_RECORDS = {
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "BytesStorageMetadata"),
        *("TensorProperties", "ChunkStorageMetadata", "_MEM_FORMAT_ENCODING"),
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "pathlib": ("PosixPath", "WindowsPath"),
    "pathlib._local": ("PosixPath", "WindowsPath"),
}


class _Record:
    """Stands in for every allowed class. It keeps the pickled state and does nothing."""

    state: Any = None

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _AllowList(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in _RECORDS.get(module, ()):
            return _Record
        if module == "torch" and name == "Size":
            return tuple
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return name
        raise InputError(
            f"A DCP's {METADATA} would run code when loaded ({module:.100}.{name:.100}). Get a clean copy."
        )


@dataclass(frozen=True)
class _Chunk:
    path: Path
    offset: int
    length: int
    corner: tuple[int, ...]
    shape: tuple[int, ...]


def read_dcp(folder: Path) -> Tensors:
    """The model's tensors, without the optimiser's and the trainer's."""
    path = member(folder, METADATA)
    try:
        metadata = _unpickle(path).state
        places = {(key.state["fqn"], key.state.get("offset")): at.state for key, at in metadata["storage_data"].items()}
        files = {name: member(folder, name) for name in {place["relative_path"] for place in places.values()}}
        loaded = _Loaded()
        return {
            name: _tensor(name, entry.state, places, files, loaded)
            for name, entry in metadata["state_dict_metadata"].items()
            if entry.state and not name.startswith(_TRAINING_STATE)
        }
    except InputError:
        raise
    except Exception as error:  # a damaged pickle can fail in any way
        raise InputError(f"{path} is damaged: {first_line(error)}. Copy the checkpoint again.") from None


def _unpickle(path: Path) -> Any:
    if path.stat().st_size > MAX_METADATA_BYTES:
        raise ValueError("it is over the limit of 256 MiB")
    data = path.read_bytes()
    for opcode, argument, _ in pickletools.genops(data):  # also checks each claimed length against the file
        if opcode.name.endswith("PUT") and isinstance(argument, int) and argument > len(data):
            raise ValueError("it claims more objects than it has bytes")
    return _AllowList(io.BytesIO(data)).load()


def _tensor(name: str, entry: Any, places: Any, files: dict[str, Path], loaded: "_Loaded") -> LazyTensor:
    properties = entry["properties"].state
    shape, dtype = (
        tuple(map(int, entry["size"])),
        np.dtype(properties["dtype"] if isinstance(properties, dict) else properties[0]),
    )
    chunks = []
    for record in entry["chunks"]:
        corner, size = record.state["offsets"], tuple(map(int, record.state["sizes"]))
        if count := math.prod(size):
            place = places[name, corner]
            if place.get("transform_descriptors"):
                raise InputError(f"{name!r:.200} is stored compressed. Save the checkpoint without extensions.")
            chunk = _Chunk(
                files[place["relative_path"]], int(place["offset"]), int(place["length"]), tuple(map(int, corner)), size
            )
            if not count * dtype.itemsize <= chunk.length <= chunk.path.stat().st_size - chunk.offset:
                raise cut_short(chunk.path)
            chunks.append(chunk)
    if shape and not _tiles(chunks, shape):
        raise ValueError(f"the chunks of {name!r:.200} do not cover it exactly")

    def read(start: int, stop: int) -> Array:
        out = np.empty((stop - start, *shape[1:]), dtype)
        for chunk in chunks:
            top, *others = chunk.corner
            first, last = max(start, top), min(stop, top + chunk.shape[0])
            if first < last:
                across = (slice(at, at + size) for at, size in zip(others, chunk.shape[1:], strict=True))
                out[first - start : last - start, *across] = loaded.get(name, chunk, dtype)[first - top : last - top]
        return out

    return LazyTensor(shape, dtype, read)


def _tiles(chunks: list[_Chunk], shape: tuple[int, ...]) -> bool:
    if not chunks:
        return not math.prod(shape)
    starts = np.array([chunk.corner for chunk in chunks])
    stops = starts + np.array([chunk.shape for chunk in chunks])
    apart = all(
        ((starts < stop) & (stops > start)).all(1).sum() == 1 for start, stop in zip(starts, stops, strict=True)
    )
    inside = bool((starts >= 0).all() and (stops <= shape).all())
    return apart and inside and sum(math.prod(chunk.shape) for chunk in chunks) == math.prod(shape)


class _Loaded:
    """Each chunk is a `torch.save` file of its own, which loads only whole.

    Those of the last two tensors are kept, since a tie is found by reading two side by side.
    """

    def __init__(self) -> None:
        self.recent: dict[str, dict[_Chunk, Array]] = {}

    def get(self, name: str, chunk: _Chunk, dtype: DType) -> Array:
        if name not in self.recent:
            self.recent = {**dict(list(self.recent.items())[-1:]), name: {}}
        chunks = self.recent[name]
        if chunk not in chunks:
            from torch.distributed.checkpoint.utils import _create_file_view

            try:
                with chunk.path.open("rb") as file:
                    view: Any = _create_file_view(file, chunk.offset, chunk.length)
                    values = to_numpy(torch.load(view, map_location="cpu", weights_only=True))
                if (values.shape, values.dtype) != (chunk.shape, dtype):
                    raise ValueError("its shape or type is not the listed one")
            except Exception as error:
                raise InputError(
                    f"{name!r:.200} in {chunk.path} is damaged: {first_line(error)}. Copy it again."
                ) from None
            chunks[chunk] = values
        return chunks[chunk]


def write_dcp(folder: Path, state: Mapping[str, torch.Tensor]) -> None:
    import torch.distributed.checkpoint as dcp

    try:
        with warnings.catch_warnings(action="ignore"):  # that there is no process group
            dcp.save(dict(state), checkpoint_id=folder, no_dist=True)  # type: ignore[attr-defined]
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        raise OSError(errno.ENOSPC, first_line(next(iter(error.failures.values()))[0])) from None
