"""Strangers' files: no code runs, no path leads out, and no claim is believed."""

import json
import os
import pickle
import resource
import shutil
import subprocess
from pathlib import Path

import onnx
import pytest
import tiny
import torch

import isologit


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.fixture(autouse=True)
def _never_sprung():
    yield
    assert not Path("sprung").exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_runs_no_code(cli, zipped):
    (tiny.save("hf") / "model.safetensors").unlink()
    torch.save({"x": Trap()}, "hf/pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    cli("convert", "hf-to-native", "hf").refused("would run code", "mkdir")
    cli("convert", "import", "hf/pytorch_model.bin").refused("would run code")


def test_dcp_metadata_runs_no_code(cli):
    Path("dcp").mkdir()
    Path("dcp/.metadata").write_bytes(pickle.dumps(Trap()))
    cli("convert", "import", "dcp").refused("would run code", "mkdir")
    Path("dcp/.metadata").write_bytes(b"\x80\x02Nr\xff\xff\xff\x7f.")
    cli("inspect", "dcp").refused("damaged")


def test_auto_map_runs_no_code(cli):
    (tiny.save("hf") / "evil.py").write_text("import os; os.mkdir('sprung')")
    tiny.edit_json(
        "hf/tokenizer_config.json",
        auto_map={"AutoTokenizer": ["evil.Tokenizer", "evil.Tokenizer"]},
        tokenizer_class="Tokenizer",
    )
    assert cli("generate", "hf", "hi").code in (0, 2)
    tiny.edit_json("hf/config.json", auto_map={"AutoModelForCausalLM": "evil.Model"})
    cli("export", "onnx", "hf").refused("auto_map")


def test_a_config_cannot_pick_code_for_transformers_to_load(made):
    tiny.edit_json(
        tiny.save("hf") / "config.json",
        _attn_implementation_internal="someone/kernel",
        attn_implementation="someone/kernel",
    )
    assert isologit.hf_to_native("hf", "native").report.passed
    assert len(isologit.bench("hf", prompt_tokens=2, new_tokens=2, rounds=1)) == 2


@pytest.mark.parametrize("escape", ["../outside.safetensors", "absolute", "link.safetensors"])
def test_an_index_cannot_lead_outside(cli, escape):
    outside = Path(shutil.move(tiny.save("hf") / "model.safetensors", "outside.safetensors")).resolve()
    Path("hf/link.safetensors").symlink_to(outside)
    weight_map = {"lm_head.weight": str(outside) if escape == "absolute" else escape}
    Path("hf/model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    cli("convert", "hf-to-native", "hf").refused("leads outside")


def test_a_linked_side_file_is_not_copied_out(cli):
    Path("secret").write_text("private")
    (tiny.save("hf") / "merges.txt").symlink_to("../secret")
    cli("convert", "hf-to-native", "hf").refused("merges.txt", "leads outside")


def test_external_data_cannot_lead_outside(cli, made):
    shutil.copy(Path(shutil.copytree(made("llama", "onnx"), "onnx")) / "model.onnx_data", "outside")
    model = onnx.load("onnx/model.onnx", load_external_data=False)
    next(t for t in model.graph.initializer if t.external_data).external_data[0].value = "../outside"
    Path("onnx/model.onnx").write_bytes(model.SerializeToString())
    cli("generate", "onnx", "hi").refused("leads outside")
    cli("verify", "onnx", "--against", made("llama")).refused("leads outside")


def test_a_manifest_cannot_lead_outside(cli, made):
    shutil.copytree(made("llama", "onnx"), "other")
    path = Path(shutil.copytree(made("llama", "onnx"), "onnx")) / "isologit.json"
    clean = path.read_text()
    tiny.edit_json(path, options={"graph": "../other/model.onnx"})
    cli("generate", "onnx", "hi").refused("leads outside")
    for name in ("../other/model.onnx", "../absent"):
        path.write_text(clean)
        tiny.edit_json(path, files={name: "0"})
        cli("verify", "onnx").refused("leads outside")
    for source in (
        {"local": str(made("llama")), "revision": "../../x"},
        {"hub": str(made("llama")), "revision": "main"},
    ):
        path.write_text(clean)
        tiny.edit_json(path, source={"format": "hf", **source})
        assert isologit.verify("onnx").reference == "its manifest"


def header(content):
    encoded = json.dumps(content).encode()
    return len(encoded).to_bytes(8, "little") + encoded


@pytest.mark.parametrize(
    ("name", "content", "word"),
    [
        ("config.json", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("config.json", {"max_position_embeddings": 10**12}, "max_position_embeddings"),
        ("config.json", {"vocab_size": 1 << 22, "hidden_size": 6 << 17, "num_hidden_layers": 1024}, "do not fit"),
        ("config.json", b"[" * 100_000, "not valid JSON"),
        ("model.safetensors", (1 << 60).to_bytes(8, "little"), "16 MiB"),
        (
            "model.safetensors",
            header({"x": {"dtype": "F32", "shape": [1 << 30, 1 << 20], "data_offsets": [0, 1 << 52]}}),
            "short",
        ),
    ],
    ids=lambda value: str(value)[:24],
)
def test_absurd_sizes_are_refused_quickly_in_little_memory(name, content, word):
    path = tiny.save("hf") / name
    tiny.edit_json(path, **content) if isinstance(content, dict) else path.write_bytes(content)

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (300 << 20, 300 << 20))
        resource.setrlimit(resource.RLIMIT_CPU, (2, 2))

    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(
        [*tiny.COMMAND, "export", "onnx", "hf"], capture_output=True, text=True, preexec_fn=cap, env=environment
    )
    assert done.returncode == 2 and word in done.stderr, done.stderr


def test_a_pickled_tensor_cannot_claim_more_than_it_stores(cli):
    torch.save({"tok_emb.weight": torch.zeros(1).expand(1 << 22, 1 << 18)}, "model.pt")
    cli("convert", "import", "model.pt").refused("claims more values")


def test_the_limits_are_above_llama_405b():
    from isologit.convert.llama import Llama

    sizes = {"hidden_size": 16384, "intermediate_size": 53248, "num_hidden_layers": 126, "num_attention_heads": 128}
    assert Llama().read_config(sizes | {"vocab_size": 128256, "max_position_embeddings": 131072}).head_size == 128


def test_control_characters_do_not_reach_the_terminal(cli):
    tiny.edit_weights(tiny.save("hf"), lambda tensors: tensors | {"\x1b]0;title\x07\x9b2J\u202e\nPASS": torch.ones(1)})
    for command in (["convert", "hf-to-native", "hf"], ["inspect", "hf"]):
        outcome = cli(*command)
        shown = outcome.out + outcome.err
        assert "\\x1b]0;title" in shown and shown.replace("\n", "").isprintable() and "\nPASS" not in shown
