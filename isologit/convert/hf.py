"""Hugging Face folders, to and from checkpoints."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from isologit.convert.architecture import HF_HEAD, Architecture
from isologit.convert.checkpoint import Checkpoint, map_tensors
from isologit.convert.registry import architecture_named
from isologit.convert.table import tidy_names, to_source
from isologit.errors import InputError
from isologit.formats.dtypes import DType
from isologit.formats.file_names import CONFIG
from isologit.formats.files import read_json
from isologit.formats.hub import Location
from isologit.formats.lazy import Tensors
from isologit.formats.shards import read_weights
from isologit.formats.side_files import side_files
from isologit.models.config import Config

TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")


def read_hf_config(folder: Path) -> tuple[Architecture[Any], Config, dict[str, Any]]:
    """The architecture, its config and the special token ids."""
    hf = read_json(folder, CONFIG)
    try:
        architecture = architecture_named(hf.get("model_type"))
        return architecture, architecture.read_config(hf), token_ids({**architecture.hf_tokens, **hf})
    except InputError as error:
        raise InputError(f"{folder / CONFIG}: {error}") from None


def token_ids(settings: Mapping[str, Any]) -> dict[str, Any]:
    def whole(key: str, value: Any) -> int:
        if type(value) not in (int, float) or not -1 <= value < 1 << 31 or value % 1:
            raise InputError(f"{key} is {settings[key]!r:.100}, which is not a token id. Correct it.")
        return int(value)

    given = {key: settings[key] for key in TOKEN_KEYS if settings.get(key) is not None}
    return {k: [whole(k, item) for item in v] if isinstance(v, list) else whole(k, v) for k, v in given.items()}


def as_list(token: int | list[int] | None) -> list[int]:
    return token if isinstance(token, list) else [] if token is None else [token]


def hf_names(architecture: Architecture[Any], tensors: Tensors, where: object) -> Tensors:
    prefix = architecture.hf_prefix
    return tidy_names(tensors, where, {rf"^(?!{re.escape(prefix)}|{HF_HEAD}$)": prefix}, architecture.stale)


def read_hf(location: Location) -> Checkpoint:
    folder = location.folder
    architecture, config, tokens = read_hf_config(folder)
    stored = hf_names(architecture, read_weights(folder), folder)
    config, tensors = map_tensors(architecture, config, architecture.rows, stored, folder)
    return Checkpoint(architecture, config, tensors, location, "hf", tokens, side_files(folder))


def hf_config(checkpoint: Checkpoint, dtype: DType) -> dict[str, Any]:
    tokens = {key: checkpoint.tokens.get(key) for key in TOKEN_KEYS}
    return {**checkpoint.architecture.write_config(checkpoint.config), **tokens, "torch_dtype": dtype.name}


def hf_tensors(checkpoint: Checkpoint) -> Tensors:
    return to_source(checkpoint.architecture.rows(checkpoint.config), checkpoint.tensors)


def for_transformers(checkpoint: Checkpoint) -> Checkpoint:
    """The same model in a form that transformers' class has, or an error that names what it lacks."""
    architecture = checkpoint.architecture
    config = architecture.for_transformers(checkpoint.config)
    reread = architecture.read_config(architecture.write_config(config))
    lost = [
        key for key in ("qkv_bias", "out_bias", "mlp_bias", "qk_norm") if vars(config).get(key) != vars(reread).get(key)
    ]
    if any(config.window(layer) != reread.window(layer) for layer in range(config.n_layers)):
        lost.append("sliding_window")
    if lost:
        raise InputError(
            f"{architecture.hf_class} cannot express this model's {lost[0]}. Use `isologit export` instead."
        )
    return checkpoint.widened(config)
