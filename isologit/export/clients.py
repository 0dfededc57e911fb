"""The config files that onnxruntime-genai, optimum and transformers.js read beside a graph."""

from pathlib import Path
from typing import Any

from isologit.convert.checkpoint import Checkpoint
from isologit.convert.hf import as_list, hf_config, token_ids
from isologit.export.target import Target
from isologit.formats.file_names import CONFIG, GENAI_CONFIG
from isologit.formats.files import write_json
from isologit.formats.side_files import generation_settings


def write_client_configs(folder: Path, checkpoint: Checkpoint, target: Target, fused_attention: bool) -> None:
    config = hf_config(checkpoint, target.dtype)
    if target.layout == "transformers.js":
        config["transformers.js_config"] = {"use_external_data_format": True, "dtype": target.js_dtype}
    write_json(folder / CONFIG, config)
    tokens = checkpoint.tokens | token_ids(generation_settings(folder))
    write_json(folder / GENAI_CONFIG, _genai_config(checkpoint, target, tokens, fused_attention))


def _genai_config(checkpoint: Checkpoint, target: Target, tokens: dict[str, Any], fused: bool) -> dict[str, Any]:
    config, name = checkpoint.config, checkpoint.architecture.name
    known = range(config.vocab_size)
    stops = [token for token in as_list(tokens.get("eos_token_id")) if token in known] or [config.vocab_size - 1]
    pad = next((token for token in as_list(tokens.get("pad_token_id")) if token in known), stops[0])
    decoder = {
        "filename": target.graph_file,
        "session_options": {"provider_options": [{"cuda": {}}] if target.name == "cuda" else []},
        "hidden_size": config.dim,
        "head_size": config.head_size,
        "num_attention_heads": config.n_heads,
        "num_key_value_heads": config.kv_heads,
        "num_hidden_layers": config.n_layers,
    }
    model = {
        "type": "decoder" if name == "gpt2" else name,  # its `gpt2` expects another cache layout
        "vocab_size": config.vocab_size,
        "context_length": config.context_length,
        "bos_token_id": next(iter(as_list(tokens.get("bos_token_id"))), pad),
        "eos_token_id": stops,
        "pad_token_id": pad,
        "decoder": decoder,
    }
    return {"model": model, "search": {"past_present_share_buffer": fused, "max_length": config.context_length}}
