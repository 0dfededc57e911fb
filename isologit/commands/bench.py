"""`isologit bench`: artifacts take turns with transformers, and medians are reported."""

import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from isologit.commands.lineage import recorded_source
from isologit.convert.checkpoint import Checkpoint
from isologit.convert.source import open_checkpoint, read_checkpoint
from isologit.errors import InputError
from isologit.formats.dtypes import FP32, torch_dtype
from isologit.formats.hub import Source, locate
from isologit.parity.upstream_loader import load_transformers
from isologit.runtime.artifact import Artifact, open_artifact, open_runner
from isologit.runtime.decoding import Decoding
from isologit.runtime.modules import torch_device
from isologit.runtime.sampling import Sampling
from isologit.terminal import notice, progress

Stopwatch = Callable[[list[int], int], list[float]]
"""From a prompt and a count to the moment at which each new token arrived."""

_SETTLE_SECONDS = 0.05  # lets the last runtime's worker threads stop spinning


@dataclass(frozen=True)
class Timing:
    name: str
    provider: str
    first_token_ms: float
    tokens_per_s: float
    speedup: float | None  # of decoding, over transformers


def bench(
    *artifacts: Source,
    baseline: Source | None = None,
    device: str = "cpu",
    prompt_tokens: int = 256,
    new_tokens: int = 64,
    rounds: int = 5,
    trust: bool = False,
) -> list[Timing]:
    """Greedy decoding at batch 1, without speculation. The baseline defaults to the artifacts' own source."""
    if not artifacts or min(prompt_tokens, new_tokens - 1, rounds) < 1:
        raise InputError("Give at least one artifact, one prompt token, two new tokens and one round.")
    opened = [open_artifact(locate(artifact)) for artifact in artifacts]
    context = min(artifact.context_length for artifact in opened)
    if prompt_tokens + new_tokens > context:
        raise InputError(f"The model has {context} positions. Lower --prompt-tokens or --new-tokens to fit.")
    entrants: list[tuple[str, str, Stopwatch]] = []
    for name, artifact in zip(artifacts, opened, strict=True):
        decoding = Decoding(open_runner(artifact, device, trust), artifact.context_length)
        entrants.append((os.fspath(name), decoding.runner.provider, _stopwatch(decoding)))
    if source := _baseline(opened, baseline):
        entrants.insert(0, ("transformers", f"generate ({device})", _transformers_stopwatch(source, device)))

    prompt = (
        np.random.default_rng(0).integers(min(artifact.vocabulary for artifact in opened), size=prompt_tokens).tolist()
    )
    samples: list[list[tuple[float, float]]] = [[] for _ in entrants]
    with progress("Timing", (rounds + 1) * len(entrants)) as advance:
        for _ in range(rounds + 1):
            for own, (_, _, stopwatch) in zip(samples, entrants, strict=True):
                time.sleep(_SETTLE_SECONDS)
                start, arrivals = time.perf_counter(), stopwatch(prompt, new_tokens)
                own.append((1e3 * (arrivals[0] - start), (len(arrivals) - 1) / (arrivals[-1] - arrivals[0])))
                advance(1)
    medians = [[statistics.median(column) for column in zip(*own[1:], strict=True)] for own in samples]
    return [
        Timing(name, provider, first, rate, rate / medians[0][1] if source else None)
        for (name, provider, _), (first, rate) in zip(entrants, medians, strict=True)
    ]


def _stopwatch(decoding: Decoding) -> Stopwatch:
    return lambda prompt, count: [time.perf_counter() for _ in decoding.one(prompt, count, Sampling(), speculate=False)]


def _baseline(artifacts: Sequence[Artifact], named: Source | None) -> Checkpoint | None:
    if named is not None:
        if (source := open_checkpoint(named)).format != "hf":
            raise InputError(
                f"The baseline runs in transformers, and {named} is not a Hugging Face model. Name one that is."
            )
        return source
    for artifact in artifacts:
        found = read_checkpoint(artifact.location) if artifact.kind == "checkpoint" else None
        manifest = artifact.manifest
        for _ in range(2):  # an export, the native folder that it came from, and that one's original
            if manifest and not (found and found.format == "hf"):
                found = recorded_source(manifest)
                manifest = found.manifest if found else None
        if found and found.format == "hf":
            return found
    notice("No Hugging Face source was found, so there is no baseline. Name one with --baseline.")
    return None


class _Arrivals:
    """A streamer for transformers, which hands it the prompt and then each token."""

    def __init__(self) -> None:
        self.moments: list[float] = []

    def put(self, _: object) -> None:
        self.moments.append(time.perf_counter())

    def end(self) -> None:
        pass


def _transformers_stopwatch(source: Checkpoint, device: str) -> Stopwatch:
    place = torch_device(device)
    dtype = torch_dtype(FP32 if device == "cpu" else source.dtype)
    model = load_transformers(source.location.folder, dtype).to(place)
    model.generation_config.eos_token_id = None

    def run(prompt: list[int], count: int) -> list[float]:
        ids, arrivals = torch.tensor([prompt], device=place), _Arrivals()
        model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, streamer=arrivals
        )
        return arrivals.moments[1:]

    return run
