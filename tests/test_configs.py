"""A config value that changes the maths is honoured everywhere, or refused by name."""

import pytest
import tiny
import torch
from tiny import LLAMA3, TOKENS, assert_close

import isologit

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LONG = {"max_position_embeddings": 4096}
HONOURED = {
    "theta under rope_parameters": ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}),
    "llama3 factor 8": ("llama", {"rope_scaling": LLAMA3 | {"factor": 8.0}, **LONG}),
    "llama3 factor 32": ("llama", {"rope_scaling": LLAMA3 | {"factor": 32.0}, **LONG}),
    "linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 3.0}}),
    "yarn": ("llama", {"rope_scaling": YARN}),
    "yarn mscale": ("llama", {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}}),
    "yarn tuned": ("llama", {"rope_scaling": YARN | {"attention_factor": 1.3, "beta_fast": 4.0, "truncate": False}}),
    "no scaling": ("llama", {"rope_scaling": None}),
    "head_dim from the width": ("llama", {"head_dim": None}),
    "head_dim 12": ("llama", {"head_dim": 12}),
    "head_dim 24": ("llama", {"head_dim": 24}),
    "llama epsilon": ("llama", {"rms_norm_eps": 1e-2}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "gated gelu": ("llama", {"hidden_act": "gelu"}),
    "gpt2 epsilon": ("gpt2", {"layer_norm_epsilon": 1e-2}),
    "inverse layer scale": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_layer": 3}),
    "no attention scale": ("gpt2", {"scale_attn_weights": False}),
    "upcast attention": ("gpt2", {"reorder_and_upcast_attn": True}),
    "exact gelu, n_inner": ("gpt2", {"activation_function": "gelu", "n_inner": 40}),
    "relu, untied": ("gpt2", {"activation_function": "relu", "tie_word_embeddings": False}),
    "gpt2 head size 12": ("gpt2", {"n_head": 4}),
    "mistral": ("mistral", {}),
    "mistral without a window": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {"num_hidden_layers": 3}),
    "qwen3": ("qwen3", {}),
    "qwen3 with biases": ("qwen3", {"attention_bias": True}),
}


@pytest.mark.parametrize(("family", "settings"), HONOURED.values(), ids=HONOURED)
def test_is_honoured_natively_in_onnx_and_on_the_way_back(family, settings):
    source = tiny.save("hf", family, **settings)
    expected = tiny.upstream_logits(source)
    native = isologit.hf_to_native(source, "native")
    assert_close(isologit.load(native)(TOKENS), expected)
    assert_close(tiny.PlainSession(isologit.export_onnx(native, "onnx"))(TOKENS), expected)
    back = isologit.native_to_hf(native, "back", verify=False).path
    assert torch.equal(tiny.upstream_logits(back), expected)
    assert tiny.weights(back).keys() == tiny.weights(source).keys()


@pytest.mark.parametrize("scaling", [None, LLAMA3 | {"factor": 32.0}, YARN, {"type": "linear", "factor": 4.0}])
def test_rope_matches_at_high_positions(scaling):
    source = tiny.save("hf", rope_scaling=scaling, rope_theta=5e5, max_position_embeddings=131072)
    positions = torch.arange(24)[None] * 5000
    expected = tiny.upstream(source)(TOKENS[:1], torch.ones(1, 24), position_ids=positions).logits
    assert_close(isologit.load(source)(TOKENS[:1], positions=positions), expected)


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "warp": 3}}, "warp"),
        ("llama", {"rope_parameters": {"factor": 2.0}}, "rope_type"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_theta": 5e5}, "twice"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}, "twice"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"per_layer_config": {"0": {"head_dim": 8}}}, "per_layer_config"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"auto_map": {"AutoModel": "evil.Model"}}, "auto_map"),
        ("llama", {"hidden_act": "mish"}, "hidden_act"),
        ("llama", {"sliding_window": 8}, "sliding_window"),
        ("llama", {"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ("llama", {"model_type": "gemma"}, "gemma"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"activation_function": "quick_gelu"}, "activation_function"),
        ("qwen2", {"layer_types": ["full_attention", "chunked_attention"]}, "layer_types"),
    ],
)
def test_is_refused_by_name(cli, tmp_path, family, change, named):
    tiny.edit_json(tiny.save("hf", family) / "config.json", **change)
    cli("convert", "hf-to-native", "hf", "out").refused(named)
    assert not (tmp_path / "out").exists()


def test_mistral_without_the_key_has_a_window_of_4096():
    tiny.edit_json(tiny.save("hf", "mistral") / "config.json", remove=["sliding_window"])
    assert isologit.load(isologit.hf_to_native("hf", "native")).config.sliding_window == 4096
