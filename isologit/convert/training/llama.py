"""The config of a Llama from Meta, ezpz or torchtitan. They share their names, and differ in what else is stored."""

from collections.abc import Mapping
from typing import Any

from isologit.convert.architecture import unsupported
from isologit.convert.registry import ARCHITECTURES
from isologit.convert.table import SAME, Row
from isologit.convert.training.files import TrainingFiles
from isologit.convert.training.fused import QKV, fuse_rows
from isologit.convert.training.inference import Inference, Shapes
from isologit.convert.training.rope_table import stored_theta
from isologit.errors import InputError
from isologit.formats.lazy import LazyTensor
from isologit.models.config import ModelArgs

PAIRING = "rope_pairs"
_FIRST = "layers.0."
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
_LLAMA3_VOCABULARY = 128256
# (dim, layers) of the published models with use_scaled_rope, which is only a flag.
_PUBLISHED_FACTORS = {(2048, 16): 32, (3072, 28): 32, (4096, 32): 8, (8192, 80): 8, (16384, 126): 8}
_META_SIZES = ("dim", "n_layers", "n_heads", "n_kv_heads", "head_dim")
_META_KEYS = (*_META_SIZES, "norm_eps", "rope_theta", "max_seq_len", "sliding_window")
_META_DERIVED = ("vocab_size", "multiple_of", "ffn_dim_multiplier", "hidden_dim", "use_scaled_rope", "max_batch_size")


def llama3_scaling(factor: float) -> dict[str, Any]:
    return {**_LLAMA3, "factor": factor}


def infer_llama(files: TrainingFiles, shapes: Shapes, given: Mapping[str, Any]) -> Inference:
    tensors, values = shapes.tensors, _read_shapes(shapes)
    format = "torch DCP" if files.container == "dcp" else "Llama state dict"
    found = Inference(format, ARCHITECTURES["llama"], values, lambda _: [])
    if files.container == "meta":
        _read_params(found, files.settings, given)
    elif (table := tensors.get("freqs_cis")) and len(table.shape) == 2 and table.size:
        found.format = "ezpz DCP" if files.container == "dcp" else "ezpz"
        _read_rope_table(found, table, given)
    else:
        found.needed |= {"rope_theta": "X", "rope_scaling": "none|llama3:FACTOR|JSON", "norm_eps": "X"}
    known = {**values, **given}
    if "max_seq_len" not in known:
        values["max_seq_len"] = length = 131072 if known.get("rope_scaling") else 4096
        found.assumed.append(
            f"The context length is not stored, so it is {length}. Change it with --set max_seq_len=N."
        )
    _count_heads(found, shapes, known)
    found.architecture = ARCHITECTURES[_family(known)]

    # torchtitan's Qwen3 has Hugging Face's row order under the same names, and nothing in the file says so.
    if values["qk_norm"]:
        found.needed[PAIRING] = "halves (torchtitan's Qwen3)|neighbours (isologit's module)"
    if (pairing := given.get(PAIRING, "neighbours")) not in ("halves", "neighbours"):
        raise InputError(f"{PAIRING} is {pairing!r}. Use halves or neighbours.")

    def rows(config: ModelArgs) -> list[Row]:
        table = [
            Row(row.natives[0], row.natives, row.shape, row.transform if pairing == "halves" else SAME)
            for row in found.architecture.rows(config)
        ]
        return fuse_rows(table, tensors, config.kv_heads)

    found.rows = rows
    return found


def _read_shapes(shapes: Shapes) -> dict[str, Any]:
    def has(*names: str) -> bool:
        return any(_FIRST + name in shapes.tensors for name in names)

    vocabulary, dim = shapes.of("tok_embeddings.weight")
    norm = shapes.tensors.get(f"{_FIRST}attention.q_norm.weight")
    return {
        "vocab_size": vocabulary,
        "dim": dim,
        "n_layers": shapes.layers("layers"),
        "hidden_dim": shapes.of(f"{_FIRST}feed_forward.w2.weight")[1],
        "qkv_bias": has("attention.wq.bias", f"{QKV}.bias"),
        "out_bias": has("attention.wo.bias"),
        "mlp_bias": has("feed_forward.w2.bias"),
        "qk_norm": bool(norm),
        "head_dim": norm.size if norm else None,
    }


def _family(known: Mapping[str, Any]) -> str:
    if known["qk_norm"]:
        return "qwen3"
    if known["qkv_bias"] and not known["out_bias"]:
        return "qwen2"
    return "mistral" if known.get("sliding_window") else "llama"


def _count_heads(found: Inference, shapes: Shapes, known: Mapping[str, Any]) -> None:
    queries, fused = shapes.of(f"{_FIRST}attention.wo.weight")[1], f"{_FIRST}{QKV}.weight"
    if fused in shapes.tensors:
        keys = (shapes.of(fused)[0] - queries) // 2
    else:
        keys = shapes.of(f"{_FIRST}attention.wk.weight")[0]
    size, heads = known.get("head_dim"), known.get("n_heads")
    if not size and isinstance(heads, int | float) and heads >= 1:
        size = int(queries // heads)
    if isinstance(size, int | float) and size >= 1:
        found.values |= {"head_dim": size, "n_heads": heads or queries // size, "n_kv_heads": keys // size}
    elif not heads:
        found.needed = {"n_heads": "N", **found.needed}


def _read_rope_table(found: Inference, table: LazyTensor, given: Mapping[str, Any]) -> None:
    theta = stored_theta(table)
    found.values |= {"head_dim": 2 * table.shape[1], "max_seq_len": max(1, table.shape[0] // 2), "rope_theta": theta}
    if theta is None:  # the table is scaled, or a cast took its imaginary part
        found.needed["rope_theta"] = "X"
    if "norm_eps" not in given:
        found.assumed.append("norm_eps is 1e-05, as ezpz has it. If you changed that, add --set norm_eps=X.")


def _read_params(found: Inference, params: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    if unknown := [key for key, value in params.items() if value and key not in (*_META_KEYS, *_META_DERIVED)]:
        raise unsupported(unknown[0], params[unknown[0]], "Use a plain Llama's params.json")
    found.format, values = "Meta", found.values
    values |= {key: params[key] for key in _META_KEYS if params.get(key) is not None}
    has_llama3_vocabulary = values["vocab_size"] == _LLAMA3_VOCABULARY
    if "norm_eps" not in values:
        found.needed["norm_eps"] = "X"
    if "rope_theta" not in values and (has_llama3_vocabulary or params.get("use_scaled_rope")):
        found.needed["rope_theta"] = "X (Meta's code defaults to 10000 for Llama 2, and to 500000 for Llama 3)"
    values.setdefault("rope_theta", 10000.0)
    if params.get("use_scaled_rope") and "rope_scaling" not in given:
        factors = (n for shape, n in _PUBLISHED_FACTORS.items() if shape == (values["dim"], values["n_layers"]))
        if (factor := next(factors, None)) and has_llama3_vocabulary:
            values["rope_scaling"] = llama3_scaling(factor)
            found.assumed.append(f"RoPE is scaled by {factor}, as in the published Llama of this shape.")
        else:
            found.needed["rope_scaling"] = "llama3:FACTOR (8 for Llama 3.1 and 3.3, 32 for 3.2)"
