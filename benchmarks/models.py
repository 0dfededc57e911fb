"""The models that are measured: two real ones, and random weights in larger shapes."""

import zlib
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from isologit.convert.registry import ARCHITECTURES
from isologit.formats.dtypes import BF16
from isologit.formats.files import write_json
from isologit.formats.hub import locate
from isologit.formats.lazy import LazyTensor, filled
from isologit.formats.shards import write_weights

REAL = {
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "distilgpt2": "distilbert/distilgpt2",
}
_LLAMA3 = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_COMMON = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_COMMON |= {"rope_theta": 5e5, "rms_norm_eps": 1e-5, "rope_scaling": _LLAMA3 | {"factor": 32.0}}
_1B = _COMMON | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True}
SHAPES = {
    "1B": _1B,
    "1B-deep": _1B | {"num_hidden_layers": 64},
    "8B": _COMMON | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "odd": {
        "vocab_size": 32003,
        "hidden_size": 1120,
        "intermediate_size": 3000,
        "num_hidden_layers": 11,
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
    },
}


def model_folder(name: str, work: Path) -> Path:
    if name in REAL:
        return locate(REAL[name]).folder
    folder = work / name
    if not (folder / "config.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        _write_random(folder, name)
    return folder


def _write_tokenizer(folder: Path) -> None:
    """One token for each byte. The peers want a tokenizer, and the GPU benchmark has no network."""
    core = Tokenizer(models.BPE({char: n for n, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})


def _write_random(folder: Path, name: str) -> None:
    llama = ARCHITECTURES["llama"]
    config = llama.read_config(SHAPES[name])
    # Stretches of one pool, since drawing eight billion numbers would take longer than the benchmark.
    pool = (0.02 * np.random.default_rng(0).standard_normal(1 << 24, np.float32)).astype(BF16)

    def matrix(key: str, shape: tuple[int, ...]) -> LazyTensor:
        def read(start: int, stop: int) -> np.ndarray:
            offset = zlib.crc32(f"{key} {start}".encode()) % (1 << 23)
            return pool[offset : offset + (stop - start) * shape[1]].reshape(-1, shape[1])

        return LazyTensor(shape, BF16, read)

    _write_tokenizer(folder)
    rows = llama.rows(config)
    write_weights(
        folder, {r.source: matrix(r.source, r.shape) if r.shape[1:] else filled(r.shape, BF16, 1) for r in rows}
    )
    write_json(
        folder / "config.json",
        llama.write_config(config) | {"torch_dtype": "bfloat16", "bos_token_id": 1, "eos_token_id": 2},
    )
