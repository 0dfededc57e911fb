"""Two real processes on gloo."""

from pathlib import Path

import pytest
import sharded_job
import tiny
import torch
from tiny import TOKENS, assert_close, torchrun

import isologit


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_load_sharded_train_save_import_and_export(made, family):
    isologit.native_to_dcp(made(family, "native"), "dcp")
    torch.save(TOKENS, "tokens.pt")
    done = torchrun(sharded_job.__file__, "dcp")
    assert done.returncode == 0, done.stderr[-4000:]

    alone = isologit.load(made(family))
    sharded_job.step(alone, TOKENS)
    settings = {"n_heads": 6, "rope_theta": 1e4, "rope_scaling": None, "norm_eps": 1e-5, "rope_pairs": "neighbours"}
    for name in ("fsdp", "tp"):
        for rank in range(2):
            assert_close(torch.load(f"{name}-{rank}.pt"), tiny.upstream_logits(made(family)))
        imported = isologit.import_checkpoint(f"{name}-trained", name, settings=settings)
        assert_close(tiny.PlainSession(isologit.export_onnx(imported, f"{name}-onnx"))(TOKENS), alone(TOKENS))


def test_our_own_dcp_needs_no_settings(made, family):
    imported = isologit.import_checkpoint(isologit.native_to_dcp(made(family, "native"), "dcp"), "native")
    assert_close(isologit.load(imported)(TOKENS), tiny.upstream_logits(made(family)))
    assert isologit.generate(imported, "hi", 5) == isologit.generate(made(family), "hi", 5)


def test_conversion_splits_its_shards_among_the_ranks(made):
    command = ["-m", "isologit", "convert", "hf-to-native", made("llama"), "native"]
    done = torchrun(*command)
    assert done.returncode == 0 and done.stdout.count("PASS") == 1, done.stderr[-4000:]
    assert len(list(Path("native").glob("model-*.safetensors"))) >= 2
    torch.testing.assert_close(tiny.weights("native"), tiny.weights(made("llama", "native")), rtol=0, atol=0)
    assert "already exists" in torchrun(*command).stderr
