"""What format version 1 wrote must open in every later release. Never regenerate these fixtures."""

import shutil
from pathlib import Path

import pytest
import tiny
from safetensors.torch import load_file

import isologit

STORED = Path(__file__).parent / "stored" / "v1"


@pytest.mark.parametrize("name", ["llama-native", "gpt2-native", "llama-onnx", "llama-onnx-int4"])
def test_version_1_opens(name):
    report = isologit.verify(STORED / name)
    assert report.passed and report.checked == "logits"


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_version_1_gives_the_logits_that_transformers_gave(family):
    saved = load_file(STORED / f"{family}-logits.safetensors")
    tiny.assert_close(isologit.load(STORED / f"{family}-native")(saved["input_ids"]), saved["logits"])


@pytest.mark.parametrize("name", ["llama-onnx", "llama-onnx-int4"])
def test_version_1_graphs_are_still_understood(name):
    assert isologit.verify(STORED / name, STORED / "llama-native").passed


@pytest.mark.parametrize("name", ["llama-native", "llama-onnx"])
def test_a_newer_version_is_refused(cli, name):
    tiny.edit_json(shutil.copytree(STORED / name, "newer") + "/isologit.json", format_version=2, remove=["config"])
    cli("verify", "newer").refused("upgrade")
    cli("generate", "newer", "hi").refused("upgrade")
