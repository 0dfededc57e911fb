"""Planted faults: each fails the gate, is placed in its module, and is named where it is a usual suspect."""

import os
import random
import shutil

import onnx
import pytest
import tiny
import torch

import isologit
from isologit.convert import llama as llama_table
from isologit.convert.table import SAME

SCALING = {**tiny.LLAMA3, "factor": 32.0, "original_max_position_embeddings": 8192}
SOURCES = {
    "llama": {
        "hidden_size": 96,
        "attention_bias": True,
        "rope_theta": 5e5,
        "rope_scaling": SCALING,
        "max_position_embeddings": 131072,
    },
    "gpt2": {"tie_word_embeddings": False},
    "mistral": {"sliding_window": 100},
    "qwen3": {},
}


def change(name, function):
    return lambda t: t.update({name: function(t[name])})


def swap(a, b):
    return lambda t: t.update({a: t[b], b: t[a]})


def halves(x):
    return x.unflatten(0, (-1, 8, 2)).transpose(1, 2).flatten(0, 2)


def pairs(x):
    return x.unflatten(0, (-1, 2, 8)).transpose(1, 2).flatten(0, 2)


def poke(index, value):
    return lambda x: x.index_fill(0, torch.tensor(index), value)


A, F, G = "layers.1.attention", "layers.1.feed_forward", "trf_blocks.1"
WEIGHT_FAULTS = [
    ("llama", change(f"{A}.wo.weight", torch.t), A, "wo is transposed"),
    ("llama", change(f"{F}.w2.weight", lambda x: x.T.reshape(x.shape)), F, "w2 is transposed, and reshaped"),
    ("llama", change(f"{A}.wk.weight", halves), A, "wk has Hugging Face's row order"),
    ("llama", change(f"{A}.wq.weight", pairs), A, "wq has its rows reordered twice"),
    ("llama", change(f"{A}.wv.weight", pairs), A, "only wq and wk should"),
    ("llama", change(f"{A}.wq.bias", halves), A, "wq.bias has Hugging Face's row order"),
    ("llama", swap(f"{F}.w1.weight", f"{F}.w3.weight"), F, "w1 and w3 are swapped"),
    ("llama", swap(f"{A}.wk.weight", f"{A}.wv.weight"), A, "wk and wv are swapped"),
    ("llama", swap("layers.1.attention_norm.weight", "layers.1.ffn_norm.weight"), "layers.1.attention_norm", "swapped"),
    (
        "llama",
        swap("layers.0.feed_forward.w2.weight", f"{F}.w2.weight"),
        "layers.0.feed_forward",
        f"w2 and {F}.w2 are swapped",
    ),
    (
        "llama",
        lambda t: t.update({f"{A}.wo.weight": t["layers.0.attention.wo.weight"]}),
        A,
        "holds layers.0.attention.wo",
    ),
    ("llama", lambda t: t.update({"output.weight": t["tok_embeddings.weight"]}), "output", "stale tie"),
    ("llama", change("tok_embeddings.weight", poke(259, 0.5)), "tok_embeddings", "row 259"),
    ("llama", change("norm.weight", torch.ones_like), "norm", "all ones"),
    ("llama", change(f"{F}.w3.weight", poke(5, torch.nan)), F, "not finite"),
    ("llama", change(f"{A}.wq.weight", lambda x: x / 4), A, "0.25 times"),
    ("llama", change(f"{F}.w1.weight", lambda x: x.bfloat16().float()), F, "rounded to bf16"),
    ("qwen3", change(f"{A}.k_norm.weight", halves), A, "k_norm has Hugging Face's row order"),
    ("gpt2", change(f"{G}.att.out_proj.weight", torch.t), f"{G}.att", "out_proj is transposed"),
    ("gpt2", swap(f"{G}.att.W_query.weight", f"{G}.att.W_key.weight"), f"{G}.att", "W_query and W_key are swapped"),
    ("gpt2", swap(f"{G}.norm2.scale", f"{G}.norm2.shift"), f"{G}.norm2", "scale and shift are swapped"),
    ("gpt2", change(f"{G}.ff.layers.2.bias", torch.zeros_like), f"{G}.ff", "layers.2.bias is all zeros"),
    (
        "gpt2",
        change(f"{G}.att.W_key.bias", torch.zeros_like),
        f"{G}.att",
        "W_key.bias is all zeros",
    ),  # no logit shows this
    ("gpt2", change("pos_emb.weight", poke(127, 0.0)), "pos_emb", "row 127"),
    ("gpt2", change("pos_emb.weight", lambda x: x.roll(1, 0)), "pos_emb", "from row 0"),
    ("gpt2", change("out_head.weight", lambda x: x.nextafter(x + 1)), "out_head", "differs"),
]
CONFIG_FAULTS = [
    ("llama", {"rope_scaling": SCALING | {"factor": 8.0}}, "layers.0.attention", "factor is 8, and should be 32"),
    ("llama", {"rope_scaling": None}, "layers.0.attention", "scaling is none"),
    ("llama", {"rope_theta": 1e4}, "layers.0.attention", "theta is 10000, and should be 500000"),
    ("llama", {"norm_eps": 1e-6}, "layers.0.attention_norm", "epsilon is 1e-06, and should be 1e-05"),
    ("llama", {"activation": "gelu"}, "layers.0.feed_forward", "exact GELU, and should be silu"),
    ("llama", {"n_heads": 3, "n_kv_heads": 1, "head_dim": 32}, "layers.0.attention", ""),
    ("mistral", {"sliding_window": None}, "layers.0.attention", "window is none, and should be 100"),
    ("gpt2", {"activation": "gelu"}, "trf_blocks.0.ff", "exact GELU, and should be tanh GELU"),
    ("gpt2", {"norm_eps": 1e-6}, "trf_blocks.0.norm1", "epsilon"),
    ("gpt2", {"scale_attention": False}, "trf_blocks.0.att", "scale_attention is False"),
    ("gpt2", {"scale_by_inverse_layer": True}, "trf_blocks.1.att", "scale_by_inverse_layer is True"),
    ("gpt2", {"n_heads": 6}, "trf_blocks.0.att", "n_heads is 6, and should be 3"),
]
KINDS = pytest.mark.parametrize("kind", ["native", "onnx"])


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    for family, settings in SOURCES.items():
        isologit.hf_to_native(tiny.save(root / family, family, **settings), root / f"{family}-native", verify=False)
    return root


def assert_caught(sources, family, kind, module, words, **options):
    artifact = "native" if kind == "native" else isologit.export_onnx("native", "onnx", verify=False, **options)
    report = isologit.verify(artifact, sources / family)
    assert not report.passed
    assert report.first_divergence == module, str(report)
    assert report.diagnosis.startswith(f"{module} differs first: ") and words in report.diagnosis, str(report)


@KINDS
@pytest.mark.parametrize(("family", "plant", "module", "words"), WEIGHT_FAULTS, ids=[f[3] for f in WEIGHT_FAULTS])
def test_weight_fault(sources, kind, family, plant, module, words):
    tiny.edit_weights(shutil.copytree(sources / f"{family}-native", "native"), plant)
    assert_caught(sources, family, kind, module, words)


@KINDS
@pytest.mark.parametrize(
    ("family", "changes", "module", "words"), CONFIG_FAULTS, ids=[f"{f[0]} {f[3]}" for f in CONFIG_FAULTS]
)
def test_config_fault(sources, kind, family, changes, module, words):
    tiny.edit_manifest_config(shutil.copytree(sources / f"{family}-native", "native"), **changes)
    assert_caught(sources, family, kind, module, words)


@pytest.mark.parametrize(
    "options",
    [
        {"target": "cuda"},
        {"target": "cuda", "precision": "bf16", "logits": "last"},
        {"precision": "int8"},
        {"precision": "int4", "fast": True},
    ],
    ids=str,
)
def test_faults_smaller_than_the_rounding_are_caught_in_lossy_exports(sources, options):
    tiny.edit_manifest_config(shutil.copytree(sources / "gpt2-native", "native"), activation="gelu")
    assert_caught(sources, "gpt2", "onnx", "trf_blocks.0.ff", "exact GELU", **options)


@pytest.mark.parametrize(
    "options", [{"target": "cuda"}, {"precision": "int4", "fast": True}, {"precision": "int8"}], ids=str
)
def test_an_unused_row_is_caught_in_lossy_exports(sources, options):
    tiny.edit_weights(
        shutil.copytree(sources / "llama-native", "native"), change("tok_embeddings.weight", poke(259, 0.0))
    )
    assert_caught(sources, "llama", "onnx", "tok_embeddings", "row 259", **options)


def test_a_window_in_standard_attention(sources):
    tiny.edit_manifest_config(shutil.copytree(sources / "mistral-native", "native"), sliding_window=101)
    assert_caught(sources, "mistral", "onnx", "layers.0.attention", "window is 101", target="portable")


def test_the_wrong_rope_pairing_in_a_graph(made):
    model = onnx.load(shutil.copytree(made("llama", "onnx"), "onnx") + "/model.onnx", load_external_data=False)
    second = [node for node in model.graph.node if node.op_type == "GroupQueryAttention"][1]
    next(attribute for attribute in second.attribute if attribute.name == "rotary_interleaved").i = 0
    onnx.save(model, "onnx/model.onnx")
    assert isologit.verify("onnx").diagnosis.startswith(
        "layers.1.attention differs first: RoPE pairs the wrong channels"
    )


def test_a_fault_in_our_own_table_cannot_cancel_out(made, monkeypatch):
    monkeypatch.setattr(llama_table, "PairRows", lambda _: SAME)
    with pytest.raises(isologit.ParityError) as failure:
        isologit.hf_to_native(made("llama"), "native")
    assert failure.value.report.first_divergence == "layers.0.attention"
    assert "RoPE pairs the wrong channels" in failure.value.report.diagnosis


def test_a_fault_in_the_cache_alone(made, monkeypatch):
    def forgetful(self, start, keys, values):
        return [torch.nn.functional.pad(x, (0, 0, start, 0)) for x in (keys, values)]

    native = made("llama", "native")
    monkeypatch.setattr("isologit.models.attention.LayerCache.extend", forgetful)
    report = isologit.verify(native)
    assert [check.name for check in report.checks if not check.passed] == [
        "cached decoding",
        "chunked prefill",
        "padded batch",
    ]
    assert "cached decoding" in report.diagnosis


def test_a_missing_layer_and_another_model(made):
    tiny.edit_json(shutil.copytree(made("llama"), "short") + "/config.json", num_hidden_layers=1)
    tiny.edit_weights("short", lambda tensors: {name: t for name, t in tensors.items() if ".1." not in name})
    assert (
        isologit.verify("short", made("llama")).diagnosis
        == "layers.1.attention_norm differs first: its weight is missing"
    )
    assert "not the same model" in isologit.verify(made("llama", "onnx"), made("gpt2")).diagnosis
    assert "vocab_size" in isologit.verify(made("llama", "native"), tiny.save("wide", vocab_size=300)).diagnosis


def varied_model(seed):
    pick = random.Random(seed).choice
    family, layers, context = pick(list(tiny.SHAPES)), pick([1, 2, 3, 6]), pick([16, 64, 512])
    heads, size = pick([1, 2, 3, 4]), pick([8, 12, 16, 32, 64])
    if family == "gpt2":
        settings = {
            "n_embd": heads * size,
            "n_head": heads,
            "n_layer": layers,
            "n_positions": context,
            "n_inner": pick([None, 40]),
        }
        settings |= {"activation_function": pick(["gelu", "gelu_new"]), "scale_attn_weights": pick([True, True, False])}
    else:
        queries = heads * pick([1, 2, 3])
        scaling = pick(
            [
                None,
                tiny.LLAMA3 | {"factor": 8.0},
                {"type": "linear", "factor": 2.0},
                {"rope_type": "yarn", "factor": 4.0},
            ]
        )
        settings = {
            "hidden_size": queries * pick([4, 8, 24]),
            "num_attention_heads": queries,
            "num_key_value_heads": heads,
            "head_dim": size,
        }
        settings |= {"num_hidden_layers": layers, "intermediate_size": pick([24, 100, 256]), "rope_scaling": scaling}
        settings |= {"rope_theta": pick([1e4, 1e6]), "max_position_embeddings": pick([context, 40000])}
    settings |= {"vocab_size": pick([261, 1000]), "tie_word_embeddings": pick([True, False])}
    return tiny.save(
        "hf", family, seed=seed, dtype=pick([torch.float32, torch.bfloat16]), tokenizer=pick([True, False]), **settings
    )


@pytest.mark.parametrize("seed", range(int(os.environ.get("ISOLOGIT_TEST_MODELS", "16"))))
def test_correct_models_raise_no_false_alarm(seed):
    lossy = [
        {"target": "cuda"},
        {"target": "cuda", "precision": "bf16"},
        {"precision": "int8"},
        {"precision": "int4", "fast": True},
    ]
    native = isologit.hf_to_native(varied_model(seed), "native")
    assert native.report.passed
    assert isologit.export_onnx(native, "exact", target=["cpu", "cpu", "portable"][seed % 3]).report.passed
    assert isologit.export_onnx(native, "lossy", **lossy[seed % 4]).report.passed
