"""The judge: transformers' own model, read by its own loader and run with eager attention.

Two matching mistakes would cancel, so this file shares no reader, table or config parser with the converters.
"""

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
from torch import Tensor

from isologit.errors import InputError, first_line
from isologit.formats.mapped import lazy_views
from isologit.parity.torch_model import TorchModel
from isologit.runtime.streaming import EXACT, Arithmetic

_WRAPPER = r"(?:(?:_orig_mod|module|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.)+"
_UNWRAP = {f"^{_WRAPPER}": "", rf"\.{_WRAPPER}": "."}
# Native path to transformers' path: before the blocks, the blocks, inside one, and after them.
_GPT2_SITES = (
    {"tok_emb": "transformer.wte", "pos_emb": "transformer.wpe"},
    ("trf_blocks", "transformer.h"),
    {"norm1": "ln_1", "att": "attn", "norm2": "ln_2", "ff": "mlp"},
    {"final_norm": "transformer.ln_f", "out_head": "lm_head"},
)
_LLAMA_SITES = (
    {"tok_embeddings": "model.embed_tokens"},
    ("layers", "model.layers"),
    {
        "attention_norm": "input_layernorm",
        "attention": "self_attn",
        "ffn_norm": "post_attention_layernorm",
        "feed_forward": "mlp",
    },
    {"norm": "model.norm", "output": "lm_head"},
)


def load_transformers(folder: Path, dtype: torch.dtype, attention: str | None = None) -> Any:
    """In the stored type the weights are only memory-mapped."""
    with _quiet(), tempfile.TemporaryDirectory() as scratch:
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
    if all(content.startswith(b'{\n  "metadata"') for content in indexes.values()) and not any(
        folder.glob("adapter_*")
    ):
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
def _quiet() -> Iterator[None]:
    log = transformers.utils.logging
    with ExitStack() as restore:
        restore.enter_context(warnings.catch_warnings(action="ignore"))
        restore.callback(log.set_verbosity, log.get_verbosity())
        if log.is_progress_bar_enabled():
            restore.callback(log.enable_progress_bar)
        log.set_verbosity(logging.CRITICAL)
        log.disable_progress_bar()
        yield


class Upstream(TorchModel):
    def __init__(self, folder: Path, stored: torch.dtype, adapter: Path | None = None, rows: int | None = None) -> None:
        """`rows` is the size of the vocabulary, where the adapter was trained with a larger one."""
        self.model = load_transformers(folder, stored, "eager")
        self.config = self.model.config
        if adapter:
            self._attach(adapter, rows)
        self.module = self.model
        self.weights = lazy_views(dict(self.module.named_parameters(remove_duplicate=False)), release=not adapter)
        before, (ours, theirs), inside, after = _GPT2_SITES if self.config.model_type == "gpt2" else _LLAMA_SITES
        layers = range(self.config.num_hidden_layers)
        blocks = {f"{ours}.{n}.{native}": f"{theirs}.{n}.{hf}" for n in layers for native, hf in inside.items()}
        self.sites = {native: self.model.get_submodule(hf) for native, hf in (before | blocks | after).items()}

    def _attach(self, adapter: Path, rows: int | None) -> None:
        try:
            from peft import LoraConfig, PeftModel
        except ImportError:
            raise InputError(
                "An adapter is verified against peft. Install it (pip install peft), or use --no-verify."
            ) from None
        with _quiet():
            if rows and rows != self.config.vocab_size:
                self.model.resize_token_embeddings(rows, mean_resizing=False)
            values = json.loads((adapter / "adapter_config.json").read_bytes())
            known = {field.name for field in fields(LoraConfig)}
            config = LoraConfig(**{key: value for key, value in values.items() if key in known and value is not None})
            # peft rounds replacement tensors to the base's type as it loads them, so the base must be fp32.
            PeftModel.from_pretrained(self.model.float(), adapter, config=config).eval()

    def call(self, tokens: Tensor, positions: Tensor) -> Tensor:
        # Without a mask, transformers takes a jump in the positions for the start of another packed sequence.
        mask = torch.ones_like(tokens)
        logits: Tensor = self.model(
            input_ids=tokens, attention_mask=mask, position_ids=positions, use_cache=False
        ).logits
        return logits

    @contextmanager
    def running(self, arithmetic: Arithmetic = EXACT) -> Iterator[None]:
        rotary = getattr(self.model.base_model, "rotary_emb", None)
        with ExitStack() as stack:
            stack.enter_context(super().running(arithmetic))
            if arithmetic.dtype == torch.float64 and rotary:
                # The frequencies stay fp32 in any type, so move their last bit to see what their rounding does.
                stack.callback(setattr, rotary, "inv_freq", rotary.inv_freq)
                rotary.inv_freq = rotary.inv_freq.nextafter(torch.zeros(()))
            if arithmetic.dtype != torch.float32:
                for module in self.model.modules():  # this path computes the same, and only in fp32
                    if getattr(module, "reorder_and_upcast_attn", False):
                        module.reorder_and_upcast_attn = False
            yield

    def settings(self) -> dict[str, Any]:
        config = self.config
        window = getattr(config, "sliding_window", None)
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
        return {
            "norm_eps": config.layer_norm_epsilon if config.model_type == "gpt2" else config.rms_norm_eps,
            "context_length": config.max_position_embeddings,
            "windows": [window if kind == "sliding_attention" else None for kind in kinds],
        }

    def rope(self, positions: Tensor) -> tuple[Tensor, Tensor] | None:
        if not hasattr(self.model.base_model, "rotary_emb"):
            return None
        cos, sin = (
            table[0].chunk(2, -1)[0] for table in self.model.base_model.rotary_emb(torch.zeros(()), positions[None])
        )
        return cos, sin
