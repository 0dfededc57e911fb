"""State dicts that load strictly into the book's `GPTModel` or ezpz's `Transformer`."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from isologit.convert.checkpoint import Checkpoint
from isologit.convert.training.rope_table import rope_table
from isologit.errors import InputError
from isologit.formats.mapped import mapped_tensors
from isologit.models.config import GPT2Config, ModelArgs
from isologit.models.rope import Rope


def constructor_arguments(checkpoint: Checkpoint) -> dict[str, Any]:
    """Or an error that names what the class cannot express."""
    config = checkpoint.config
    if isinstance(config, GPT2Config):
        fixed = {"activation": "gelu_tanh", "norm_eps": 1e-5, "scale_attention": True, "scale_by_inverse_layer": False}
        _require("The book's GPTModel", config, fixed | {"ffn_width": 4 * config.emb_dim})
        keys = ("vocab_size", "context_length", "emb_dim", "n_heads", "n_layers", "drop_rate", "qkv_bias")
        return {key: getattr(config, key) for key in keys}

    absent = dict.fromkeys(("qkv_bias", "out_bias", "mlp_bias", "qk_norm"), False)
    if (config.sliding_window or config.max_seq_len) >= config.max_seq_len:
        config = replace(config, sliding_window=None)
    _require(
        "ezpz's Transformer",
        config,
        absent | {"activation": "silu", "sliding_window": None, "head_size": config.dim / config.n_heads},
    )
    # The class derives its width and rounds it up to a multiple. Any smaller width then rounds up to the right one.
    too_wide = int(8 * config.dim / 3) > config.ffn_width
    return {
        **{
            key: getattr(config, key)
            for key in ("dim", "n_layers", "n_heads", "vocab_size", "norm_eps", "rope_theta", "max_seq_len")
        },
        "n_kv_heads": config.kv_heads,
        "multiple_of": config.ffn_width,
        "ffn_dim_multiplier": config.ffn_width / (8 * config.dim / 3) if too_wide else None,
    }


def _require(name: str, config: GPT2Config | ModelArgs, fixed: dict[str, Any]) -> None:
    for key, value in fixed.items():
        if getattr(config, key) != value:
            raise InputError(
                f"{name} always has {key} = {value}, and this model has {getattr(config, key)}. "
                "Train it with isologit.load, or use native-to-hf."
            )


def state_dict(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """With the buffers that a strict load wants. Neither class ties, so a tied head is a second copy."""
    config = checkpoint.config
    state = mapped_tensors(checkpoint.with_head())
    if isinstance(config, GPT2Config):
        mask = torch.ones(config.context_length, config.context_length).triu_(1)
        return state | {f"trf_blocks.{layer}.att.mask": mask for layer in range(config.n_layers)}
    rope = Rope(config.head_size, config.rope_theta, config.rope_scaling)
    return state | {"freqs_cis": rope_table(rope, torch.arange(2 * config.max_seq_len))}
