"""Files as people really save them give the same result as clean ones."""

import json
import shutil
from pathlib import Path

import pytest
import tiny

import isologit

SAVED = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "other key order": lambda text: json.dumps(dict(reversed(json.loads(text).items()))).encode(),
    "floats for integers": lambda text: (
        json.dumps(json.loads(text, parse_int=float)).replace(": 128.0", ": 1.28e2").encode()
    ),
    "integers for floats": lambda text: text.replace(".0,", ",").encode(),
}


def essence(folder):
    manifest = json.loads((Path(folder) / "isologit.json").read_text())
    return (
        manifest["config"],
        manifest["tokens"],
        (Path(folder) / "model.safetensors").read_bytes(),
        isologit.generate(folder, "hi", 5),
    )


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_configs_as_editors_save_them(made, family, save):
    shutil.copytree(made(family), "hf")
    for path in (Path("hf") / name for name in ("config.json", "generation_config.json", "tokenizer_config.json")):
        path.write_bytes(save(path.read_text()))
    assert essence(isologit.hf_to_native("hf", "native")) == essence(made(family, "native"))


def test_an_index_with_a_byte_order_mark():
    index = tiny.save("hf", shard="100KB") / "model.safetensors.index.json"
    index.write_bytes(index.read_text().encode("utf-8-sig"))
    assert isologit.hf_to_native("hf", "native").report.passed


def test_null_for_a_default(made, family):
    keys = {
        "llama": ["hidden_act", "mlp_bias", "attention_bias", "tie_word_embeddings", "rope_parameters"],
        "gpt2": ["activation_function", "layer_norm_epsilon", "scale_attn_weights", "tie_word_embeddings"],
    }
    tiny.edit_json(shutil.copytree(made(family), "hf") + "/config.json", **dict.fromkeys(keys[family]))
    assert essence(isologit.hf_to_native("hf", "native")) == essence(made(family, "native"))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"head_dim": 16', '"head_dim": 16, "head_dim": 8', ["head_dim", "twice"]),
        ('"head_dim": 16', '"head_dim": 16.5', ["head_dim", "whole number"]),
        ('"head_dim": 16', '"head_dim": "16"', ["head_dim", "whole number"]),
        ('"head_dim": 16', '"head_dim": 16,', ["config.json", "line"]),
    ],
)
def test_what_is_ambiguous_is_named(cli, made, old, new, words):
    path = Path(shutil.copytree(made("llama"), "hf")) / "config.json"
    path.write_text(path.read_text().replace(old, new))
    cli("convert", "hf-to-native", "hf").refused(*words)


def test_paths_with_spaces_and_other_letters(cli, made):
    shutil.copytree(made("llama"), source := "mes modèles/[模型] 1")
    assert cli("convert", "hf-to-native", source + "/", "sortie é/native").code == 0
    assert cli("export", "onnx", "sortie é/native", "sortie é/模型 onnx", "--target", "cuda").code == 0
    assert cli("generate", "sortie é/模型 onnx", "hi").code == cli("verify", "sortie é/模型 onnx").code == 0


def test_a_file_named_in_place_of_its_folder(cli, made):
    for name in ("model.safetensors", "config.json"):
        assert essence(isologit.hf_to_native(made("llama") / name, name[:5])) == essence(made("llama", "native"))
    assert isologit.generate(made("llama", "onnx") / "model.onnx", "hi", 5) == isologit.generate(made("llama"), "hi", 5)
    for folder, name in (("hf", "hf"), ("native", "native")):
        shutil.copytree(made("llama", name), folder)
        shutil.copy(f"{folder}/model.safetensors", f"{folder}/epoch-3.safetensors")
        cli("export", "onnx", f"{folder}/epoch-3.safetensors").refused("epoch-3", "model.safetensors")
