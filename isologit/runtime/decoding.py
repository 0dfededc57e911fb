"""The generation loop, over any runner."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from isologit.errors import InputError
from isologit.formats.dtypes import Array
from isologit.runtime.lookup import Drafter
from isologit.runtime.runner import Runner
from isologit.runtime.sampling import Sampling

_PREFILL_CHUNK = 512  # bounds the logits and attention scores that a long prompt holds at once
_CAPACITY_STEP = 128  # similar requests then reuse one cache, and on CUDA one captured graph


@dataclass(frozen=True)
class Decoding:
    runner: Runner
    context_length: int
    stops: Collection[int] = ()
    vocabulary: int | None = None  # the tokenizer's; rows beyond it are never chosen

    def one(self, prompt: Sequence[int], count: int, sampling: Sampling, speculate: bool = True) -> Iterator[int]:
        """Drafts never change the result: each token is still chosen from the model's own logits."""
        self._start([prompt], count)
        random = np.random.default_rng(sampling.seed)
        drafter = Drafter(prompt) if speculate and self.runner.all_logits else None
        for start in range(0, len(prompt), _PREFILL_CHUNK):
            logits = self.runner.feed(np.array([prompt[start : start + _PREFILL_CHUNK]]), last_only=True)[0, -1:]
        draft: list[int] = []
        while True:
            for accepted, row in enumerate(logits):
                token = sampling.choose(row[: self.vocabulary], random)
                if token in self.stops:
                    return
                yield token
                if not (count := count - 1):
                    return
                if drafter:
                    drafter.append(token)
                if draft[accepted : accepted + 1] != [token]:
                    break
            if rejected := len(draft) - accepted:
                self.runner.rewind(rejected)
            draft = drafter.draft(count - 1) if drafter else []
            logits = self.runner.feed(np.array([[token, *draft]]))[0]

    def many(self, prompts: Sequence[Sequence[int]], count: int, sampling: Sampling) -> list[list[int]]:
        self._start(prompts, count)
        randoms = np.random.default_rng(sampling.seed).spawn(len(prompts))
        width = max(map(len, prompts))
        tokens: Array = np.array([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts])
        mask: Array | None = np.array([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        results: list[list[int]] = [[] for _ in prompts]
        running = set(range(len(prompts)))
        for _ in range(count):
            logits = self.runner.feed(tokens, mask, last_only=True)[:, -1, : self.vocabulary]
            tokens, mask = np.zeros((len(prompts), 1), np.int64), None
            for row in sorted(running):
                tokens[row] = token = sampling.choose(logits[row], randoms[row])
                if token in self.stops:
                    running.remove(row)
                else:
                    results[row].append(token)
            if not running:
                break
        return results

    def _start(self, prompts: Sequence[Sequence[int]], count: int) -> None:
        longest = max(map(len, prompts))
        if not all(prompts):
            raise InputError("A prompt is empty, and the model has no start token. Give it some text.")
        if longest > self.context_length:
            raise InputError(
                f"The prompt has {longest} tokens, and the model {self.context_length} positions. Shorten it."
            )
        if count < 1:
            raise InputError(f"--max-new-tokens is {count}. Give 1 or more.")
        if (needed := longest + count - 1) > self.context_length:
            raise InputError(
                f"{longest} prompt tokens and {count} new ones are more than the model's {self.context_length} "
                f"positions. Use --max-new-tokens {self.context_length - longest + 1} or less, or a shorter prompt."
            )
        self.runner.reset(len(prompts), min(needed + -needed % _CAPACITY_STEP, self.context_length))
