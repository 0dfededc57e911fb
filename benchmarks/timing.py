"""Timing by turns, and onnxruntime-genai's loop."""

import json
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from isologit.runtime.sessions import core_count

Stream = Callable[[list[int], int], Iterator[object]]
"""From a prompt and a count to one item for each new token."""


def genai_stream(folder: Path) -> Stream:
    import onnxruntime_genai as genai

    config = genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": core_count()}}}}))
    model = genai.Model(config)

    def stream(prompt: list[int], count: int) -> Iterator[object]:
        settings = genai.GeneratorParams(model)
        settings.set_search_options(max_length=len(prompt) + count, min_length=len(prompt) + count, do_sample=False)
        generator = genai.Generator(model, settings)
        generator.append_tokens(prompt)
        for _ in range(count):
            yield generator.generate_next_token()

    return stream


def race(streams: Mapping[str, Stream], prompt: list[int], count: int, rounds: int) -> None:
    """Print medians, and the median of each round's ratio to the first entrant. A warm-up round is dropped."""

    def lap(stream: Stream) -> tuple[float, float]:
        time.sleep(0.05)  # lets the last runtime's threads stop spinning
        start, arrivals = time.perf_counter(), [time.perf_counter() for _ in stream(prompt, count)]
        return 1e3 * (arrivals[0] - start), (len(arrivals) - 1) / (arrivals[-1] - arrivals[0])

    laps = [{name: lap(stream) for name, stream in streams.items()} for _ in range(rounds + 1)][1:]
    base = next(iter(streams))
    for name in streams:
        figures = [(*each[name], each[base][0] / each[name][0], each[name][1] / each[base][1]) for each in laps]
        first, rate, sooner, faster = (statistics.median(column) for column in zip(*figures, strict=True))
        print(
            f"  {name:34} first token {first:6.1f} ms ({sooner:.2f}x)  {rate:6.1f} tokens/s ({faster:.2f}x)", flush=True
        )
