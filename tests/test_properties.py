"""Properties over random configs, and fuzzing of the parsers."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tiny import TOKENS, assert_close

import isologit


def examples(count):
    return settings(
        max_examples=count, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )


@st.composite
def configs(draw):
    family, heads, size = (
        draw(st.sampled_from(list(tiny.SHAPES))),
        draw(st.integers(1, 3)),
        2 * draw(st.integers(3, 16)),
    )
    common = {"tie_word_embeddings": draw(st.booleans()), "num_hidden_layers": draw(st.integers(1, 3))}
    if family == "gpt2":
        flags = {key: draw(st.booleans()) for key in ("scale_attn_weights", "scale_attn_by_inverse_layer_idx")}
        common["n_layer"] = common.pop("num_hidden_layers")
        return family, common | flags | {
            "n_embd": heads * size,
            "n_head": heads,
            "n_inner": draw(st.none() | st.integers(8, 70)),
        }
    queries = heads * draw(st.integers(1, 3))
    shape = {
        "hidden_size": queries * draw(st.integers(6, 12)),
        "num_attention_heads": queries,
        "num_key_value_heads": heads,
    }
    more = {"head_dim": size, "intermediate_size": draw(st.integers(8, 70)), "rope_theta": draw(st.floats(100, 1e7))}
    return family, common | shape | more | {"rms_norm_eps": draw(st.floats(1e-8, 1e-2))}


@examples(20)
@given(configs(), st.sampled_from([torch.float32, torch.float16, torch.bfloat16]))
def test_any_valid_config_survives_and_matches(config, dtype):
    source = tiny.save("hf", config[0], dtype=dtype, tokenizer=False, **config[1])
    options, expected = {"force": True, "verify": False}, tiny.upstream_logits(source)
    native = isologit.hf_to_native(source, "native", **options)
    torch.testing.assert_close(
        tiny.weights(isologit.native_to_hf(native, "back", **options)), tiny.weights(source), rtol=0, atol=0
    )
    assert_close(isologit.load(native)(TOKENS), expected)
    assert_close(tiny.PlainSession(isologit.export_onnx(native, "onnx", **options))(TOKENS), expected)


SCALARS = st.none() | st.booleans() | st.integers(-2, 300) | st.integers() | st.floats() | st.text(max_size=6)
WORDS = st.sampled_from(["yarn", "llama3", "linear", "default", "gpt2", "qwen2", "F16", "BOOL", "onnx", "hf", "dcp"])
VALUES = st.recursive(
    SCALARS | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=4,
)
EXTRA_KEYS = [
    "rope_scaling",
    "rope_theta",
    "factor",
    "type",
    "sliding_window",
    "layer_types",
    "original_max_position_embeddings",
]


def mutate(data, content):
    """Replace or remove one value, at any depth."""
    key = data.draw(st.sampled_from([*content, *EXTRA_KEYS]))
    if isinstance(content.get(key), dict) and data.draw(st.booleans()):
        return content | {key: mutate(data, content[key])}
    rest = {name: value for name, value in content.items() if name != key}
    return rest | {key: data.draw(VALUES)} if data.draw(st.integers(0, 5)) else rest


def assert_result_or_refusal(cli, *command):
    outcome = cli(*command)
    if outcome.code:
        outcome.refused()


def fresh(folder):
    shutil.rmtree("model", ignore_errors=True)
    return Path(shutil.copytree(folder, "model"))


@pytest.mark.parametrize(("family", "kind"), [("llama", "hf"), ("gpt2", "hf"), ("qwen2", "hf"), ("llama", "native")])
@examples(150)
@given(data=st.data())
def test_fuzzed_configs(cli, made, family, kind, data):
    path = fresh(made(family, kind)) / ("config.json" if kind == "hf" else "isologit.json")
    path.write_text(json.dumps(mutate(data, mutate(data, json.loads(path.read_text())))))
    assert_result_or_refusal(cli, "convert", "native-to-hf", "model", "out", "--force", "--no-verify")
    assert_result_or_refusal(cli, "inspect", "model")


@examples(300)
@given(data=st.data())
def test_fuzzed_safetensors_headers(cli, made, data):
    path = fresh(made("gpt2")) / "model.safetensors"
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    if data.draw(st.booleans()):
        header = json.dumps(mutate(data, json.loads(content[8:end]))).encode()
        content = len(header).to_bytes(8, "little") + header + content[end:]
    else:
        at = data.draw(st.integers(0, end))
        content = (
            content[:at]
            + data.draw(st.binary(max_size=4))
            + content[at + data.draw(st.sampled_from([0, 1, 4, 10**7])) :]
        )
    path.write_bytes(content)
    assert_result_or_refusal(cli, "convert", "hf-to-native", "model", "out", "--force", "--no-verify")


@examples(150)
@given(data=st.data())
def test_fuzzed_dcp_metadata(cli, made, data):
    if not Path("dcp").exists():
        isologit.native_to_dcp(made("llama", "native"), "dcp", verify=False)
    path = fresh("dcp") / ".metadata"
    content = bytearray(path.read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    path.write_bytes(content)
    assert_result_or_refusal(cli, "convert", "import", "model", "out", "--force", "--no-verify")


@examples(200)
@given(
    st.dictionaries(
        st.sampled_from(["n_heads", "head_dim", "n_kv_heads", "rope_pairs", "max_seq_len", *EXTRA_KEYS]),
        VALUES,
        max_size=2,
    )
)
def test_fuzzed_settings(cli, made, changes):
    values = {"n_heads": 6, "rope_theta": 1e4, "rope_scaling": None, "norm_eps": 1e-5} | changes
    options = [f"--set={key}={json.dumps(value)}" for key, value in values.items()]
    assert_result_or_refusal(
        cli,
        "convert",
        "import",
        made("llama", "native") / "model.safetensors",
        "out",
        "--force",
        "--no-verify",
        *options,
    )
