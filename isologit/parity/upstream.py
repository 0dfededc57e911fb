"""The judge: transformers' own model, read by its own loader and run with eager attention.

Two matching mistakes would cancel, so this file shares no reader, table or config parser with the converters.
"""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from isologit.errors import InputError
from isologit.formats.mapped import lazy_views
from isologit.parity.torch_model import TorchModel
from isologit.parity.upstream_loader import load_transformers, quiet
from isologit.runtime.streaming import EXACT, Arithmetic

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


class Upstream(TorchModel):
    def __init__(self, folder: Path, stored: torch.dtype, adapter: Path | None = None, rows: int | None = None) -> None:
        """`rows` is the size of the vocabulary, where the adapter was trained with a larger one."""
        self.model = load_transformers(folder, stored, "eager")
        self.config = self.model.config
        if adapter:
            self._attach(adapter, rows)
        self.module = self.model
        self.rope = self._rotation if hasattr(self.model.base_model, "rotary_emb") else None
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
        with quiet():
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

    def _rotation(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = self.model.base_model.rotary_emb(torch.zeros(()), positions[None])
        return cos[0].chunk(2, -1)[0], sin[0].chunk(2, -1)[0]
