"""From training code's files to matching logits, and back."""

import json
from pathlib import Path

import pytest
import tiny
import torch
import torch.distributed.checkpoint as dcp
import trained
from llms_from_scratch.ch04 import GPTModel as BookModel
from safetensors.torch import save_file
from tiny import TOKENS, assert_close
from trained import llama_logits, llama_state, turns

import isologit
from isologit.testing import assert_parity

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
BOOK = {
    "vocab_size": 261,
    "context_length": 32,
    "emb_dim": 48,
    "n_heads": 3,
    "n_layers": 2,
    "drop_rate": 0.1,
    "qkv_bias": False,
}
PARAMS = {
    "dim": 96,
    "n_layers": 2,
    "n_heads": 6,
    "n_kv_heads": 2,
    "vocab_size": -1,
    "multiple_of": 32,
    "norm_eps": 1e-3,
}
UNSTORED = {"n_heads": 6, "rope_theta": "5e5", "rope_scaling": "none", "norm_eps": 1e-5}


def assert_imports(source, expected, **settings):
    """Also through the export and the way to transformers, which the native module judges."""
    save_file({"input_ids": TOKENS, "logits": expected.detach().contiguous()}, "saved.safetensors")
    written = isologit.import_checkpoint(source, "native", settings=settings, against="saved.safetensors")
    assert written.report.checked == "logits"
    assert_close(isologit.load(written)(TOKENS), expected)
    assert "native module" in isologit.export_onnx(written, "onnx").report.reference
    assert_close(tiny.upstream_logits(isologit.native_to_hf(written, "hf-again").path), expected)


@pytest.fixture
def book():
    model = tiny.randomise(BookModel(BOOK))
    torch.save(model.state_dict(), "model.pth")
    return model


@pytest.mark.parametrize("with_optimiser", [False, True])
def test_llms_from_scratch(book, with_optimiser):
    if with_optimiser:
        optimiser = torch.optim.AdamW(book.parameters())
        book(TOKENS).sum().backward()
        optimiser.step()
        torch.save({"model_state_dict": book.state_dict(), "optimizer_state_dict": optimiser.state_dict()}, "model.pth")
    assert_imports("model.pth", book(TOKENS), n_heads=3)


def test_what_cannot_be_known_is_asked_for_and_what_is_unchecked_is_said(cli, book, made):
    cli("convert", "import", "model.pth").refused("LLMs-from-scratch", "--set n_heads=N")
    cli("convert", "import", "model.pth", "--set", "n_heads=5").refused("5 heads do not divide")
    cli("convert", "import", "model.pth", "--set", "n_heads=3", "--set", "colour=red").refused("colour")
    assert "--set n_heads=N" in cli("inspect", "model.pth").out

    wrong = cli("convert", "import", "model.pth", "native", "--set", "n_heads=4", "--tokenizer", made("gpt2"))
    assert wrong.code == 0 and "Logits were not compared" in wrong.out and "Perplexity" in wrong.out
    assert isologit.verify("native").checked == "weights" and cli("generate", "native", "hi").code == 0
    with pytest.raises(AssertionError):
        assert_parity("native")

    save_file({"input_ids": TOKENS, "logits": book(TOKENS).detach()}, "saved.safetensors")
    assert cli("verify", "native", "--against", "saved.safetensors").code == 1
    assert (
        cli("convert", "import", "model.pth", "again", "--set", "n_heads=4", "--against", "saved.safetensors").code == 1
    )
    assert not Path("again").exists()


def test_logits_saved_from_a_half_precision_run(book):
    with torch.autocast("cpu", torch.bfloat16):
        save_file({"input_ids": TOKENS, "logits": book(TOKENS).detach().float()}, "saved.safetensors")
    report = isologit.import_checkpoint(
        "model.pth", "native", settings={"n_heads": 3}, against="saved.safetensors"
    ).report
    assert "bf16" in report.notes[0]


def test_the_books_classifier_is_refused(cli, book):
    book.out_head = torch.nn.Linear(48, 2)
    torch.save(book.state_dict(), "model.pth")
    cli("convert", "import", "model.pth", "--set", "n_heads=3").refused("classifier")


def test_ezpz_gives_away_its_settings():
    state, table = llama_state(), turns(5e4, 64)
    torch.save(state | {"freqs_cis": table}, "model.pt")
    assert_imports("model.pt", llama_logits(state, TOKENS, table))
    config = isologit.load("native").config
    assert (config.rope_theta, config.max_seq_len, config.n_kv_heads) == (5e4, 32, 2)


def test_ezpz_after_a_cast_took_the_imaginary_part(cli):
    state, table = llama_state(), turns(5e4, 64)
    torch.save(state | {"freqs_cis": table.real.bfloat16()}, "model.pt")
    cli("convert", "import", "model.pt").refused("--set rope_theta=X")
    cli("convert", "import", "model.pt", "--set", "rope_theta=10000").refused("freqs_cis")
    assert_imports("model.pt", llama_logits(state, TOKENS, table), rope_theta=5e4)


def save_meta(state, embedding_axis=0, **params):
    Path("meta").mkdir()
    for rank in range(2):
        axes = {name: embedding_axis if "tok_" in name else int(".wo." in name or ".w2." in name) for name in state}
        shard = {name: x.chunk(2, axes[name])[rank].clone() if x.ndim == 2 else x for name, x in state.items()}
        torch.save(shard | {"rope.freqs": torch.ones(8)}, f"meta/consolidated.0{rank}.pth")
    Path("meta/params.json").write_text(json.dumps(PARAMS | params))


@pytest.mark.parametrize(("axis", "params"), [(1, {}), (0, {"rope_theta": 5e5, "vocab_size": 264})])
def test_meta_shards_with_the_embedding_split_either_way(axis, params):
    save_meta(state := llama_state(), axis, **params)
    assert_imports("meta", llama_logits(state, TOKENS, turns(params.get("rope_theta", 1e4), 24), eps=1e-3))


def test_meta_scaling_is_asked_for_and_a_missing_shard_named(cli):
    save_meta(llama_state(), use_scaled_rope=True)
    cli("convert", "import", "meta").refused("--set rope_theta=X", "--set rope_scaling=llama3:FACTOR")
    tiny.edit_json("meta/params.json", rope_theta=5e5)
    assert cli("convert", "import", "meta/consolidated.00.pth", "native", "--set", "rope_scaling=llama3:32").code == 0
    assert isologit.load("native").config.rope_scaling.factor == 32
    Path("meta/consolidated.01.pth").unlink()
    cli("convert", "import", "meta").refused("only part of the model")


@pytest.mark.parametrize(("dim", "layers", "factor"), [(2048, 16, 32), (3072, 28, 32), (4096, 32, 8)])
def test_meta_scaling_is_known_for_the_published_shapes(dim, layers, factor):
    from isologit.convert.training.files import TrainingFiles
    from isologit.convert.training.infer import infer
    from isologit.formats.lazy import filled

    names = ["layers.0.attention.wo", "layers.0.attention.wk", "layers.0.feed_forward.w2"]
    shapes = {"tok_embeddings": (128256, dim)} | dict.fromkeys(names, (dim, dim))
    tensors = {f"{name}.weight": filled(shape, "float32") for name, shape in shapes.items()}
    files = TrainingFiles(
        "meta", tensors, {"dim": dim, "n_layers": layers, "n_heads": 8, "norm_eps": 1e-5, "use_scaled_rope": True}
    )
    found = infer(files, tensors, {}, "")
    assert found.values["rope_scaling"]["factor"] == factor and f"scaled by {factor}" in found.assumed[0]


def test_the_dcp_of_torchtitan_0_3(cli):
    state = llama_state()
    renamed = {name.replace("output.", "lm_head."): x for name, x in state.items()}
    renamed = {
        n.replace("attention.", "attention.qkv_linear.") if n[-9:-7] in ("wq", "wk", "wv") else n: x
        for n, x in renamed.items()
    }
    others = {
        "optimizer": {"state": {"norm.weight": {"exp_avg": torch.ones(3)}}},
        "train_state": {"step": 5},
        "dataloader": {"seen": b"1"},
    }
    dcp.save(renamed | others, checkpoint_id="step-5")
    cli("convert", "import", "step-5").refused(
        "--set n_heads=N", "--set rope_theta=X", "--set rope_scaling=", "--set norm_eps=X"
    )
    assert "lm_head.weight" in cli("inspect", "step-5").out
    assert_imports("step-5", llama_logits(state, TOKENS, turns(5e5, 24)), **UNSTORED)


def test_ezpzs_dcp():
    state, table = llama_state(), turns(1e4, 64)
    dcp.save({"model": state | {"freqs_cis": table}, "optim": {"step": torch.tensor(3)}}, checkpoint_id="step-3")
    assert_imports("step-3", llama_logits(state, TOKENS, table))


def test_torchtitans_qwen3_has_hugging_faces_row_order(cli, made):
    state, hf = isologit.load(made("qwen3")).state_dict(), tiny.weights(made("qwen3"))
    for n in range(2):
        for ours, theirs in {"wq": "q_proj", "wk": "k_proj", "q_norm": "q_norm", "k_norm": "k_norm"}.items():
            state[f"layers.{n}.attention.{ours}.weight"] = hf[f"model.layers.{n}.self_attn.{theirs}.weight"]
    dcp.save(state, checkpoint_id="step-1")
    cli("convert", "import", "step-1").refused("--set rope_pairs=halves")
    assert_imports(
        "step-1",
        tiny.upstream_logits(made("qwen3")),
        rope_theta=1e4,
        rope_scaling=None,
        norm_eps=1e-5,
        rope_pairs="halves",
    )


@pytest.mark.parametrize("bias", [False, True])
def test_nanogpt(bias):
    state = trained.nanogpt_state(bias)
    arguments = {
        "n_layer": 2,
        "n_head": 6,
        "n_embd": 96,
        "block_size": 32,
        "bias": bias,
        "vocab_size": 264,
        "dropout": 0.0,
    }
    Path("out").mkdir()
    compiled = {f"_orig_mod.{name}": x for name, x in state.items()}
    torch.save(
        {"model": compiled, "model_args": arguments, "iter_num": 9, "best_val_loss": torch.tensor(2.0), "config": {}},
        "out/ckpt.pt",
    )
    assert_imports("out", trained.nanogpt_logits(state, TOKENS))
    assert "out_head.weight" not in tiny.weights("native")


def test_hugging_faces_names_are_not_taken_for_nanogpts(cli, made):
    torch.save(tiny.weights(made("gpt2")), "model.pt")
    cli("convert", "import", "model.pt", "--set", "n_heads=3").refused("hf-to-native")


def test_the_way_back_to_the_book(cli, made):
    outcome = cli("convert", "native-to-pth", made("gpt2", "native"), "back.pth")
    model = eval(outcome.out.split("Load it into: ")[1], {"GPTModel": BookModel}).eval()
    model.load_state_dict(state := torch.load("back.pth"), strict=True)
    assert_close(model(TOKENS), tiny.upstream_logits(made("gpt2")))
    assert state["out_head.weight"].data_ptr() != state["tok_emb.weight"].data_ptr()
    cli("convert", "native-to-pth", made("gpt2", "native"), "back.pth").refused("--force")
    assert cli("convert", "native-to-pth", made("gpt2", "native"), "back.pth", "--force").code == 0


@pytest.mark.parametrize(
    "settings",
    [
        {"intermediate_size": 77},
        {"intermediate_size": 300, "rope_scaling": tiny.LLAMA3 | {"factor": 8.0}, "tie_word_embeddings": True},
    ],
)
def test_the_way_back_to_ezpz(settings):
    source = tiny.save("hf", hidden_size=96, **settings)
    arguments = isologit.native_to_pth(isologit.hf_to_native(source, "native"), "back.pth").arguments
    state = torch.load("back.pth")
    assert state.keys() == llama_state().keys() | {"freqs_cis"}
    assert (state["freqs_cis"].shape, state["freqs_cis"].dtype) == ((2 * arguments["max_seq_len"], 8), torch.complex64)
    assert_close(llama_logits(state, TOKENS, state["freqs_cis"], arguments["norm_eps"]), tiny.upstream_logits(source))
    width = int((arguments["ffn_dim_multiplier"] or 1) * int(2 * 4 * 96 / 3))
    assert width + -width % arguments["multiple_of"] == settings["intermediate_size"]


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("gpt2", {"activation_function": "gelu"}, "activation"),
        ("gpt2", {"n_inner": 40}, "ffn_width"),
        ("llama", {}, "head_size"),
        ("llama", {"hidden_size": 96, "mlp_bias": True}, "mlp_bias"),
        ("mistral", {"hidden_size": 96}, "sliding_window"),
    ],
)
def test_maths_that_the_class_cannot_express_is_refused(cli, family, settings, named):
    cli("convert", "native-to-pth", tiny.save("hf", family, **settings)).refused(named)
