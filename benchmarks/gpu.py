"""Decoding at batch 1 on a GPU, on random weights. It runs the back ends that are present, and lists the others."""

import multiprocessing
import shutil
import time
from importlib.util import find_spec
from pathlib import Path

import torch

import isologit
from benchmarks import commands
from benchmarks.commands import built, genai_builder
from benchmarks.models import model_folder
from isologit.runtime.sessions import require_cuda

BACK_ENDS = ("isologit onnx", "genai builder", "isologit compiled")


def bandwidth() -> float:
    """Bytes a second, reading one large buffer."""
    buffer = torch.ones(1 << 30, dtype=torch.float32, device="cuda")
    buffer.sum().item()
    start = time.perf_counter()
    for _ in range(20):
        total = buffer.sum()
    total.item()
    return 20 * buffer.nbytes / (time.perf_counter() - start)


def bytes_per_token(source: Path) -> int:
    """In half precision. Of an embedding that is not also the head, a step reads only one row."""
    model = isologit.load(source, device="meta")
    unread = 0 if model.config.tie_embeddings else model.get_submodule(model.EMBEDDING).weight.numel()
    return 2 * (sum(parameter.numel() for parameter in model.parameters()) - unread)


def build(back_end: str, source: Path, out: Path, device: str) -> None:
    on_gpu = device == "cuda"
    if back_end == "isologit compiled":
        isologit.export_program(source, out, precision="bf16" if on_gpu else "fp32", compile=True, verify=False)
        return
    if on_gpu:
        require_cuda()
    if back_end == "isologit onnx":
        isologit.export_onnx(source, out, target=device, verify=False)
        return
    command = genai_builder(source, out, "fp16" if on_gpu else "fp32", device)
    if not (find_spec("onnxruntime_genai") and built(command, out)):
        raise isologit.InputError("the genai builder is not installed, or failed")


def time_one(back_end: str, model: str, work: Path, device: str, rounds: int) -> None:
    source = model_folder(model, work)
    try:
        build(back_end, source, work / "gpu" / "out", device)
        base, ours = isologit.bench(work / "gpu" / "out", baseline=source, device=device, rounds=rounds)
    except isologit.InputError as error:
        print(f"skipped: {back_end} on {model} ({error})", flush=True)
        return
    line = f"{model:4} {back_end:18} {ours.tokens_per_s:7.1f} tokens/s"
    line += f", {ours.speedup:.2f}x transformers' {base.tokens_per_s:.1f}"
    if device == "cuda":
        limit = bandwidth()
        line += f", {ours.tokens_per_s * bytes_per_token(source) / limit:.0%} of {limit / 1e9:.0f} GB/s"
    print(line, flush=True)


def main() -> None:
    parser = commands.parser(__doc__, ["1B", "8B"])
    parser.add_argument("--device", default="cuda", help="cpu tries out this script")
    parser.add_argument("--seconds", type=int, default=420, help="whatever has not finished by then is skipped")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        print("skipped: every back end (torch has no CUDA device)")
        return
    deadline, crashed = time.monotonic() + options.seconds, False
    for back_end in BACK_ENDS:  # the main one first, on every model
        for model in options.models:
            # In a process of its own, which frees the GPU after it and can be stopped.
            arguments = (back_end, model, options.work, options.device, options.rounds)
            job = multiprocessing.get_context("spawn").Process(target=time_one, args=arguments)
            job.start()
            job.join(max(deadline - time.monotonic(), 0))
            if job.is_alive():
                job.kill()
                job.join()
                print(f"skipped: {back_end} on {model} (out of time; raise --seconds)", flush=True)
            else:
                crashed |= job.exitcode != 0
            shutil.rmtree(options.work / "gpu", ignore_errors=True)
    raise SystemExit(int(crashed))


if __name__ == "__main__":
    main()
