"""What only a GPU can show. Seeded random weights, so no network is needed."""

from pathlib import Path

import onnx
import pytest
import tiny
import torch

import isologit
from isologit.export.cuda_rules import KERNELS
from isologit.runtime.sampling import Sampling
from isologit.runtime.sessions import CUDA, require_cuda

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no CUDA device")]
EXPORTS = [
    *({"target": "cuda", "precision": precision} for precision in ("fp16", "bf16", "fp32", "int8", "int4")),
    {"target": "cuda", "precision": "int4", "activations": "bf16", "logits": "last"},
    {"target": "portable", "precision": "fp16"},
]


@pytest.fixture
def cuda_provider():
    try:
        require_cuda()
    except isologit.InputError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("family", tiny.SHAPES)
def test_the_reference_modules(made, family):
    assert isologit.verify(made(family, "native"), device="cuda").passed


@pytest.mark.parametrize("options", EXPORTS, ids=str)
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3"])
def test_onnx_exports(made, cuda_provider, family, options):
    report = isologit.verify(made(family, "onnx", **options), device="cuda")
    assert report.passed and report.provider == CUDA, str(report)


def test_a_tied_head_in_two_bands(made, cuda_provider):
    Path("sample.txt").write_text("abc" * 1000)
    written = isologit.export_onnx(made("gpt2"), "onnx", target="cuda", precision="int4", calibration="sample.txt")
    assert isologit.verify(written, device="cuda").passed


def test_replayed_steps_follow_their_inputs_across_prompts_and_cache_sizes(made, cuda_provider):
    runner = isologit.Generator(made("llama", "onnx", target="cuda"), "cuda").decoding.runner
    assert runner.replays
    for tokens, capacity in ((tiny.TOKENS[:1], 32), (tiny.TOKENS[1:], 32), (tiny.TOKENS, 64)):
        runner.reset(len(tokens), capacity)
        steps = [torch.tensor(runner.feed(piece.numpy())) for piece in tokens.split([8] + [1] * 16, 1)]
        assert (torch.cat(steps, 1) - tiny.upstream_logits(made("llama"), tokens)).abs().max() < 0.05


def test_the_kernel_table_is_the_providers(cuda_provider):
    from onnxruntime.capi._pybind_state import get_all_opkernel_def

    registered = {
        (kernel.op_name, name)
        for kernel in get_all_opkernel_def()
        if kernel.provider == CUDA and (kernel.domain or kernel.version_range[0] <= 23 <= kernel.version_range[1])
        for names in kernel.type_constraints.values()
        for name in names
    }
    claimed = {
        (op, f"tensor({onnx.TensorProto.DataType.Name(kind).lower()})")
        for op, kinds in KERNELS.items()
        for kind in kinds
    }
    assert claimed - registered == set()


@pytest.mark.parametrize("compiled", [False, True])
def test_programs(made, compiled):
    program = isologit.export_program(made("llama"), "program", compile=compiled)
    assert isologit.verify(program, device="cuda").passed
    on_gpu, on_cpu = isologit.Generator(program, "cuda"), isologit.Generator(made("llama"))
    for prompt in ([1, 2, 3], [9]):
        assert list(on_gpu.decoding.one(prompt, 30, Sampling(), False)) == list(
            on_cpu.decoding.one(prompt, 30, Sampling())
        )
