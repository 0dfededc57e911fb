"""Recognise what a folder holds, and open a runner on it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isologit.convert.hf import read_hf_config, token_ids
from isologit.convert.native import manifest_model
from isologit.convert.source import read_checkpoint
from isologit.errors import InputError
from isologit.formats.dtypes import FP32
from isologit.formats.file_names import CONFIG, GENAI_CONFIG, GRAPH
from isologit.formats.files import member, read_json
from isologit.formats.hub import Location
from isologit.formats.manifest import Manifest, has_manifest, read_manifest
from isologit.models.config import Config
from isologit.models.settings import Positions, Vocabulary, Width, coerce
from isologit.runtime.runner import Runner, check_device


@dataclass(frozen=True)
class Artifact:
    location: Location
    kind: str  # checkpoint, onnx or program
    manifest: Manifest | None
    model_type: str | None
    vocabulary: int
    context_length: int
    head_size: int
    tokens: dict[str, Any]

    @property
    def folder(self) -> Path:
        return self.location.folder

    @property
    def graph_path(self) -> Path:
        if self.manifest:
            return member(self.folder, self.manifest.options.get("graph"))
        named = self.location.file
        return member(self.folder, named.name if named and named.suffix == ".onnx" else GRAPH)


def open_artifact(location: Location) -> Artifact:
    folder = location.folder
    if has_manifest(folder):
        manifest = read_manifest(folder)
        kind = manifest.kind if manifest.kind in ("onnx", "program") else "checkpoint"
        architecture, config, tokens = manifest_model(manifest, folder)
        return Artifact(location, kind, manifest, architecture.name, *_sizes(config), tokens)
    if location.file.suffix == ".onnx" if location.file else (folder / GRAPH).exists():
        return _genai_export(location) if (folder / GENAI_CONFIG).exists() else _other_export(location)
    if not (folder / CONFIG).exists():
        read_checkpoint(location)  # raises, with the next step for this kind of folder
    architecture, config, tokens = read_hf_config(folder)
    return Artifact(location, "checkpoint", None, architecture.name, *_sizes(config), tokens)


def _genai_export(location: Location) -> Artifact:
    match read_json(location.folder, GENAI_CONFIG):
        case {"model": {"vocab_size": rows, "context_length": context, "decoder": {"head_size": head}} as model}:
            sizes = (
                coerce(rows, Vocabulary, "vocab_size"),
                coerce(context, Positions, "context_length"),
                coerce(head, Width, "head_size"),
            )
            return Artifact(location, "onnx", None, str(model.get("type")), *sizes, token_ids(model))
    raise InputError(
        f"{location.folder / GENAI_CONFIG} lacks vocab_size, context_length or head_size. Export the model again."
    )


def _other_export(location: Location) -> Artifact:
    """Another tool's export is judged by what it computes, so only its sizes are read."""
    hf = read_json(location.folder, CONFIG)

    def size(hint: Any, *keys: str) -> int:
        return int(coerce(next((hf[key] for key in keys if hf.get(key)), None), hint, keys[0]))

    if hf.get("head_dim"):
        head = size(Width, "head_dim")
    else:
        width, heads = size(Width, "hidden_size", "n_embd"), size(Width, "num_attention_heads", "n_head")
        head = coerce(width // heads, Width, "head_dim")
    sizes = size(Vocabulary, "vocab_size"), size(Positions, "max_position_embeddings", "n_positions"), head
    return Artifact(location, "onnx", None, str(hf.get("model_type")), *sizes, token_ids(hf))


def _sizes(config: Config) -> tuple[int, int, int]:
    return config.vocab_size, config.context_length, config.head_size


def open_runner(artifact: Artifact, device: str, trust: bool = False) -> Runner:
    check_device(device)
    if artifact.kind == "onnx":
        from isologit.formats.onnx_file import read_graph
        from isologit.runtime.onnx_runner import onnx_runner

        if device == "cpu" and artifact.manifest and artifact.manifest.options.get("activations") == "bf16":
            raise InputError("ONNX Runtime cannot run bf16 on a CPU. Use --device cuda, or export with --target cpu.")
        return onnx_runner(artifact.graph_path, read_graph(artifact.graph_path), device, artifact.head_size)

    from isologit.runtime.modules import ModuleRunner, resident_module, torch_device

    place = torch_device(device)
    if artifact.kind == "program":
        from isologit.runtime.program_runner import open_program

        return open_program(artifact, place, trust)
    checkpoint = read_checkpoint(artifact.location)
    return ModuleRunner(resident_module(checkpoint, FP32 if device == "cpu" else checkpoint.dtype, place), place)
