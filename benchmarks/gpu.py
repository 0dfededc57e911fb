"""Decoding at batch 1 on a GPU, on random weights. It runs the back ends that are present, and lists the others."""

import shutil
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import torch

import isologit
from benchmarks import commands
from benchmarks.commands import built, genai_builder
from benchmarks.models import model_folder
from isologit.runtime.sessions import require_cuda

BUDGET_SECONDS = 330  # no back end starts after this, so that the whole check fits in ten minutes


def bandwidth() -> float:
    """Bytes a second, reading one large buffer."""
    buffer = torch.ones(1 << 30, dtype=torch.float32, device="cuda")
    buffer.sum().item()
    start = time.perf_counter()
    for _ in range(20):
        total = buffer.sum()
    total.item()
    return 20 * buffer.nbytes / (time.perf_counter() - start)


def back_ends(source: Path, out: Path, device: str) -> dict[str, Callable[[], object]]:
    target, precision = ("cuda", "fp16") if device == "cuda" else ("cpu", "fp32")

    def needing_the_provider(build: Callable[[], object]) -> Callable[[], object]:
        return lambda: (require_cuda() if device == "cuda" else None, build())

    def peer() -> None:
        if not (find_spec("onnxruntime_genai") and built(genai_builder(source, out, precision, device), out)):
            raise isologit.InputError("the genai builder is not installed, or failed")

    return {
        "isologit onnx": needing_the_provider(lambda: isologit.export_onnx(source, out, target=target, verify=False)),
        "genai builder": needing_the_provider(peer),
        "isologit compiled": lambda: isologit.export_program(
            source, out, precision="bf16" if device == "cuda" else "fp32", compile=True, verify=False
        ),
    }


def main() -> None:
    parser = commands.parser(__doc__, ["1B", "8B"])
    parser.add_argument("--device", default="cuda", help="cpu tries out this script")
    options, start = parser.parse_args(), time.monotonic()
    if options.device == "cuda" and not torch.cuda.is_available():
        print("skipped: every back end (torch has no CUDA device)")
        return
    limit, out = bandwidth() if options.device == "cuda" else None, options.work / "out"
    for name in back_ends(Path(), out, options.device):  # the main back end first, on every model
        for model in options.models:
            source = model_folder(model, options.work)
            try:
                if time.monotonic() - start > BUDGET_SECONDS:
                    raise isologit.InputError("out of time; run it alone with --models")
                back_ends(source, out, options.device)[name]()
                base, ours = isologit.bench(out, baseline=source, device=options.device, rounds=options.rounds)
            except isologit.InputError as error:
                print(f"skipped: {name} on {model} ({error})")
                continue
            finally:
                shutil.rmtree(out, ignore_errors=True)
            found = isologit.inspect(source)
            unread = (
                0
                if "lm_head.weight" not in found.mapping
                else 2 * isologit.load(source, device="meta").tok_embeddings.weight.numel()
            )
            share = (
                f", {ours.tokens_per_s * (found.bytes_needed['stored'] - unread) / limit:.0%} of {limit / 1e9:.0f} GB/s"
                if limit
                else ""
            )
            print(
                f"{model:3} {name:18} {ours.tokens_per_s:7.1f} tokens/s, "
                f"{ours.speedup:.2f}x transformers' {base.tokens_per_s:.1f}{share}",
                flush=True,
            )


if __name__ == "__main__":
    main()
