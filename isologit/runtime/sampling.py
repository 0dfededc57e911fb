"""Choosing the next token from logits."""

import math
from dataclasses import dataclass

import numpy as np

from isologit.errors import InputError
from isologit.formats.dtypes import Array


@dataclass(frozen=True)
class Sampling:
    """Greedy unless one of the first three is given."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, value, valid, wanted in (
            ("temperature", self.temperature, 0 <= (self.temperature or 0) < math.inf, "0 or more"),
            ("top-k", self.top_k, (self.top_k or 0) >= 1, "1 or more"),
            ("top-p", self.top_p, 0 < (self.top_p or 0) <= 1, "above 0 and at most 1"),
            ("seed", self.seed, (self.seed or 0) >= 0, "0 or more"),
        ):
            if value is not None and not valid:
                raise InputError(f"The {name} is {value}. Give {wanted}.")

    @property
    def greedy(self) -> bool:
        return self.temperature == 0 or (self.temperature, self.top_k, self.top_p) == (None, None, None)

    def choose(self, logits: Array, random: np.random.Generator) -> int:
        best = int(logits.argmax())  # a NaN counts as the largest
        if not math.isfinite(logits[best]):
            raise InputError(
                "The model gave a logit that is not finite. Run `isologit verify` on it to find the cause."
            )
        if self.greedy:
            return best
        ids = np.arange(len(logits))
        if self.top_k and self.top_k < len(logits):
            ids = np.sort(np.argpartition(logits, -self.top_k)[-self.top_k :])
        weights = np.exp((logits[ids] - logits[best]).astype(np.float64) / (self.temperature or 1))
        if self.top_p and self.top_p < 1:
            total = weights.sum()
            # Tokens this unlikely cannot reach the nucleus even all together, so they need no sorting.
            likely = np.flatnonzero(weights >= (1 - self.top_p) * total / len(weights))
            order = likely[np.argsort(-weights[likely], kind="stable")]
            nucleus = order[: np.searchsorted(weights[order].cumsum(), self.top_p * total) + 1]
            ids, weights = ids[nucleus], weights[nucleus]
        cumulative = weights.cumsum()
        return int(ids[np.searchsorted(cumulative, random.random() * cumulative[-1], side="right")])
