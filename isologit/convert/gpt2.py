"""GPT-2: the table and the config translation."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from isologit.convert.architecture import HF_HEAD, Architecture, agreed
from isologit.convert.table import TRANSPOSE, Row, linear
from isologit.models.config import GPT2Config
from isologit.models.settings import build

if TYPE_CHECKING:
    from isologit.models.decoder import Decoder

_ALIASES = {
    "n_embd": "hidden_size",
    "n_positions": "max_position_embeddings",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
}


class GPT2(Architecture[GPT2Config]):
    name, hf_class, config_class = "gpt2", "GPT2LMHeadModel", GPT2Config
    hf_prefix, stale = "transformer.", r"\.(attn\.(masked_)?bias|att\.mask)$"
    embedding, head = "tok_emb.weight", "out_head.weight"
    hf_tokens: Mapping[str, int] = {"bos_token_id": 50256, "eos_token_id": 50256}
    hf_keys: Mapping[str, str] = {
        "vocab_size": "vocab_size",
        "context_length": "n_positions",
        "emb_dim": "n_embd",
        "n_heads": "n_head",
        "n_layers": "n_layer",
        "hidden_dim": "n_inner",
        "activation": "activation_function",
        "norm_eps": "layer_norm_epsilon",
        "scale_attention": "scale_attn_weights",
        "scale_by_inverse_layer": "scale_attn_by_inverse_layer_idx",
        "tie_embeddings": "tie_word_embeddings",
        "drop_rate": "resid_pdrop",
        "emb_drop_rate": "embd_pdrop",
        "attn_drop_rate": "attn_pdrop",
    }

    def rows(self, config: GPT2Config) -> list[Row]:
        dim, wide, vocabulary = config.emb_dim, config.ffn_width, config.vocab_size

        def norm(source: str, native: str) -> list[Row]:
            return [
                Row(f"{source}.weight", [f"{native}.scale"], (dim,)),
                Row(f"{source}.bias", [f"{native}.shift"], (dim,)),
            ]

        rows = [
            Row("transformer.wte.weight", [self.embedding], (vocabulary, dim)),
            Row("transformer.wpe.weight", ["pos_emb.weight"], (config.context_length, dim)),
        ]
        for layer in range(config.n_layers):
            hf, ours = f"transformer.h.{layer}", f"trf_blocks.{layer}"
            qkv = [f"{ours}.att.W_{part}" for part in ("query", "key", "value")]
            rows += norm(f"{hf}.ln_1", f"{ours}.norm1")
            rows += linear(f"{hf}.attn.c_attn", qkv, (dim, dim), TRANSPOSE, config.qkv_bias)
            rows += linear(f"{hf}.attn.c_proj", [f"{ours}.att.out_proj"], (dim, dim), TRANSPOSE, True)
            rows += norm(f"{hf}.ln_2", f"{ours}.norm2")
            rows += linear(f"{hf}.mlp.c_fc", [f"{ours}.ff.layers.0"], (wide, dim), TRANSPOSE, True)
            rows += linear(f"{hf}.mlp.c_proj", [f"{ours}.ff.layers.2"], (dim, wide), TRANSPOSE, True)
        rows += norm("transformer.ln_f", "final_norm")
        return rows if config.tie_embeddings else [*rows, Row(HF_HEAD, [self.head], (vocabulary, dim))]

    def read_config(self, hf: Mapping[str, Any]) -> GPT2Config:
        # reorder_and_upcast_attn changes only the rounding of half-precision training, so it needs no setting.
        aliased = {key: agreed(key, {key: hf.get(key), alias: hf.get(alias)}) for key, alias in _ALIASES.items()}
        values = {"emb_drop_rate": 0.1, "attn_drop_rate": 0.1, **self.renamed({**hf, **aliased})}
        return build(GPT2Config, values, self.hf_keys)

    def write_config(self, config: GPT2Config) -> dict[str, Any]:
        unset = {key: config.drop_rate for key in ("emb_drop_rate", "attn_drop_rate") if getattr(config, key) is None}
        return self.renamed_back(config, **unset)

    def for_transformers(self, config: GPT2Config) -> GPT2Config:
        return replace(config, qkv_bias=True)

    def module(self, config: GPT2Config) -> "Decoder":
        from isologit.models.gpt2 import GPTModel

        return GPTModel(config)
