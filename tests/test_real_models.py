"""Published checkpoints."""

import shutil

import pytest
import tiny
import torch
from transformers import AutoTokenizer

import isologit

pytestmark = pytest.mark.hub
GPT2, DISTIL, SMOL = "openai-community/gpt2", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The capital of France is"


@pytest.fixture(autouse=True)
def _free_the_disk(tmp_path):
    yield
    for folder in tmp_path.iterdir():
        shutil.rmtree(folder)


@pytest.mark.parametrize("repo", [GPT2, DISTIL, SMOL])
def test_convert_export_and_generate(repo):
    native = isologit.hf_to_native(repo, "native")
    exported = isologit.export_onnx(native, "onnx")
    assert "(transformers)" in native.report.reference and "(transformers)" in exported.report.reference
    tokenizer, model = AutoTokenizer.from_pretrained(repo), tiny.upstream(repo)
    inputs = tokenizer(PROMPT, return_tensors="pt")
    with torch.no_grad():
        torch.testing.assert_close(isologit.load(native)(inputs.input_ids), model(**inputs).logits, rtol=0, atol=2e-3)
    expected = tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0], skip_special_tokens=True)
    assert PROMPT + isologit.generate(exported, PROMPT, 20) == expected


@pytest.mark.parametrize(
    ("repo", "norm", "feed_forward", "matrix"),
    [
        (GPT2, "trf_blocks.0.norm1", "trf_blocks.0.ff", "trf_blocks.7.att.out_proj"),
        (SMOL, "layers.0.attention_norm", "layers.0.feed_forward", "layers.7.attention.wo"),
    ],
)
def test_planted_faults(repo, norm, feed_forward, matrix):
    path = isologit.hf_to_native(repo, "native", verify=False).path / "isologit.json"
    clean = path.read_text()

    def assert_caught(module, words):
        report = isologit.verify("native")
        assert not next(check for check in report.checks if check.name == "full pass").passed
        assert report.first_divergence == module and words in report.diagnosis
        path.write_text(clean)

    tiny.edit_manifest_config("native", norm_eps=1e-6)
    assert_caught(norm, "epsilon is 1e-06")
    tiny.edit_manifest_config("native", activation="gelu")
    assert_caught(feed_forward, "exact GELU")
    tiny.edit_weights("native", lambda t: t.update({f"{matrix}.weight": t[f"{matrix}.weight"].T}))
    assert_caught(matrix.rpartition(".")[0], "is transposed")


@pytest.mark.parametrize("repo", [SMOL, GPT2])
def test_int8_is_small_and_faithful(repo):
    """gpt2's KL is 0.015 unless its loud last channels move into the head."""
    report = isologit.export_onnx(repo, "onnx", precision="int8").report
    assert report.size_bytes < 160e6 and report.loss.kl < 0.004


def test_gpt2s_loud_head_neither_ruins_a_fast_export_nor_excuses_a_ruined_one():
    report = isologit.export_onnx(GPT2, "onnx", precision="int4", fast=True).report
    limit = next(check.kl_limit for check in report.checks if "held-out" in check.name)
    assert report.loss.kl < 0.2 and limit < 1  # with a head of 4 bits, KL is about 3
