"""Llama's relatives: the same module and table, with other config keys and defaults."""

from collections.abc import Mapping
from typing import Any

from isologit.convert.architecture import unsupported
from isologit.convert.llama import ATTENTION_BIAS, COMMON_KEYS, Llama
from isologit.models.config import ModelArgs

_FULL, _SLIDING = "full_attention", "sliding_attention"


class Mistral(Llama):
    name, hf_class = "mistral", "MistralForCausalLM"
    hf_keys = COMMON_KEYS
    defaults: Mapping[str, Any] = {"hidden_dim": 14336, "max_seq_len": 131072, "n_kv_heads": 8}

    def read_window(self, hf: Mapping[str, Any], config: ModelArgs) -> dict[str, Any]:
        if hf.get("layer_types") is not None:
            raise unsupported("layer_types", hf["layer_types"], "Mistral has one window for all layers: remove it")
        return {"sliding_window": hf.get("sliding_window", 4096)}  # absent and null differ

    def write_config(self, config: ModelArgs) -> dict[str, Any]:
        return {**super().write_config(config), "sliding_window": config.sliding_window}


class Qwen2(Llama):
    name, hf_class = "qwen2", "Qwen2ForCausalLM"
    hf_tokens: Mapping[str, int] = {}
    hf_keys = COMMON_KEYS
    _SIZES: Mapping[str, Any] = {"vocab_size": 151936, "hidden_dim": 22016, "max_seq_len": 32768, "n_kv_heads": 32}
    defaults: Mapping[str, Any] = {**_SIZES, "qkv_bias": True}

    def read_window(self, hf: Mapping[str, Any], config: ModelArgs) -> dict[str, Any]:
        window = hf.get("sliding_window", 4096) if hf.get("use_sliding_window") else None
        first = 28 if hf.get("max_window_layers") is None else hf["max_window_layers"]
        if not isinstance(first, int | float):
            raise unsupported("max_window_layers", first, "Give a number")
        kinds = hf.get("layer_types") or [_SLIDING if window and n >= first else _FULL for n in range(config.n_layers)]
        allowed = (_FULL, _SLIDING) if window else (_FULL,)
        if not isinstance(kinds, list) or len(kinds) != config.n_layers or any(kind not in allowed for kind in kinds):
            raise unsupported("layer_types", kinds, f"Give each layer {' or '.join(allowed)}")
        sliding = [layer for layer, kind in enumerate(kinds) if kind == _SLIDING]
        return {"sliding_window": window, "sliding_layers": sliding} if sliding else {}

    def write_config(self, config: ModelArgs) -> dict[str, Any]:
        kinds = [_SLIDING if config.window(layer) else _FULL for layer in range(config.n_layers)]
        window = {"use_sliding_window": _SLIDING in kinds, "sliding_window": config.sliding_window}
        return {**super().write_config(config), **window, "layer_types": kinds}


class Qwen3(Qwen2):
    name, hf_class = "qwen3", "Qwen3ForCausalLM"
    hf_keys = COMMON_KEYS | ATTENTION_BIAS
    defaults: Mapping[str, Any] = {**Qwen2._SIZES, "head_dim": 128, "qk_norm": True}
