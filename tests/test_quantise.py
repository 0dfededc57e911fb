"""int8 and int4."""

import json
import random
from pathlib import Path

import onnx
import pytest
import tiny
import torch
from tiny import TOKENS, PlainSession, assert_close

import isologit
from isologit.convert.source import open_checkpoint
from isologit.export.quantise import blocks, own_text, rounding, spool
from isologit.export.quantise.plan import Quantiser
from isologit.export.quantise.rotation import export_module, rotated
from isologit.runtime.streaming import streamed


@pytest.fixture(autouse=True)
def _less_text(monkeypatch):
    monkeypatch.setattr(own_text, "ROWS", 16)


def kl(source, folder):
    p, q = tiny.upstream_logits(source).log_softmax(-1), PlainSession(folder)(TOKENS).log_softmax(-1)
    return float((p.exp() * (p - q)).sum(-1).mean())


def options_of(folder):
    return json.loads((Path(folder) / "isologit.json").read_text())["options"]


@pytest.mark.parametrize("family", tiny.SHAPES)
@pytest.mark.parametrize("loud", [1, 30])
def test_rotation_changes_no_logit(family, loud):
    last_norm = "transformer.ln_f.weight" if family == "gpt2" else "model.norm.weight"
    tiny.edit_weights(source := tiny.save("hf", family), lambda tensors: tensors[last_norm][5].mul_(loud))
    checkpoint = rotated(open_checkpoint(source))
    assert ("embedding_mix.weight" in checkpoint.tensors) == (loud > 1 and checkpoint.config.tie_embeddings)
    with streamed(module := export_module(checkpoint), checkpoint.with_head()):
        assert_close(module(TOKENS), tiny.upstream_logits(source))
    assert isologit.export_onnx(source, "onnx", precision="int8").report.passed


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2", "qwen3"])
def test_each_step_up_is_more_faithful(family):
    recipes = [{"precision": "int4", "fast": True}, {"precision": "int4"}, {"precision": "int8"}]
    source = tiny.save("hf", family, tokenizer=False)  # the probe is then ids like those it calibrates on
    fast, calibrated, eight = (
        isologit.export_onnx(source, f"out{n}", **r).report.loss.kl for n, r in enumerate(recipes)
    )
    assert fast > 1.2 * calibrated and calibrated > 20 * eight > 0


@pytest.mark.parametrize(
    "options",
    [{"precision": "int4"}, {"precision": "int8", "activations": "bf16"}, {"precision": "int4", "logits": "last"}],
    ids=str,
)
def test_cuda_shapes(made, family, options):
    report = isologit.export_onnx(made(family), "onnx", target="cuda", **options).report
    assert next(check for check in report.checks if check.name == "CUDA kernels").passed


@pytest.mark.parametrize("precision", ["int4", "int8"])
@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_widths_that_no_block_divides(precision, target):
    source = tiny.save("hf", hidden_size=42, intermediate_size=75, tie_word_embeddings=True)
    assert (
        kl(source, isologit.export_onnx(source, "onnx", precision=precision, target=target))
        < {"int4": 0.1, "int8": 1e-3}[precision]
    )


def test_a_tied_embedding_shares_the_heads_packed_weights(made):
    graph = onnx.load(made("gpt2", "onnx", precision="int8") / "model.onnx", load_external_data=False).graph
    assert [t.name for t in graph.initializer if t.dims[:1] == [tiny.VOCABULARY]] == [
        "tok_emb.weight:packed",
        "tok_emb.weight:scales",
    ]


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {}), ("gpt2", {}), ("gpt2", {"target": "cuda"}), ("gpt2", {"precision": None, "max_kl": 3e-3})],
    ids=str,
)
def test_the_head_keeps_more_bits_for_common_tokens(made, family, options):
    Path("sample.txt").write_text("".join(random.Random(0).choices("abcdefghijklmnopqrstuvwxyz", k=3000)))
    options = {"precision": "int4", "calibration": "sample.txt"} | options
    folder = isologit.export_onnx(made(family), "onnx", **options).path
    graph = onnx.load(folder / "model.onnx", load_external_data=False).graph
    common, rare = (next(t for t in graph.initializer if band in t.name) for band in ("#0-128", "#128-261"))
    if "max_kl" not in options:
        assert common.dims[2] == 2 * rare.dims[2]
    assert kl(made(family), folder) < 2 * kl(made(family), made(family, "onnx", precision="int4", fast=True))

    # Id 260 is in no probe, so only the comparison of weights can see its row.
    place = {entry.key: entry.value for entry in rare.external_data}
    row_bytes = int(place["length"]) // rare.dims[0]
    with (folder / "model.onnx_data").open("r+b") as file:
        file.seek(int(place["offset"]) + (260 - 128) * row_bytes)
        file.write(bytes(row_bytes))
    report = isologit.verify(folder, made(family))
    assert not report.passed and "row 260" in report.diagnosis


def test_a_budget_may_leave_one_band_of_the_head_a_float(made, monkeypatch):
    def write_default(self):
        self.write(self.quantise({name: 8 for name in self.matrices if name != self.head[0]}, calibrated=False))

    monkeypatch.setattr(Quantiser, "write_default", write_default)
    Path("sample.txt").write_text("abc" * 1000)
    folder = isologit.export_onnx(made("gpt2"), "onnx", precision="int4", calibration="sample.txt").path
    names = {t.name for t in onnx.load(folder / "model.onnx", load_external_data=False).graph.initializer}
    assert {"tok_emb.weight#0-128", "tok_emb.weight#128-261:packed"} <= names and kl(made("gpt2"), folder) < 1e-3


def test_the_loss_is_printed_and_recorded(cli, made):
    shown = cli("export", "onnx", made("llama"), "out", "--precision", "int4").out
    assert all(word in shown for word in ("kB", "KL", "top-1", "perplexity"))
    recorded = json.loads(Path("out/isologit.json").read_text())["verification"]
    assert recorded["size_bytes"] == sum(path.stat().st_size for path in Path("out").glob("model.onnx*"))
    assert recorded["loss"]["kl"] == pytest.approx(kl(made("llama"), "out"), rel=0.5)


def test_the_same_inputs_give_the_same_file(made):
    words = random.Random(0).choices(["tide", "stone\n", "harbour", "grain", "é"], k=400)
    Path("clean.txt").write_bytes(" ".join(words).encode())
    Path("saved.txt").write_bytes(" ".join(words).replace("\n", "\r\n").encode("utf-8-sig") + b"\r\n")
    files = [
        (
            isologit.export_onnx(made("llama"), f"out{n}", precision="int4", calibration=text, verify=False).path
            / "model.onnx_data"
        ).read_bytes()
        for n, text in enumerate([None, None, "clean.txt", "saved.txt"])
    ]
    assert files[0] == files[1] != files[2] == files[3]


def test_too_little_calibration_text(cli, made):
    Path("short.txt").write_text("a few words")
    cli("export", "onnx", made("llama"), "--precision", "int4", "--calibration", "short.txt").refused(
        "11 tokens", "at least"
    )


def test_a_loss_beyond_the_precision_fails(made, monkeypatch):
    monkeypatch.setattr(spool, "pack", lambda levels, bits: blocks.pack(levels // 8 * 8 + 4, bits))
    with pytest.raises(isologit.ParityError, match="over its limit"):
        isologit.export_onnx(made("llama"), "onnx", precision="int8")


def test_a_tighter_budget_gives_a_larger_export_within_it(made, family):
    sizes = []
    for budget in (1.0, 3e-3, 2e-5):
        written = isologit.export_onnx(made(family), f"within-{budget}", max_kl=budget)
        assert written.report.loss.kl <= budget and isologit.verify(written).passed
        sizes.append(written.report.size_bytes)
    assert sizes[0] < sizes[1] < sizes[2]
    assert options_of("within-0.003")["matrices"].keys() == {"int4", "int8"}
    assert "fp32" in options_of("within-2e-05")["matrices"]


def test_a_budget_that_cannot_be_met(cli, made):
    outcome = cli("export", "onnx", made("llama"), "out", "--target", "cuda", "--max-kl", "1e-12", "--fast")
    assert outcome.code == 1 and "over its limit" in outcome.out and not Path("out").exists()


def test_error_feedback_beats_plain_rounding_on_correlated_inputs():
    torch.manual_seed(0)
    inputs, rows = torch.randn(4096, 24) @ torch.randn(24, 100) + 0.3 * torch.randn(4096, 100), torch.randn(64, 100)
    errors = []
    for method in (rounding.round_plainly, rounding.Feedback(inputs.T @ inputs).round):
        levels, scales = method(rows, 4, 32, torch.float16)
        errors.append((inputs @ ((levels * scales).flatten(1)[:, :100] - rows).T).square().mean())
    assert errors[1] < errors[0] / 4
