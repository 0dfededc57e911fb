"""Read a config from shapes and side files. What they do not settle is asked for, never guessed."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from isologit.convert.registry import ARCHITECTURES
from isologit.convert.table import SAME, TRANSPOSE, Row, native_rows
from isologit.convert.training.files import TrainingFiles
from isologit.convert.training.inference import Inference, Shapes
from isologit.convert.training.llama import PAIRING, infer_llama
from isologit.errors import InputError
from isologit.formats.lazy import Tensors

_GPT2 = ARCHITECTURES["gpt2"]


def infer(files: TrainingFiles, tensors: Tensors, given: Mapping[str, Any], where: object) -> Inference:
    """`given` is what the user has set, which wins."""
    shapes = Shapes(tensors, where)
    if "tok_embeddings.weight" in tensors:
        found = infer_llama(files, shapes, given)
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


def _book(shapes: Shapes) -> Inference:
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
    return Inference("LLMs-from-scratch", _GPT2, values, lambda c: native_rows(_GPT2.rows(c)), {"n_heads": "N"})


def _nanogpt(files: TrainingFiles, shapes: Shapes) -> Inference:
    """Hugging Face's names, but with (out, in) matrices and the exact GELU."""
    vocabulary, dim = shapes.of("transformer.wte.weight")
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
        table = [replace(row, transform=SAME) if row.transform is TRANSPOSE else row for row in _GPT2.rows(config)]
        return [row for row in table if config.qkv_bias or not row.source.endswith(".bias")]

    return Inference("nanoGPT", _GPT2, values, rows, {} if values["n_heads"] else {"n_heads": "N"})
