"""A folder's weights in Hugging Face's arrangement: one file, or shards with an index."""

from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

from isologit.errors import InputError
from isologit.formats.files import member, read_json, write_json
from isologit.formats.lazy import Tensors
from isologit.formats.ranks import ALONE, Ranks
from isologit.formats.safetensors import read_safetensors, write_safetensors
from isologit.terminal import progress

SHARD_BYTES = 5 * 10**9
# In transformers' order of preference, so that we and it read the same files.
ENTRY_POINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def entry_point(names: Container[str], where: object) -> str:
    for name in ENTRY_POINTS:
        if name in names:
            return name
    raise InputError(
        f"{where} has no weights: none of {', '.join(ENTRY_POINTS)}. Name a folder or repository that has."
    )


def shard_names(folder: Path, entry: str) -> list[str]:
    return sorted(set(_weight_map(folder, entry).values())) if entry.endswith(".json") else [entry]


def weight_files(folder: Path) -> list[str]:
    """The entry point, and the shards that it leads to."""
    entry = entry_point({path.name for path in folder.iterdir()}, folder)
    return list(dict.fromkeys([entry, *shard_names(folder, entry)]))


def _weight_map(folder: Path, index: str) -> dict[str, Any]:
    weight_map = read_json(folder, index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise InputError(f"{folder / index} has no weight_map from tensors to files. Copy or download it again.")
    return weight_map


def read_weights(folder: Path) -> Tensors:
    entry, *shards = weight_files(folder)
    if not entry.endswith(".json"):
        return read_weight_file(member(folder, entry))
    contents = {name: read_weight_file(member(folder, name)) for name in shards}
    tensors = {name: tensor for content in contents.values() for name, tensor in content.items()}
    for name, shard in _weight_map(folder, entry).items():
        if name not in contents[shard]:
            raise InputError(f"{folder / entry} puts {name!r:.200} in {shard}, which lacks it. Download both again.")
        tensors[name] = contents[shard][name]
    return tensors


def read_weight_file(path: Path) -> Tensors:
    if path.suffix == ".safetensors":
        return read_safetensors(path)
    from isologit.formats.pickles import read_state_dict  # imports torch

    return read_state_dict(path)


def total_bytes(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def write_weights(folder: Path, tensors: Tensors, ranks: Ranks = ALONE) -> None:
    """Write this rank's share of the shards. There are at least as many shards as ranks."""
    total = total_bytes(tensors)
    shards = _split(tensors, min(SHARD_BYTES, -(-total // ranks.count)))
    names = [f"model-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]
    files = dict(zip(names if len(shards) > 1 else ENTRY_POINTS[:1], shards, strict=True))
    mine = list(files.items())[ranks.index :: ranks.count]
    advance: Callable[[float], None]
    with progress("Writing weights", sum(total_bytes(shard) for _, shard in mine)) as advance:
        for name, shard in mine:
            write_safetensors(folder / name, shard, advance)
    if len(shards) > 1 and ranks.index == 0:
        weight_map = {tensor: name for name, shard in files.items() for tensor in shard}
        write_json(folder / ENTRY_POINTS[1], {"metadata": {"total_size": total}, "weight_map": weight_map})


def _split(tensors: Tensors, limit: int) -> list[Tensors]:
    shards: list[Tensors] = []
    room = 0
    for name, tensor in tensors.items():
        if tensor.nbytes > room:
            shards.append({})
            room = limit
        shards[-1][name] = tensor
        room -= tensor.nbytes
    return shards
