"""Exported graphs, run as a client would run them."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
import tiny
import torch
from onnx.reference import ReferenceEvaluator
from tiny import TOKENS, PlainSession, assert_close

import isologit
from isologit.export.cuda_rules import cuda_problems
from isologit.models import llama
from isologit.parity import onnx_subject, slices

TARGETS = pytest.mark.parametrize("target", ["cpu", "portable"])


def graph(folder):
    return onnx.load(Path(folder) / "model.onnx", load_external_data=False)


def operators(folder):
    return Counter(node.op_type for node in graph(folder).graph.node)


def test_the_graph_is_fused_and_packed(made):
    found = operators(made("llama", "onnx"))
    assert (found["GroupQueryAttention"], found["SkipSimplifiedLayerNormalization"], found["FusedMatMul"]) == (
        2,
        4,
        2 * 4 + 1,
    )
    found = operators(made("gpt2", "onnx"))
    assert (found["SkipLayerNormalization"], found["FastGelu"], found["FusedMatMul"], found["Split"]) == (
        5,
        2,
        2 * 4 + 1,
        0,
    )


@TARGETS
@pytest.mark.parametrize("shape", [(1, 1), (3, 1), (1, 128), (5, 7)])
def test_no_axis_is_frozen(made, family, target, shape):
    tokens = torch.randint(256, shape)
    assert_close(PlainSession(made(family, "onnx", target=target))(tokens), tiny.upstream_logits(made(family), tokens))


@TARGETS
@pytest.mark.parametrize("family", tiny.SHAPES)
def test_chunks_equal_one_pass(made, family, target):
    session = PlainSession(made(family, "onnx", target=target))
    pieces = [session(piece) for piece in TOKENS[:1].split([3, 2, 1, 17, 1], 1)]
    assert_close(torch.cat(pieces, 1), tiny.upstream_logits(made(family), TOKENS[:1]))


@TARGETS
@pytest.mark.parametrize("logits", ["all", "last"])
@pytest.mark.parametrize(
    "mask", [[[1, 1, 1], [1, 1, 0]], [[1, 1, 1], [0, 1, 1]], [[1, 0, 1, 1], [0, 1, 0, 0]], [[1, 1, 0], [0, 0, 0]]]
)
def test_each_padded_row_equals_its_own_run(made, family, target, logits, mask):
    session, mask = PlainSession(made(family, "onnx", target=target, logits=logits)), torch.tensor(mask)
    width, longer = mask.shape[1], torch.cat((mask, torch.ones(2, 1)), 1).bool()
    prompt, step = session(TOKENS[:, :width], mask), session(TOKENS[:, width : width + 1], longer)
    assert prompt.isfinite().all() and all(np.isfinite(cache).all() for cache in session.cache)
    for row, real in enumerate(longer):
        expected = tiny.upstream_logits(made(family), TOKENS[row, : width + 1][real][None])[0]
        assert_close(step[row], expected[-1:])
        if logits == "all":
            assert_close(prompt[row, real[:-1]], expected[:-1])
        elif len(expected) > 1:
            assert_close(prompt[row], expected[-2:-1])


@pytest.mark.parametrize("later", [[1, 0], [0, 1], [1, 0, 1], [0]])
def test_padding_in_a_later_chunk_is_right_or_an_error(made, family, later):
    fused, portable = (PlainSession(made(family, "onnx", target=target)) for target in ("cpu", "portable"))
    mask, tokens = torch.tensor([[1, 1, 1, *later]]), TOKENS[:1, : 3 + len(later)]
    fused(tokens[:, :3])
    with pytest.raises(Exception, match="padding is allowed only in the first call"):
        fused(tokens[:, 3:], mask)
    logits = torch.cat((portable(tokens[:, :3]), portable(tokens[:, 3:], mask)), 1)
    assert_close(logits[mask.bool()], tiny.upstream_logits(made(family), tokens[mask.bool()][None])[0])


@pytest.mark.parametrize("token", [-1, tiny.VOCABULARY])
def test_an_id_out_of_range_is_an_error(made, token):
    with pytest.raises(Exception, match=r"out of (data )?bounds"):
        PlainSession(made("llama", "onnx"))([[1, token]])


def test_exporting_twice_and_moving(made):
    first = tiny.contents(isologit.export_onnx(made("llama"), "onnx", verify=False).path)
    assert tiny.contents(isologit.export_onnx(made("llama"), "onnx", verify=False, force=True).path) == first
    shutil.move("onnx", "elsewhere")
    assert_close(PlainSession("elsewhere")(TOKENS), tiny.upstream_logits(made("llama")))


def test_an_export_over_two_gigabytes():
    """Its head lies beyond the 2 GB mark of the data file."""
    rows = 2_200_000
    source = tiny.save("hf", dtype=torch.bfloat16, hidden_size=240, num_hidden_layers=1)
    expected = tiny.upstream_logits(source, TOKENS[:1, :2])
    grow = {"model.embed_tokens.weight", "lm_head.weight"}
    tiny.edit_weights(
        source, lambda t: t | {name: torch.cat((t[name], t[name].new_zeros(rows - 261, 240))) for name in grow}
    )
    tiny.edit_json(source / "config.json", vocab_size=rows)
    try:
        isologit.export_onnx(source, "onnx", verify=False)
        assert Path("onnx/model.onnx_data").stat().st_size > 2 * 2**31 * 0.98
        assert_close(PlainSession(shutil.move("onnx", "moved"))(TOKENS[:1, :2])[..., :261], expected)
    finally:
        for folder in ("hf", "onnx", "moved"):
            shutil.rmtree(folder, ignore_errors=True)


def test_editing_the_reference_module_changes_the_export(made, monkeypatch):
    monkeypatch.setattr(
        llama.FeedForward, "forward", lambda self, x: self.w2(torch.tanh(self.w3(x)) * self.w1(x)) * 0.5
    )
    edited = isologit.export_onnx(made("llama"), "edited", verify=False)
    assert operators(edited)["Tanh"] == 2
    assert_close(PlainSession(edited)(TOKENS), isologit.load(made("llama"))(TOKENS))
    with pytest.raises(isologit.ParityError, match=r"layers\.0\.feed_forward differs first"):
        isologit.export_onnx(made("llama"), "checked")
    assert not Path("checked").exists()


def test_an_operation_without_a_lowering_is_named(made, monkeypatch):
    monkeypatch.setattr(llama.FeedForward, "forward", lambda self, x: x.cumsum(1))
    with pytest.raises(isologit.InputError, match="feed_forward uses cumsum"):
        isologit.export_onnx(made("llama"), "onnx")


@pytest.mark.parametrize("family", tiny.SHAPES)
def test_portable_is_standard_onnx(made, family):
    folder = made(family, "onnx", target="portable")
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    model = graph(folder)
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 23)]
    for node in model.graph.node:
        if node.op_type == "Attention":  # TensorRT's has no past, present or is_causal to rely on
            assert (len(node.input), len(node.output), [a.name for a in node.attribute]) == (4, 1, ["scale"])
    session = PlainSession(folder, lambda path: ReferenceEvaluator(onnx.load(path)))
    assert_close(torch.cat((session(TOKENS[:, :20]), session(TOKENS[:, 20:])), 1), tiny.upstream_logits(made(family)))


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2", "qwen3"])
@pytest.mark.parametrize(
    ("target", "precision"),
    [("cuda", "fp16"), ("cuda", "bf16"), ("cuda", "fp32"), ("portable", "fp16"), ("portable", "bf16")],
)
def test_gpu_graphs_are_verified_on_the_cpu_and_say_so(made, family, target, precision):
    report = isologit.export_onnx(made(family), "onnx", target=target, precision=precision).report
    assert report.provider.startswith("CPUExecutionProvider") and ("twin" in report.provider) == (precision == "bf16")
    assert bool(operators("onnx")["GroupQueryAttention"]) == (target == "cuda" and precision != "fp32")
    assert cuda_problems(graph("onnx")) == []
    assert (report.loss is None) == (precision == "fp32")


def test_the_static_check_finds_what_cuda_cannot_run(made):
    assert "no GroupQueryAttention for float" in cuda_problems(graph(made("llama", "onnx")))[0]
    model = graph(made("llama", "onnx", target="cuda"))
    model.graph.input[2].type.tensor_type.shape.dim[3].dim_value = 24
    assert "multiple of 16" in cuda_problems(model)[0]
    assert any("divisible by 8" in problem for problem in cuda_problems(graph(made("llama", "onnx", precision="int8"))))


def test_weights_beyond_fp16(cli):
    tiny.edit_weights(tiny.save("hf"), lambda t: t["model.layers.1.mlp.up_proj.weight"][0].fill_(1e5))
    cli("export", "onnx", "hf", "--target", "cuda", "--no-verify").refused("layers.1.feed_forward.w3", "bf16")
    cli("convert", "hf-to-native", "hf", "--dtype", "fp16").refused("layers.1.feed_forward.w3", "bf16")


def test_activations_beyond_fp16(cli):
    tiny.edit_weights(
        tiny.save("hf"), lambda t: [t[f"model.layers.1.mlp.{m}_proj.weight"].mul_(300) for m in ("up", "gate")]
    )
    failed = cli("export", "onnx", "hf", "out", "--target", "cuda")
    assert failed.code == 1 and "layers.1.feed_forward reaches" in failed.out and "bf16" in failed.out
    assert cli("export", "onnx", "hf", "out", "--target", "cuda", "--precision", "bf16").code == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--precision", "fp16"], "--target cuda --precision fp16"),
        (["--target", "portable", "--precision", "int4"], "--target cpu --precision int4"),
        (["--precision", "int4", "--activations", "bf16"], "--target cuda"),
        (["--fast"], "--precision int4"),
        (["--max-kl", "0"], "above 0"),
        (["--max-kl", "0.1", "--no-verify"], "--no-verify"),
    ],
)
def test_other_combinations_are_refused_with_the_nearest(cli, made, options, words):
    cli("export", "onnx", made("llama"), *options).refused(words)


@pytest.mark.parametrize("options", [{}, {"target": "portable"}, {"target": "cuda", "logits": "last"}])
def test_a_large_export_is_run_a_layer_at_a_time(made, family, monkeypatch, options):
    folder, sessions, open_session = made(family, "onnx", **options), [], slices.open_session
    monkeypatch.setattr(onnx_subject, "WHOLE_GRAPH_BYTES", 0)
    monkeypatch.setattr(slices, "SLICE_WEIGHTS", 0)
    monkeypatch.setattr(slices, "open_session", lambda model, **k: sessions.append(model) or open_session(model, **k))
    assert isologit.verify(folder).passed
    attentions = [sum("Attention" in node.op_type for node in onnx.load_from_string(s).graph.node) for s in sessions]
    assert attentions[:3] == [1, 1, 0]
