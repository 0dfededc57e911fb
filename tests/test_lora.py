"""Adapters written by peft, against peft's own forward pass."""

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from tiny import TOKENS, assert_close

import isologit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ALL = {"target_modules": "all-linear"}
TIED = {"tie_word_embeddings": True}
CASES = {
    "plain": ("llama", {}, ALL),
    "rslora": ("llama", {}, ALL | {"use_rslora": True}),
    "patterns": (
        "llama",
        {},
        ALL | {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"layers.1.self_attn.q_proj": 3, "up_proj": 30}},
    ),
    "dora": ("llama", {"attention_bias": True}, ALL | {"use_dora": True}),
    "biases": ("llama", {"attention_bias": True}, ALL | {"bias": "all"}),
    "gpt2": ("gpt2", {}, ALL),
    "gpt2 dora": ("gpt2", {}, ALL | {"use_dora": True}),
    "saved head unties": ("llama", TIED, {"modules_to_save": ["lm_head", "norm"]}),
    "saved embedding unties": ("llama", TIED, {"modules_to_save": ["embed_tokens"]}),
    "saved and kept tied": ("llama", TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "on the embedding": ("llama", TIED, {"target_modules": ["embed_tokens", "q_proj"]}),
    "on the head": ("gpt2", {}, {"target_modules": ["lm_head", "c_attn"]}),
    "qwen3": ("qwen3", {}, ALL),
}


def train(base, rows=None, **options):
    model = tiny.upstream(base)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    model = get_peft_model(model, LoraConfig(r=4, lora_alpha=12, task_type="CAUSAL_LM", **options))
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.05 * torch.randn_like(parameter))
    model.save_pretrained("adapter")
    return model.eval()(TOKENS).logits


@pytest.mark.parametrize(("family", "settings", "options"), CASES.values(), ids=CASES)
def test_merged_logits_are_pefts(family, settings, options):
    expected = train(tiny.save("hf", family, **settings), **options)
    assert (expected - tiny.upstream_logits("hf")).abs().max() > 0.05
    written = isologit.hf_to_native("hf", "native", adapter="adapter")
    assert "peft" in written.report.reference and "peft" in isologit.verify(written).reference
    assert_close(isologit.load(written)(TOKENS), expected)


def test_a_grown_vocabulary():
    expected = train(tiny.save("hf", **TIED), rows=270, modules_to_save=["embed_tokens", "lm_head"])
    assert_close(tiny.PlainSession(isologit.export_onnx("hf", "onnx", adapter="adapter"))(TOKENS), expected)


def test_a_half_precision_base_keeps_its_type_and_reports_the_rounding():
    train(tiny.save("hf", dtype=torch.bfloat16), **ALL)
    assert isologit.hf_to_native("hf", "native", adapter="adapter").report.loss.precision == "bf16"
    assert isologit.export_program("hf", "program", adapter="adapter").report.passed


def test_a_wrong_merge_is_caught(monkeypatch):
    train(tiny.save("hf"), **ALL)
    monkeypatch.setattr("isologit.convert.lora._alpha", lambda *_: 11.9)
    with pytest.raises(isologit.ParityError, match=r"layers\.0\.attention differs first"):
        isologit.hf_to_native("hf", "native", adapter="adapter")


@pytest.mark.parametrize(
    "change",
    [
        {"init_lora_weights": "pissa"},
        {"init_lora_weights": "olora"},
        {"peft_type": "IA3"},
        {"lora_bias": True},
        {"layer_replication": [[0, 1]]},
        {"task_type": "SEQ_CLS"},
    ],
    ids=str,
)
def test_other_variants_are_refused_by_name(cli, made, change):
    train(made("llama"))
    tiny.edit_json("adapter/adapter_config.json", **change)
    ((key, value),) = change.items()
    cli("convert", "hf-to-native", made("llama"), "--adapter", "adapter").refused(
        value if isinstance(value, str) else key
    )


def test_the_wrong_base_and_an_adapter_as_the_source(cli, made):
    train(made("llama"))
    cli("convert", "hf-to-native", made("gpt2"), "--adapter", "adapter").refused("base that it was trained on")
    cli("convert", "hf-to-native", tiny.save("wide", hidden_size=96), "--adapter", "adapter").refused("does not fit")
    cli("convert", "hf-to-native", "adapter").refused("--adapter")
