"""Names, ties, shards and the way back."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import save_file
from tiny import TOKENS, assert_close

import isologit
from isologit.formats import shards
from isologit.formats.casts import cast
from isologit.formats.dtypes import FP16, to_numpy, to_torch

Q, K = (f"model.layers.0.self_attn.{name}_proj.weight" for name in "qk")


def assert_converts(source, expected):
    written = isologit.hf_to_native(source, "native")
    assert written.report.passed and written.report.checked == "logits"
    assert_close(isologit.load(written)(TOKENS), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_there_and_back_gives_the_same_bits_and_side_files(cli, family, dtype):
    source = tiny.save("hf", family, dtype=dtype)
    assert cli("convert", "hf-to-native", "hf").code == 0
    assert cli("convert", "native-to-hf", "checkpoints/hf-native").code == 0
    back = Path("checkpoints/hf-hf")
    torch.testing.assert_close(tiny.weights(back), tiny.weights(source), rtol=0, atol=0)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"):
        assert (back / name).read_bytes() == (source / name).read_bytes()


def test_native_names_and_row_order(made):
    hf, native = tiny.weights(made("llama")), tiny.weights(made("llama", "native"))
    assert torch.equal(native["layers.0.attention.wk.weight"][16 + 2 * 3], hf[K][16 + 3])
    assert torch.equal(native["layers.0.attention.wk.weight"][16 + 2 * 3 + 1], hf[K][16 + 3 + 8])
    hf, native = tiny.weights(made("gpt2")), tiny.weights(made("gpt2", "native"))
    assert torch.equal(native["trf_blocks.1.att.W_key.weight"], hf["transformer.h.1.attn.c_attn.weight"].T[48:96])


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.removeprefix("transformer.").removeprefix("model."),
        lambda name: f"module._orig_mod.{name}",
        lambda name: name.replace(".1.", ".1._orig_mod."),
    ],
    ids=["no prefix", "wrapped", "wrapped in mid-name"],
)
def test_prefixes_and_wrappers(family, rename):
    expected = tiny.upstream_logits(tiny.save("hf", family))
    tiny.edit_weights("hf", lambda tensors: {rename(name): tensor for name, tensor in tensors.items()})
    assert_converts("hf", expected)


def test_names_that_collide_are_an_error(cli):
    tiny.edit_weights(tiny.save("hf"), lambda t: t | {f"_orig_mod.{Q}": t[Q]})
    cli("convert", "hf-to-native", "hf").refused("collide", f"_orig_mod.{Q}")


def test_stale_buffers_are_dropped_and_real_biases_kept(family):
    expected = tiny.upstream_logits(tiny.save("hf", family))
    stale = {
        "gpt2": {
            "transformer.h.0.attn.bias": torch.ones(1, 1, 8, 8).bool(),
            "transformer.h.0.attn.masked_bias": torch.tensor(-1e4),
        },
        "llama": {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)},
    }
    tiny.edit_weights("hf", lambda tensors: tensors | stale[family])
    assert_converts("hf", expected)


def test_every_problem_is_in_one_message(cli):
    def damage(tensors):
        del tensors["model.layers.0.mlp.up_proj.weight"], tensors["model.layers.1.mlp.up_proj.weight"]
        tensors |= {"score.weight": torch.ones(2, 48), K: torch.ones(3, 48)}

    tiny.edit_weights(tiny.save("hf"), damage)
    cli("convert", "hf-to-native", "hf").refused("layers.{0-1}.mlp.up_proj", "score.weight", "k_proj.weight is [3, 48]")


@pytest.mark.parametrize(
    "stored", [["model.embed_tokens.weight"], ["lm_head.weight"], ["model.embed_tokens.weight", "lm_head.weight"]]
)
def test_a_tied_matrix_is_one_parameter_and_one_copy(stored):
    expected = tiny.upstream_logits(tiny.save("hf", tie_word_embeddings=True))
    tiny.edit_weights("hf", lambda t: t.update(dict.fromkeys(stored, t.pop("model.embed_tokens.weight"))))
    assert_converts("hf", expected)
    module = isologit.load("native").to(torch.bfloat16)
    assert module.output.weight is module.tok_embeddings.weight
    assert "output.weight" not in tiny.weights("native")
    assert "lm_head.weight" not in tiny.weights(isologit.native_to_hf("native", "back").path)
    data = isologit.export_onnx("native", "onnx").path / "model.onnx_data"
    assert data.read_bytes().count(tiny.weights("native")["tok_embeddings.weight"].numpy().tobytes()) == 1


def test_a_trained_head_survives_a_config_that_ties_it(family, caplog):
    expected = tiny.upstream_logits(tiny.save("hf", family, tie_word_embeddings=False))
    tiny.edit_json("hf/config.json", tie_word_embeddings=True)
    assert_converts("hf", expected)
    assert "The head is kept" in caplog.text
    assert_close(tiny.upstream_logits(isologit.native_to_hf("native", "back").path), expected)


def test_untied_without_a_head_is_refused(cli):
    tiny.edit_weights(tiny.save("hf"), lambda tensors: tensors.pop("lm_head.weight"))
    cli("convert", "hf-to-native", "hf").refused("lm_head.weight", "tie_word_embeddings")


def test_the_index_is_followed():
    source = tiny.save("hf", shard="20KB")
    weight_map = json.loads((source / "model.safetensors.index.json").read_text())["weight_map"]
    assert weight_map[Q] != weight_map[K]
    save_file({Q: torch.zeros(96, 48)}, source / "consolidated.safetensors")
    assert_converts(source, tiny.upstream_logits(source))


@pytest.mark.parametrize("layout", ["zip", "legacy", "sharded"])
def test_pytorch_model_bin(family, layout):
    source = tiny.save("hf", family)
    model = tiny.upstream(source)
    expected, state = model(TOKENS).logits, model.state_dict()
    (source / "model.safetensors").unlink()
    if layout == "sharded":
        weight_map = {name: f"pytorch_model-{n % 2}.bin" for n, name in enumerate(state)}
        for file in set(weight_map.values()):
            torch.save({name: state[name] for name in state if weight_map[name] == file}, source / file)
        (source / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    else:
        torch.save(state, source / "pytorch_model.bin", _use_new_zipfile_serialization=layout == "zip")
    assert_converts(source, expected)


def test_large_output_is_sharded(made, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 100_000)
    back = isologit.native_to_hf(isologit.hf_to_native(made("llama"), "native"), "back").path
    assert len(list(back.glob("model-*.safetensors"))) > 2
    assert torch.equal(tiny.upstream_logits(back), tiny.upstream_logits(made("llama")))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (
            lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n"),
            ["LFS", "git lfs pull"],
        ),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), ["1 byte(s) short", "download it again"]),
        (lambda path: path.unlink(), ["missing", "download"]),
    ],
)
def test_a_damaged_shard_is_named_with_its_remedy(cli, damage, words):
    shard = sorted(tiny.save("hf", shard="100KB").glob("model-*"))[1]
    damage(shard)
    cli("convert", "hf-to-native", "hf").refused(shard.name, *words)


@pytest.mark.parametrize(
    "change",
    [
        lambda t: {Q.replace("weight", "qweight"): t.pop(Q).int()},
        lambda t: {f"{Q}_scale": torch.ones(1)},
        lambda t: {Q: t[Q].to(torch.int8)},
        lambda t: {Q: t[Q].to(torch.float8_e4m3fn)},
    ],
)
def test_quantised_input_is_never_cast(cli, change):
    tiny.edit_weights(tiny.save("hf"), lambda tensors: tensors.update(change(tensors)))
    cli("convert", "hf-to-native", "hf", "--dtype", "fp32").refused("quantised")


@pytest.mark.parametrize("command", ["hf_to_native", "native_to_hf"])
def test_a_cast_proves_the_structure_and_reports_its_loss(made, family, command):
    source = made(family, "native" if command == "native_to_hf" else "hf")
    written = getattr(isologit, command)(source, "out", dtype="bf16")
    assert {tensor.dtype for tensor in tiny.weights("out").values()} == {torch.bfloat16}
    assert any(check.name == "fp32 twin: full pass" for check in written.report.checks)
    assert 1e-7 < written.report.loss.kl < 1e-2
    assert isologit.export_onnx(written, "onnx").report.passed


def test_mixed_types_are_kept():
    tiny.edit_weights(tiny.save("hf"), lambda t: {name: x.bfloat16() if x.ndim == 2 else x for name, x in t.items()})
    assert_converts("hf", tiny.upstream_logits("hf"))
    assert tiny.weights("native")["norm.weight"].dtype == torch.float32


def test_a_config_that_misstates_the_type_raises_no_false_alarm():
    tiny.edit_json(tiny.save("hf") / "config.json", dtype="bfloat16")
    assert_converts("hf", tiny.upstream_logits("hf"))


def test_an_export_of_a_native_folder_whose_source_has_gone(made, caplog):
    isologit.hf_to_native(tiny.save("hf", seed=7), "native")
    shutil.rmtree("hf")
    assert "native module" in isologit.export_onnx("native", "onnx").report.reference
    tiny.edit_weights("native", lambda tensors: tensors["norm.weight"].add_(1))
    with pytest.raises(isologit.InputError, match="has changed since"):
        isologit.export_onnx("native", "again")
    isologit.export_onnx(isologit.import_checkpoint("native", "taken-in"), "again")


def test_help_and_plain_conversion_do_without_torch(made):
    script = (
        "import sys; from isologit.cli.main import run; assert run(sys.argv[1:]) == 0; assert {!r} not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script.format("numpy"), "--help"], check=True)
    subprocess.run(
        [sys.executable, "-c", script.format("torch"), "convert", "hf-to-native", made("gpt2"), "--no-verify"],
        check=True,
    )
    assert json.loads(Path("checkpoints/gpt2-hf-native/isologit.json").read_text())["verification"]["checked"] == "none"


def test_inspect(cli, made):
    shown = cli("inspect", made("gpt2")).out
    assert "transformer.h.{0-1}.attn.c_attn.weight" in shown and "trf_blocks.N.att.W_key.weight" in shown
    for kind in ("hf", "native"):
        found = json.loads(cli("inspect", made("llama", kind), "--json").out)
        count = tiny.upstream(made("llama")).num_parameters()
        assert (found["architecture"], found["dtypes"], found["bytes_needed"]["stored"]) == (
            "llama",
            {"fp32": count},
            4 * count,
        )


def test_every_bf16_value_is_cast_to_fp16_as_torch_casts_it():
    values = torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16)
    values = values[values.half().isfinite() | values.isinf()]
    assert torch.equal(to_torch(cast(to_numpy(values), FP16, "")).view(torch.int16), values.half().view(torch.int16))
    with pytest.raises(isologit.InputError, match="beyond the range"):
        cast(to_numpy(torch.tensor([1.0, -65536.0]).bfloat16()), FP16, "")
