"""torch.export archives."""

import shutil
import subprocess
import sys

import pytest
import tiny
import torch
from tiny import TOKENS, assert_close

import isologit

ALONE = """
import sys, torch
sys.modules["isologit"] = sys.modules["transformers"] = None
from torch.export.passes import move_to_device_pass
model = torch.export.load(sys.argv[1]).module()
tokens, cache = torch.load("tokens.pt"), [torch.zeros(3, 2, 40, 16) for _ in range(4)]
mask, pieces = torch.ones(3, 40, dtype=torch.long), []
for slots in torch.arange(24).split([20, 3, 1]):
    pieces.append(model(tokens[:, slots], mask, slots, cache))
torch.save(torch.cat(pieces, 1), "logits.pt")
moved = move_to_device_pass(torch.export.load(sys.argv[1]), "meta").module()
assert moved(tokens.to("meta"), mask.to("meta"), torch.arange(24).to("meta"), [c.to("meta") for c in cache]).is_meta
"""


def test_it_runs_with_torch_alone_and_moves_between_devices(made):
    torch.save(tokens := TOKENS[[0, 1, 0]], "tokens.pt")
    subprocess.run([sys.executable, "-c", ALONE, made("llama", "program") / "model.pt2"], check=True)
    assert_close(torch.load("logits.pt"), tiny.upstream_logits(made("llama"), tokens))


@pytest.mark.parametrize(
    ("family", "precision"), [("gpt2", "bf16"), ("llama", "fp16"), ("qwen2", "fp32"), ("qwen3", "fp32")]
)
def test_other_precisions_and_relatives(made, family, precision):
    report = isologit.export_program(made(family), "program", precision=precision).report
    assert report.checked == "logits" and (report.loss is None) == (precision == "fp32")


def test_a_tied_matrix_is_stored_once_and_no_path_is(made):
    archive = (made("gpt2", "program") / "model.pt2").read_bytes()
    assert archive.count(tiny.weights(made("gpt2"))["transformer.wte.weight"].numpy().tobytes()) == 1
    assert isologit.__path__[0].encode() not in archive


def test_a_wrong_program_fails(made):
    assert (
        isologit.verify(made("gpt2", "program"), tiny.save("other", "gpt2", activation_function="gelu")).passed is False
    )


def test_a_strangers_program_is_not_run_without_trust(cli, made, monkeypatch):
    program = made("gpt2", "program")
    monkeypatch.setenv("XDG_CACHE_HOME", "another machine")
    cli("generate", program, "hi").refused("runs the code", "--trust")
    cli("verify", program).refused("--trust")
    assert cli("verify", program, "--trust").code == 0


@pytest.mark.skipif(not shutil.which("g++") and not shutil.which("clang++"), reason="needs a C++ compiler")
def test_compiled(family):
    """Inductor inlines up to eight RoPE frequencies and stores more as a constant, so the heads are wide."""
    source = tiny.save("hf", family, **({"head_dim": 32} if family == "llama" else {}))
    written = isologit.export_program(source, "program", compile=True)
    assert "AOTInductor" in written.report.provider
    assert isologit.generate(written, "hello", 40, speculate=False) == isologit.generate(source, "hello", 40)
