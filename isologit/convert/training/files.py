"""Recognise a training checkpoint's container, and read its tensors and whatever settings lie beside them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from isologit.convert.table import tidy_names
from isologit.errors import InputError
from isologit.formats.file_names import META_PARAMS
from isologit.formats.files import member, read_json
from isologit.formats.hub import Location
from isologit.formats.lazy import LazyTensor, Tensors, concatenate
from isologit.formats.manifest import has_manifest
from isologit.formats.shards import read_weight_file, read_weights

_WRAPPING_KEYS = ("model_state_dict", "model", "state_dict")
_RENAMES = {r"^model\.": "", r"\.qkv_linear\.": ".", r"^lm_head\.(?=weight$)": "output."}


@dataclass(frozen=True)
class TrainingFiles:
    container: str  # dcp, meta or state dict
    tensors: Tensors  # under the stored names
    settings: Mapping[str, Any] = field(default_factory=dict)  # params.json, or nanoGPT's model_args

    def tidied(self, where: object) -> Tensors:
        is_llama = any(name.endswith("tok_embeddings.weight") for name in self.tensors)
        return tidy_names(self.tensors, where, _RENAMES if is_llama else {r"^model\.": ""}, dropped="^$")


def read_training_files(location: Location) -> TrainingFiles:
    folder, file = location.folder, location.file
    if (folder / ".metadata").exists() and (not file or file.name == ".metadata" or file.suffix == ".distcp"):
        from isologit.formats.dcp import read_dcp

        return TrainingFiles("dcp", read_dcp(folder))
    shards = sorted(folder.glob("consolidated.*.pth")) or sorted(folder.glob("consolidated.safetensors"))
    if shards and (not file or file in shards or file.name == META_PARAMS):
        return _read_meta(folder, shards)
    if not file and has_manifest(folder):
        return TrainingFiles("state dict", read_weights(folder))
    if not file:
        found = sorted(path.name for path in folder.iterdir() if path.suffix in (".pt", ".pth", ".safetensors", ".bin"))
        if len(found) != 1:
            problem = f"holds several checkpoints ({', '.join(found[:4])})" if found else "holds no checkpoint"
            raise InputError(f"{folder} {problem}. Name the file, or a DCP's step folder.")
        file = folder / found[0]
    file = member(file.resolve().parent, file.resolve().name) if location.file else member(folder, file.name)
    if (location.file or file).suffix == ".safetensors":
        from isologit.formats.safetensors import read_safetensors

        return TrainingFiles("state dict", read_safetensors(file))

    from isologit.formats.pickles import read_pickle, state_tensors

    content = read_pickle(file)
    state = next((content[key] for key in _WRAPPING_KEYS if isinstance(content.get(key), Mapping)), content)
    settings = content.get("model_args")
    return TrainingFiles("state dict", state_tensors(state, file), settings if isinstance(settings, Mapping) else {})


def _read_meta(folder: Path, paths: list[Path]) -> TrainingFiles:
    """One file for each model-parallel rank."""
    params = read_json(folder, META_PARAMS)
    shards = [read_weight_file(member(folder, path.name)) for path in paths]

    def joined(name: str) -> LazyTensor:
        pieces = [shard[name] for shard in shards]
        if len(pieces[0].shape) < 2:
            return pieces[0]
        by_width = name.endswith(("wo.weight", "w2.weight")) or (
            name == "tok_embeddings.weight" and pieces[0].shape[1] != params.get("dim")  # Llama 1 and 2, but not 3
        )
        return concatenate(pieces, axis=int(by_width))

    layouts = [{name: tensor.shape for name, tensor in shard.items()} for shard in shards]
    if any(layout != layouts[0] for layout in layouts):
        raise InputError(f"The consolidated files in {folder} hold different tensors. Keep only those of one model.")
    tensors = {name: joined(name) for name in shards[0]}
    queries = tensors.get("layers.0.attention.wq.weight")
    if queries and "head_dim" not in params and len(set(queries.shape)) > 1:
        raise InputError(
            f"{folder} has {len(shards)} consolidated file(s), which hold only part of the model. Copy the rest."
        )
    return TrainingFiles("meta", tensors, params)
