"""Loading, eager decoding and compiled decoding, beside transformers."""

import statistics
import time

import torch
from transformers import AutoModelForCausalLM

import isologit
from benchmarks import commands
from benchmarks.commands import built
from benchmarks.models import model_folder


def main() -> None:
    options = commands.parser(__doc__, ["135M", "gpt2"]).parse_args()
    for model in options.models:
        source = model_folder(model, options.work)
        native, program = options.work / f"{model}-native", options.work / f"{model}-program"
        built(commands.isologit("convert", "hf-to-native", source, native), native)
        loaders = {
            "from_pretrained": lambda source=source: AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32),
            "load, Hugging Face folder": lambda source=source: isologit.load(source),
            "load, native folder": lambda native=native: isologit.load(native),
        }
        times: dict[str, list[float]] = {name: [] for name in loaders}
        for _ in range(options.rounds + 1):
            for name, loader in loaders.items():
                start = time.perf_counter()
                with torch.no_grad():  # one token, so that weights that are only mapped are really read
                    loader()(torch.tensor([[1]]))
                times[name].append(time.perf_counter() - start)
        for name, samples in times.items():
            print(f"{model:6} {name:28} {statistics.median(samples[1:]):.3f} s to the first logits")
        artifacts = [native]
        if built(commands.isologit("export", "program", source, program, "--compile"), program):
            artifacts.append(program)
        for timing in isologit.bench(*artifacts, baseline=source, rounds=options.rounds):
            print(
                f"{model:6} {timing.provider:36} {timing.first_token_ms:6.0f} ms "
                f"{timing.tokens_per_s:6.1f} tokens/s ({timing.speedup:.2f}x)"
            )


if __name__ == "__main__":
    main()
