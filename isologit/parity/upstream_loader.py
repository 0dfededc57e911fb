"""Load a folder with transformers' own reader and config class, however untidily it was saved."""

import json
import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from pathlib import Path
from types import NoneType
from typing import Any, get_args

import torch
import transformers

from isologit.errors import InputError, first_line

_WRAPPER = r"(?:(?:_orig_mod|module|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.)+"
_UNWRAP = {f"^{_WRAPPER}": "", rf"\.{_WRAPPER}": "."}


def load_transformers(folder: Path, dtype: torch.dtype, attention: str | None = None) -> Any:
    """In the stored type the weights are only memory-mapped."""
    with quiet(), tempfile.TemporaryDirectory() as scratch:
        try:
            config = _read_config(folder)
            model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
            model, loading = model_class.from_pretrained(
                _plain_folder(folder, Path(scratch)),
                config=config,
                generation_config=transformers.GenerationConfig(),
                dtype=dtype,
                attn_implementation=attention,
                key_mapping=_UNWRAP,
                weights_only=True,
                output_loading_info=True,
            )
        except Exception as error:
            raise InputError(
                f"transformers cannot load {folder}: {first_line(error)}. Correct that, or use --no-verify."
            ) from None
    if missing := sorted(loading["missing_keys"]):
        raise InputError(f"transformers finds no {missing[0]} in {folder}. Rename the tensors, or use --no-verify.")
    return model.eval()


def _plain_folder(folder: Path, scratch: Path) -> Path:
    """transformers cannot read an index with a byte-order mark, and would apply an adapter beside the model."""
    indexes = {path.name: path.read_bytes() for path in folder.glob("*.index.json")}
    is_plain = all(content.startswith(b'{\n  "metadata"') for content in indexes.values())
    if is_plain and not any(folder.glob("adapter_*")):
        return folder
    for path in folder.iterdir():
        if path.name in indexes:
            (scratch / path.name).write_text(json.dumps({"metadata": {}} | json.loads(indexes[path.name])))
        elif not path.name.startswith("adapter_"):
            (scratch / path.name).symlink_to(path.absolute())
    return scratch


def _read_config(folder: Path) -> Any:
    """transformers' own config class, given the file less what it is too strict for: null, 1e4 for an integer."""
    values = json.loads((folder / "config.json").read_bytes())
    config_class = transformers.CONFIG_MAPPING[values["model_type"]]
    if values.get("num_key_value_heads", 0) is None:
        values["num_key_value_heads"] = values.get("num_attention_heads")
    types = {field.name: get_args(field.type) or (field.type,) for field in fields(config_class)}

    def tidy(settings: dict[str, Any]) -> dict[str, Any]:
        tidied = {}
        for key, value in settings.items():
            allowed = types.get(key, (int,) if key.endswith("position_embeddings") else ())
            if value is None and NoneType not in allowed:
                continue
            if type(value) is float and int in allowed and float not in allowed:
                value = int(value)
            elif type(value) is int and float in allowed and int not in allowed:
                value = float(value)
            tidied[key] = tidy(value) if key.startswith("rope_") and isinstance(value, dict) else value
        for key in ("rope_scaling", "rope_parameters"):
            if settings.get(key) and tidied[key].get("rope_type", tidied[key].get("type")) == "yarn":
                tidied[key].setdefault("factor", None)  # null here means "derive it"
        return tidied

    return config_class.from_dict(tidy(values))


@contextmanager
def quiet() -> Iterator[None]:
    log = transformers.utils.logging
    with ExitStack() as restore:
        restore.enter_context(warnings.catch_warnings(action="ignore"))
        restore.callback(log.set_verbosity, log.get_verbosity())
        if log.is_progress_bar_enabled():
            restore.callback(log.enable_progress_bar)
        log.set_verbosity(logging.CRITICAL)
        log.disable_progress_bar()
        yield
