"""Read a config from shapes and side files. What they do not settle is asked for, never guessed."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from isologit.convert.architecture import Architecture, unsupported
from isologit.convert.registry import ARCHITECTURES
from isologit.convert.table import SAME, TRANSPOSE, PairRows, Row, native_rows
from isologit.convert.training.files import TrainingFiles
from isologit.convert.training.rope_table import stored_theta
from isologit.errors import InputError
from isologit.formats.lazy import Tensors

PAIRING = "rope_pairs"
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
# (dim, layers) of the published models with use_scaled_rope, which is only a flag.
_PUBLISHED_FACTORS = {(2048, 16): 32, (3072, 28): 32, (4096, 32): 8, (8192, 80): 8, (16384, 126): 8}
_META_KEYS = (
    "dim",
    "n_layers",
    "n_heads",
    "n_kv_heads",
    "head_dim",
    "norm_eps",
    "rope_theta",
    "max_seq_len",
    "sliding_window",
)
_META_DERIVED = ("vocab_size", "multiple_of", "ffn_dim_multiplier", "hidden_dim", "use_scaled_rope", "max_batch_size")


@dataclass
class Inference:
    format: str
    architecture: Architecture[Any]
    values: dict[str, Any]
    rows: Callable[[Any], list[Row]]
    needed: dict[str, str] = field(default_factory=dict)  # setting to the form of its value
    assumed: list[str] = field(default_factory=list)  # choices to tell the user of


def infer(files: TrainingFiles, tensors: Tensors, given: Mapping[str, Any], where: object) -> Inference:
    """`given` is what the user has set, which wins."""
    shapes = _Shapes(tensors, where)
    if "tok_embeddings.weight" in tensors:
        found = _llama(files, shapes, given)
    elif "tok_emb.weight" in tensors:
        found = _book(shapes)
    elif (
        "transformer.wte.weight" in tensors
        and shapes.of("transformer.h.0.attn.c_attn.weight")[0] > shapes.of("transformer.wte.weight")[1]
    ):
        found = _nanogpt(files, shapes)
    else:
        first = next(iter(tensors), "no tensors")
        raise InputError(
            f"{where} is not from LLMs-from-scratch, ezpz, Meta, torchtitan or nanoGPT (it has {first!r:.100}). "
            "For Hugging Face's names, put config.json beside it and use `isologit convert hf-to-native`."
        )
    found.values |= {key: value for key, value in given.items() if key != PAIRING}
    found.needed = {key: form for key, form in found.needed.items() if key not in given}
    return found


def llama3_scaling(factor: float) -> dict[str, Any]:
    return {**_LLAMA3, "factor": factor}


@dataclass
class _Shapes:
    tensors: Tensors
    where: object

    def of(self, name: str) -> tuple[int, ...]:
        if name not in self.tensors or len(self.tensors[name].shape) != 2 or not self.tensors[name].size:
            raise InputError(f"{self.where} lacks the matrix {name}. Save the whole model's state dict.")
        return self.tensors[name].shape

    def layers(self, blocks: str) -> int:
        return 1 + max(
            (int(m[1]) for name in self.tensors if (m := re.match(rf"{blocks}\.([0-9]{{1,6}})\.", name))), default=0
        )


def _native(architecture: Architecture[Any]) -> Callable[[Any], list[Row]]:
    return lambda config: native_rows(architecture.rows(config))


def _book(shapes: _Shapes) -> Inference:
    """The class fixes the epsilon and the GELU."""
    if "out_head.bias" in shapes.tensors:
        raise InputError(
            f"{shapes.where} is a classifier: its out_head has a bias. Import the language model that it came from."
        )
    vocabulary, dim = shapes.of("tok_emb.weight")
    values = {
        "vocab_size": vocabulary,
        "emb_dim": dim,
        "context_length": shapes.of("pos_emb.weight")[0],
        "n_layers": shapes.layers("trf_blocks"),
        "hidden_dim": shapes.of("trf_blocks.0.ff.layers.0.weight")[0],
        "qkv_bias": "trf_blocks.0.att.W_query.bias" in shapes.tensors,
    }
    return Inference(
        "LLMs-from-scratch", ARCHITECTURES["gpt2"], values, _native(ARCHITECTURES["gpt2"]), {"n_heads": "N"}
    )


def _nanogpt(files: TrainingFiles, shapes: _Shapes) -> Inference:
    """Hugging Face's names, but with (out, in) matrices and the exact GELU."""
    vocabulary, dim = shapes.of("transformer.wte.weight")
    gpt2 = ARCHITECTURES["gpt2"]
    values = {
        "vocab_size": vocabulary,
        "emb_dim": dim,
        "context_length": shapes.of("transformer.wpe.weight")[0],
        "n_layers": shapes.layers(r"transformer\.h"),
        "n_heads": files.settings.get("n_head"),
        "hidden_dim": shapes.of("transformer.h.0.mlp.c_fc.weight")[0],
        "drop_rate": files.settings.get("dropout", 0.0),
        "activation": "gelu",
        "qkv_bias": "transformer.h.0.attn.c_attn.bias" in shapes.tensors,
    }

    def rows(config: Any) -> list[Row]:
        table = [replace(row, transform=SAME) if row.transform is TRANSPOSE else row for row in gpt2.rows(config)]
        return [row for row in table if config.qkv_bias or not row.source.endswith(".bias")]

    return Inference("nanoGPT", gpt2, values, rows, {} if values["n_heads"] else {"n_heads": "N"})


def _llama(files: TrainingFiles, shapes: _Shapes, given: Mapping[str, Any]) -> Inference:
    tensors, first = shapes.tensors, "layers.0."
    vocabulary, dim = shapes.of("tok_embeddings.weight")
    values: dict[str, Any] = {
        "vocab_size": vocabulary,
        "dim": dim,
        "n_layers": shapes.layers("layers"),
        "hidden_dim": shapes.of(f"{first}feed_forward.w1.weight")[0],
        "qkv_bias": f"{first}attention.wq.bias" in tensors,
        "out_bias": f"{first}attention.wo.bias" in tensors,
        "mlp_bias": f"{first}feed_forward.w1.bias" in tensors,
        "qk_norm": f"{first}attention.q_norm.weight" in tensors,
    }
    found = Inference(
        "torch DCP" if files.container == "dcp" else "Llama state dict", ARCHITECTURES["llama"], values, lambda _: []
    )
    if files.container == "meta":
        _read_params(found, files.settings, given)
    elif (table := tensors.get("freqs_cis")) and len(table.shape) == 2 and table.size:
        found.format = "ezpz DCP" if files.container == "dcp" else "ezpz"
        values |= {
            "head_dim": 2 * table.shape[1],
            "max_seq_len": max(1, table.shape[0] // 2),
            "rope_theta": stored_theta(table),
        }
        if values["rope_theta"] is None:  # the table is scaled, or a cast took its imaginary part
            found.needed |= {"rope_theta": "X"}
        if "norm_eps" not in given:
            found.assumed.append("norm_eps is 1e-05, as ezpz has it. If you changed that, add --set norm_eps=X.")
    else:
        found.needed |= {"rope_theta": "X", "rope_scaling": "none|llama3:FACTOR|JSON", "norm_eps": "X"}
    if "max_seq_len" not in values and "max_seq_len" not in given:
        values["max_seq_len"] = 131072 if given.get("rope_scaling", values.get("rope_scaling")) else 4096
        found.assumed.append(
            f"The context length is not stored, so it is {values['max_seq_len']}. Change it with --set max_seq_len=N."
        )
    if values["qk_norm"]:
        values["head_dim"] = tensors[f"{first}attention.q_norm.weight"].size
    _count_heads(found, shapes, {**values, **given})

    windowed = given.get("sliding_window", values.get("sliding_window"))
    family = (
        "qwen3"
        if values["qk_norm"]
        else "qwen2"
        if values["qkv_bias"] > values["out_bias"]
        else "mistral"
        if windowed
        else "llama"
    )
    found.architecture = architecture = ARCHITECTURES[family]
    # torchtitan's Qwen3 has Hugging Face's row order under the same names, and nothing in the file says so.
    if values["qk_norm"]:
        found.needed[PAIRING] = "halves (torchtitan's Qwen3)|neighbours (isologit's module)"
    if (pairing := given.get(PAIRING, "neighbours")) not in ("halves", "neighbours"):
        raise InputError(f"{PAIRING} is {pairing!r}. Use halves or neighbours.")

    def rows(config: Any) -> list[Row]:
        kept = PairRows if pairing == "halves" else ()
        table = architecture.rows(config)
        return [
            Row(row.natives[0], row.natives, row.shape, row.transform if isinstance(row.transform, kept) else SAME)
            for row in table
        ]

    found.rows = rows
    return found


def _count_heads(found: Inference, shapes: _Shapes, known: Mapping[str, Any]) -> None:
    queries, keys = (shapes.of(f"layers.0.attention.{name}.weight")[0] for name in ("wq", "wk"))
    size, heads = known.get("head_dim"), known.get("n_heads")
    if not size and isinstance(heads, int | float) and heads >= 1:
        size = int(queries // heads)
    if isinstance(size, int | float) and size >= 1:
        found.values |= {"head_dim": size, "n_heads": heads or queries // size, "n_kv_heads": keys // size}
    elif not heads:
        found.needed = {"n_heads": "N", **found.needed}


def _read_params(found: Inference, params: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    if unknown := [key for key, value in params.items() if value and key not in (*_META_KEYS, *_META_DERIVED)]:
        raise unsupported(unknown[0], params[unknown[0]], "Use a plain Llama's params.json")
    found.format, values = "Meta", found.values
    values |= {"rope_theta": 10000.0} | {key: params[key] for key in _META_KEYS if params.get(key) is not None}
    if "norm_eps" not in values:
        found.needed["norm_eps"] = "X"
    if params.get("use_scaled_rope") and "rope_scaling" not in given:
        published = (
            factor for shape, factor in _PUBLISHED_FACTORS.items() if shape == (values["dim"], values["n_layers"])
        )
        if (factor := next(published, None)) and values["vocab_size"] == 128256:
            values["rope_scaling"] = llama3_scaling(factor)
            found.assumed.append(f"RoPE is scaled by {factor}, as in the published Llama of this shape.")
        else:
            found.needed["rope_scaling"] = "llama3:FACTOR (8 for Llama 3.1 and 3.3, 32 for 3.2)"
