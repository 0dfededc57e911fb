"""Llama: the table and the config translation."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from isologit.convert.architecture import HF_HEAD, Architecture, agreed, refuse_unsupported, unsupported
from isologit.convert.table import SAME, PairRows, Row, linear
from isologit.errors import InputError
from isologit.models.config import ModelArgs
from isologit.models.settings import Positions, build, coerce

if TYPE_CHECKING:
    from isologit.models.decoder import Decoder

_ORIGINAL_CONTEXT = "original_max_position_embeddings"
COMMON_KEYS = {
    "vocab_size": "vocab_size",
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "activation": "hidden_act",
    "max_seq_len": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
    "attn_drop_rate": "attention_dropout",
}
ATTENTION_BIAS = {"qkv_bias": "attention_bias", "out_bias": "attention_bias"}


class Llama(Architecture[ModelArgs]):
    name, hf_class, config_class = "llama", "LlamaForCausalLM", ModelArgs
    hf_prefix, stale = "model.", r"(^|\.)(rotary_emb\.inv_freq|rope\.freqs|freqs_cis)$"
    embedding, head = "tok_embeddings.weight", "output.weight"
    hf_tokens: Mapping[str, int] = {"bos_token_id": 1, "eos_token_id": 2}
    hf_keys: Mapping[str, str] = {**COMMON_KEYS, **ATTENTION_BIAS, "mlp_bias": "mlp_bias"}
    defaults: Mapping[str, Any] = {"hidden_dim": 11008, "max_seq_len": 2048}  # for keys that a file leaves out

    def rows(self, config: ModelArgs) -> list[Row]:
        dim, wide, head = config.dim, config.ffn_width, config.head_size
        queries, keys, paired = config.n_heads * head, config.kv_heads * head, PairRows(head)
        block = [
            ("input_layernorm", "attention_norm", (dim,), SAME, False),
            ("self_attn.q_proj", "attention.wq", (queries, dim), paired, config.qkv_bias),
            ("self_attn.k_proj", "attention.wk", (keys, dim), paired, config.qkv_bias),
            ("self_attn.v_proj", "attention.wv", (keys, dim), SAME, config.qkv_bias),
            ("self_attn.o_proj", "attention.wo", (dim, queries), SAME, config.out_bias),
            ("post_attention_layernorm", "ffn_norm", (dim,), SAME, False),
            ("mlp.gate_proj", "feed_forward.w1", (wide, dim), SAME, config.mlp_bias),
            ("mlp.up_proj", "feed_forward.w3", (wide, dim), SAME, config.mlp_bias),
            ("mlp.down_proj", "feed_forward.w2", (dim, wide), SAME, config.mlp_bias),
        ]
        if config.qk_norm:
            block += [(f"self_attn.{x}_norm", f"attention.{x}_norm", (head,), paired, False) for x in "qk"]
        rows = [Row("model.embed_tokens.weight", [self.embedding], (config.vocab_size, dim))]
        for layer in range(config.n_layers):
            for hf, ours, shape, transform, bias in block:
                rows += linear(f"model.layers.{layer}.{hf}", [f"layers.{layer}.{ours}"], shape, transform, bias)
        rows.append(Row("model.norm.weight", ["norm.weight"], (dim,)))
        return rows if config.tie_embeddings else [*rows, Row(HF_HEAD, [self.head], (config.vocab_size, dim))]

    def read_config(self, hf: Mapping[str, Any]) -> ModelArgs:
        values = {"norm_eps": 1e-6, **self.defaults, **self.renamed(hf)}
        if hf.get("num_key_value_heads", 0) is None:  # null is one for each query head, whatever the default
            values["n_kv_heads"] = None
        config = build(ModelArgs, values, self.hf_keys)
        return build(ModelArgs, {**vars(config), **_read_rope(hf, config), **self.read_window(hf, config)})

    def read_window(self, hf: Mapping[str, Any], config: ModelArgs) -> dict[str, Any]:
        if hf.get("sliding_window") is not None:
            raise unsupported("sliding_window", hf["sliding_window"], "Llama has none: remove it, or use mistral")
        return {}

    def write_config(self, config: ModelArgs) -> dict[str, Any]:
        # transformers 4 ignores rope_parameters without a word, and 5 reads this older spelling too.
        scaling = config.rope_scaling and {k: v for k, v in asdict(config.rope_scaling).items() if v is not None}
        hf = self.renamed_back(
            config, hidden_dim=config.ffn_width, n_kv_heads=config.kv_heads, head_dim=config.head_size
        )
        return {**hf, "rope_theta": config.rope_theta, "rope_scaling": scaling}

    def for_transformers(self, config: ModelArgs) -> ModelArgs:
        biased = (config.qkv_bias or config.out_bias) and "qkv_bias" in self.hf_keys
        return replace(config, qkv_bias=True, out_bias=True) if biased else config

    def module(self, config: ModelArgs) -> "Decoder":
        from isologit.models.llama import Transformer

        return Transformer(config)


def _read_rope(hf: Mapping[str, Any], config: ModelArgs) -> dict[str, Any]:
    """transformers 4 writes rope_theta and rope_scaling; 5 writes both into rope_parameters."""
    thetas, scalings = {"rope_theta": hf.get("rope_theta")}, {}
    for key in ("rope_scaling", "rope_parameters"):
        if hf.get(key) in (None, {}):
            continue
        if not isinstance(hf[key], dict):
            raise InputError(f"The config's {key!r} is {hf[key]!r:.100}, and must be an object or null. Correct it.")
        refuse_unsupported(hf[key])
        given = {
            name: value for name, value in hf[key].items() if value is not None and name != "partial_rotary_factor"
        }
        thetas[f"{key}.rope_theta"] = given.pop("rope_theta", None)
        kind = agreed("the RoPE type", {name: given.pop(name, None) for name in ("rope_type", "type")}) or "default"
        if kind not in ("default", "linear", "llama3", "yarn"):
            raise unsupported("rope_type", kind, "It has default, linear, llama3 and yarn")
        if kind == "default" and given:
            raise unsupported(key, given, "Give the rope_type that these keys belong to")
        scalings[key] = {"rope_type": kind, **given}
    scaling = agreed("the RoPE scaling", scalings)
    if scaling and scaling["rope_type"] in ("llama3", "yarn"):
        spellings = {_ORIGINAL_CONTEXT: hf.get(_ORIGINAL_CONTEXT), "the RoPE key": scaling.get(_ORIGINAL_CONTEXT)}
        original = coerce(agreed(_ORIGINAL_CONTEXT, spellings) or config.max_seq_len, Positions, _ORIGINAL_CONTEXT)
        scaling[_ORIGINAL_CONTEXT] = original
        if scaling["rope_type"] == "yarn":
            scaling.setdefault("factor", config.max_seq_len / original)
    scaled = scaling and scaling["rope_type"] != "default"
    return {"rope_theta": agreed("RoPE's theta", thetas), "rope_scaling": scaling if scaled else None}
