"""Checkpoints that Meta's and torchtitan's own code wrote, against logits from that code's forward pass."""

import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

import isologit

WRITERS = Path(__file__).with_name("writers")


def imported(source, out="native", **settings):
    report = isologit.import_checkpoint(source, out, settings=settings, against="saved.safetensors").report
    saved = load_file("saved.safetensors")
    logits = isologit.load(out)(saved["input_ids"].reshape(1, -1))
    tiny.assert_close(logits.reshape(saved["logits"].shape), saved["logits"])
    return report


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torchtitan 0.4 does not import")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama3", {"n_heads": 16, "rope_theta": 5e5, "rope_scaling": "llama3:8", "norm_eps": 1e-5}),
        ("qwen3", {"rope_theta": 1e6, "rope_scaling": "none", "norm_eps": 1e-6, "rope_pairs": "halves"}),
    ],
)
def test_torchtitan(cli, family, settings):
    subprocess.run([sys.executable, WRITERS / "with_torchtitan.py", family], check=True)
    step = "checkpoint/step-1"
    cli("convert", "import", step).refused(*(f"--set {key}=" for key in settings))
    mapping = isologit.inspect(step).mapping
    assert mapping["layers.1.attention.qkv_linear.wqkv.weight"] == [f"layers.1.attention.w{x}.weight" for x in "qkv"]
    assert not imported(step, **settings).notes
    assert isologit.load("native").config.tie_embeddings == (family == "qwen3")
    assert isologit.native_to_hf("native", "hf").report.checked == "logits"


def test_meta_on_two_ranks():
    done = tiny.torchrun(WRITERS / "with_meta.py")
    assert done.returncode == 0, done.stderr
    assert not imported("meta", rope_scaling="llama3:8").notes
    with pytest.raises(isologit.ParityError):
        imported("meta", "wrong", rope_scaling="llama3:32")

    # A few tokens in half precision cannot tell the factors apart, and the report must not claim that they do.
    saved = load_file("saved.safetensors")
    save_file(
        {"input_ids": saved["input_ids"][:, :8], "logits": saved["logits"][:, :8].bfloat16()}, "short.safetensors"
    )
    assert "RoPE scaling is not proved" in str(isologit.verify("native", "short.safetensors"))
