"""Merge a PEFT LoRA adapter into a checkpoint, lazily."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from isologit.convert.architecture import HF_HEAD
from isologit.convert.checkpoint import Checkpoint
from isologit.convert.hf import hf_names
from isologit.convert.table import SAME, TRANSPOSE, Row, fold_layers, native_rows, to_native
from isologit.errors import InputError
from isologit.formats.dtypes import FP32, Array
from isologit.formats.file_names import ADAPTER_CONFIG
from isologit.formats.files import member, read_json
from isologit.formats.hub import Fetch, Location, tokenizer_only
from isologit.formats.lazy import LazyTensor, Tensors, equal
from isologit.formats.shards import read_weight_file
from isologit.formats.side_files import GENERATION_CONFIG, has_tokenizer, side_files
from isologit.models.settings import NonNegative, coerce

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_WRAPPERS = re.compile(r"^base_model\.model\.|\.(base_layer|modules_to_save)(?=\.)")
_FACTOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
# Any other key that is set names a variant, which is refused.
_UNDERSTOOD = {
    *("r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern", "modules_to_save", "bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "init_lora_weights", "eva_config", "runtime_config"),
    *("megatron_core", "qalora_group_size"),
}
_INITS_THAT_KEEP_THE_BASE = (None, True, False, "gaussian", "eva", "orthogonal")


def adapter_files(names: list[str], fetch: Fetch) -> None:
    tokenizer_only(names, fetch)
    for name in [name for name in (ADAPTER_CONFIG, *_WEIGHTS) if name in names][:2]:
        fetch(name)


def merge_adapter(base: Checkpoint, adapter: Location) -> Checkpoint:
    """Merged matrices are fp32, and are computed as they are read."""
    folder, architecture = adapter.folder, base.architecture
    if base.format != "hf":
        raise InputError("An adapter needs its Hugging Face base model. Name that, or run native-to-hf first.")
    settings = _read_settings(adapter)
    stored = read_weight_file(
        member(folder, next((name for name in _WEIGHTS if (folder / name).exists()), _WEIGHTS[0]))
    )
    stored = {_WRAPPERS.sub("", name): tensor for name, tensor in stored.items() if ".original_module." not in name}
    factors: dict[str, Tensors] = {}
    for name in list(stored):
        if match := _FACTOR.fullmatch(name):
            factors.setdefault(match[1], {})[match[2]] = stored.pop(name)
    if not factors:
        raise InputError(f"{folder} holds no LoRA matrices. Save the adapter again with save_pretrained.")

    merged = _with_replacements(base, hf_names(architecture, stored, folder), settings, folder)
    rows, tensors = {row.source: row for row in architecture.rows(merged.config)}, dict(merged.tensors)
    for module, found in factors.items():
        (source,) = hf_names(architecture, {f"{module}.weight": next(iter(found.values()))}, folder)
        if source not in rows or len(rows[source].shape) != 2:
            raise InputError(
                f"The adapter targets {module!r:.200}, which this model lacks. Name the base that it was trained on."
            )
        tensors |= _merge(rows[source], tensors, found, module, settings)
    config = merged.config
    if base.config.tie_embeddings and equal(tensors[architecture.head], tensors[architecture.embedding]):
        config = replace(config, tie_embeddings=True)
        del tensors[architecture.head]
    files = base.side_files
    if has_tokenizer(folder):  # it may have gained tokens
        files = {name: path for name, path in files.items() if name == GENERATION_CONFIG} | side_files(folder)
    return replace(merged, config=config, tensors=tensors, side_files=files, adapter=adapter)


def _read_settings(adapter: Location) -> dict[str, Any]:
    settings = read_json(adapter.folder, ADAPTER_CONFIG)
    refused = [key for key, value in settings.items() if value and key not in _UNDERSTOOD]
    for key, allowed in (("peft_type", ("LORA",)), ("task_type", (None, "CAUSAL_LM"))):
        if settings.get(key) not in allowed:
            refused.insert(0, key)
    if refused:
        raise InputError(
            f"The adapter sets {refused[0]!r:.100} to {settings.get(refused[0])!r:.100}, which is not implemented. "
            "Merge it with peft's merge_and_unload, and convert the result."
        )
    if settings.get("init_lora_weights") not in _INITS_THAT_KEEP_THE_BASE:
        raise InputError(
            f"The adapter was started with {settings['init_lora_weights']!r:.100}, which alters the base weights. "
            "Merge it with peft's merge_and_unload, and convert the result."
        )
    return settings


def _with_replacements(base: Checkpoint, stored: Tensors, settings: dict[str, Any], where: object) -> Checkpoint:
    """The base, untied, with the whole tensors that the adapter brings."""
    architecture = base.architecture
    embedding = architecture.rows(base.config)[0].source
    if base.config.tie_embeddings and len(ends := {embedding, HF_HEAD} & stored.keys()) == 1:
        (given,) = ends
        is_copy = any(
            given.removesuffix(".weight").endswith(str(name)) for name in settings.get("modules_to_save") or ()
        )
        if settings.get("ensure_weight_tying") or not is_copy:  # modules_to_save trains a copy, and so unties
            stored = {embedding: stored[given], HF_HEAD: stored[given], **stored}
    untied = base.widened(replace(base.config, tie_embeddings=False))
    config = replace(untied.config, vocab_size=stored[embedding].shape[0]) if embedding in stored else untied.config
    rows = architecture.rows(config)
    replaced = to_native([row for row in rows if row.source in stored], stored, where)
    return replace(untied, config=config, tensors=to_native(native_rows(rows), untied.tensors | replaced, where))


def _merge(row: Row, tensors: Tensors, found: Tensors, module: str, settings: dict[str, Any]) -> Tensors:
    if "embedding_A" in found and "embedding_B" in found:
        if settings.get("use_dora"):
            raise InputError(
                f"The adapter uses DoRA on the embedding {module!r}, which isologit does not merge. Merge it with peft."
            )
        found = {"A": found["embedding_B"].transposed(), "B": found["embedding_A"].transposed()}
    outputs, rank = row.shape[0] * len(row.natives), found["A"].shape[0] if "A" in found and found["A"].shape else 0
    shapes = {"A": (rank, row.shape[1]), "B": (outputs, rank)} | (
        {"magnitude_vector": (outputs,)} if settings.get("use_dora") else {}
    )
    if not rank or {key: tensor.shape for key, tensor in found.items()} != shapes:
        listed = fold_layers(f"lora_{key} {list(tensor.shape)}" for key, tensor in found.items())
        raise InputError(
            f"The adapter's {module!r:.200} ({listed}) does not fit this model. Name the base that it was trained on."
        )
    scale = _alpha(settings, module) / (rank**0.5 if settings.get("use_rslora") else rank)

    # B and the magnitudes have one row for each output, so they are reordered and split as a bias would be.
    along = replace(row, transform=SAME if row.transform is TRANSPOSE else row.transform)
    ups = along.to_native(found["B"].cast(FP32))
    lengths = along.to_native(found["magnitude_vector"].cast(FP32)) if "magnitude_vector" in found else {}

    def merged(name: str) -> LazyTensor:
        base = tensors[name].cast(FP32)

        def read(start: int, stop: int) -> Array:
            rows: Array = base.read(start, stop) + scale * (ups[name].read(start, stop) @ found["A"].cast(FP32).whole())
            if lengths:
                rows *= (lengths[name].read(start, stop) / np.linalg.norm(rows, axis=1))[:, None]
            return rows

        return LazyTensor(base.shape, FP32, read)

    return {name: merged(name) for name in row.natives}


def _alpha(settings: dict[str, Any], module: str) -> float:
    """The rank needs no such look-up, since the shapes give it."""
    alpha = 8 if settings.get("lora_alpha") is None else settings["lora_alpha"]
    try:
        for pattern, value in (settings.get("alpha_pattern") or {}).items():
            if re.search(r"\)[*+{]", pattern):
                raise re.error("a repeated group can take for ever to match")
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                alpha = value
                break
    except (re.error, AttributeError) as error:
        raise InputError(f"The adapter's alpha_pattern cannot be used: {error}. Correct it.") from None
    return float(coerce(alpha, NonNegative, "lora_alpha"))
