"""A training checkpoint as a checkpoint of ours."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from isologit.convert.checkpoint import Checkpoint, map_tensors
from isologit.convert.native import manifest_model
from isologit.convert.table import tidy_names
from isologit.convert.training.files import read_training_files
from isologit.convert.training.infer import infer
from isologit.convert.training.llama import PAIRING, llama3_scaling
from isologit.convert.training.rope_table import table_fits
from isologit.errors import InputError
from isologit.formats.hub import Location
from isologit.formats.lazy import equal
from isologit.formats.manifest import has_manifest, read_manifest
from isologit.formats.side_files import side_files
from isologit.models.config import ModelArgs
from isologit.models.settings import build
from isologit.terminal import notice


def read_training_checkpoint(location: Location, settings: Mapping[str, Any]) -> Checkpoint:
    where = location.file or location.folder
    files = read_training_files(location)
    tensors = files.tidied(where)
    given = {key: _parse(value) if isinstance(value, str) else value for key, value in settings.items()}
    tokens: dict[str, Any] = {}
    beside = {}
    if has_manifest(location.folder) and not location.file:  # we wrote this folder, and noted its config
        _, noted, tokens = manifest_model(read_manifest(location.folder), location.folder)
        given, beside = {PAIRING: "neighbours", **vars(noted), **given}, side_files(location.folder)
    found = infer(files, tensors, given, where)
    architecture = found.architecture

    heads = [tensors[name] for name in (architecture.head, "lm_head.weight") if name in tensors]
    embedding = tensors.get(architecture.embedding) or tensors["transformer.wte.weight"]
    if not heads and "tie_embeddings" not in given:
        found.needed["tie_embeddings"] = "true (no head is stored)"
    if found.needed:
        lacking = ", ".join(found.needed)
        raise InputError(f"{where} ({found.format}) does not store {lacking}. Add: {found.options_needed}")
    config = build(
        architecture.config_class, {"tie_embeddings": bool(heads) and equal(embedding, heads[0]), **found.values}
    )
    if isinstance(config, ModelArgs) and "freqs_cis" in tensors and not table_fits(tensors["freqs_cis"], config):
        raise InputError(
            f"The freqs_cis in {where} does not fit head_dim {config.head_size}, theta {config.rope_theta:g} and "
            f"{'this' if config.rope_scaling else 'no'} scaling. "
            "Correct --set rope_theta=X and --set rope_scaling=llama3:FACTOR|JSON."
        )
    config, mapped = map_tensors(
        architecture, config, found.rows, tidy_names(tensors, where, {}, architecture.stale), where
    )
    for choice in found.assumed:
        notice(choice)
    checkpoint = Checkpoint(architecture, config, mapped, location, found.format, tokens, beside)
    return checkpoint.widened(config)  # nanoGPT may have no biases at all; ours are then zero


def _parse(text: str) -> Any:
    """A value as people type it: JSON, Python's spelling of its constants, `llama3:8`, or a bare word."""
    text = text.strip()
    kind, _, factor = text.partition(":")
    with suppress(ValueError, RecursionError):
        if kind in ("llama3", "linear") and factor:
            return llama3_scaling(float(factor)) if kind == "llama3" else {"rope_type": kind, "factor": float(factor)}
        return json.loads({"none": "null", "true": "true", "false": "false"}.get(text.lower(), text))
    with suppress(ValueError):
        return float(text)  # 500_000, .5
    return text
