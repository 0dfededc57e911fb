"""How far two sets of logits are apart, and how far rounding alone may take them."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from isologit.export.quantise.blocks import simulate
from isologit.export.target import BITS
from isologit.formats.dtypes import FLOATS, torch_dtype
from isologit.parity.report import Check
from isologit.runtime.streaming import Arithmetic

# Limits are multiples of the noise measured on the very model and tokens. docs/parity.md gives the evidence.
ERROR_MARGIN = 16.0
_HALF_ERROR_MARGIN, _HALF_KL_MARGIN, _QUANTISED_KL_MARGIN = 8.0, 10.0, 4.0
_FP32_STEP = 2.0**-23
_KL_FLOOR = 1e-9


@dataclass(frozen=True)
class Metrics:
    count: int = 0
    max_error: float = 0.0  # infinite if any logit is not finite
    max_logit: float = 0.0
    kl_sum: float = 0.0
    agreed: int = 0
    predicted: int = 0  # tokens whose successor is known
    surprise: float = 0.0
    reference_surprise: float = 0.0

    def __add__(self, other: "Metrics") -> "Metrics":
        ours, theirs = vars(self), vars(other)
        return Metrics(**{k: max(v, theirs[k]) if k.startswith("max") else v + theirs[k] for k, v in ours.items()})

    @property
    def kl(self) -> float:
        return max(self.kl_sum, 0.0) / self.count

    @property
    def top1(self) -> float:
        return self.agreed / self.count

    @property
    def perplexities(self) -> tuple[float, float]:
        ours, theirs = (
            math.exp(min(s / max(self.predicted, 1), 700)) for s in (self.surprise, self.reference_surprise)
        )
        return ours, theirs


def measure(expected: Tensor, actual: Tensor, successors: tuple[int, ...] = ()) -> Metrics:
    """Both are (tokens, vocabulary)."""
    if expected.shape != actual.shape or not (actual.isfinite().all() and expected.isfinite().all()):
        return Metrics(len(expected), max_error=math.inf, kl_sum=math.inf)
    total = Metrics()
    for start in range(0, len(expected), 8):  # in fp64, a few rows at a time
        a, b = expected[start : start + 8].double(), actual[start : start + 8].double()
        p, q = a.log_softmax(-1), b.log_softmax(-1)
        following = list(successors[start : start + len(a)])
        rows = range(len(following))
        total += Metrics(
            len(a),
            float((a - b).abs().max()),
            float(a.abs().max()),
            float((p.exp() * (p - q)).sum()),
            int((a.argmax(-1) == b.argmax(-1)).sum()),
            len(following),
            -float(q[rows, following].sum()),
            -float(p[rows, following].sum()),
        )
    return total


def noisy_arithmetic(precision: str, activations: str = "fp32", wide_head: int | None = None) -> Arithmetic:
    """Running the reference this way, beside fp32, shows what the precision's rounding alone does.

    `wide_head` is the number of rows in the head and the embedding, if they are to keep 8 bits.
    """

    def round_matrix(rows: Tensor, height: int) -> Tensor:
        return simulate(rows, 8 if height == wide_head else BITS[precision])

    if precision in BITS:
        round_input = partial(simulate, bits=8) if activations == "fp32" else None  # as the CPU kernels do
        return Arithmetic(torch_dtype(FLOATS[activations]), round_matrix, round_input)
    return Arithmetic(torch.float64 if precision == "fp32" else torch_dtype(FLOATS[precision]))


def noise_floor(measured: float, largest_value: float) -> float:
    """Two runs can agree by luck more closely than fp32 can promise."""
    return max(measured, _FP32_STEP * largest_value)


def gate(name: str, found: Metrics, noise: Metrics, precision: str, max_kl: float | None = None) -> Check:
    """A user's budget replaces the limits of a lossy precision, and adds to that of fp32."""
    floor = noise_floor(noise.max_error, noise.max_logit)
    error_limit, kl_limit = None, max_kl
    if precision == "fp32":
        error_limit = ERROR_MARGIN * floor
    elif max_kl is None and precision in FLOATS:
        error_limit, kl_limit = _HALF_ERROR_MARGIN * floor, max(_HALF_KL_MARGIN * noise.kl, _KL_FLOOR)
    elif max_kl is None:
        kl_limit = max(_QUANTISED_KL_MARGIN * noise.kl, _KL_FLOOR)
    finite = math.isfinite(found.max_error)
    limits = [
        (value, limit) for value, limit in ((found.max_error, error_limit), (found.kl, kl_limit)) if limit is not None
    ]
    measurable = all(math.isfinite(limit) for _, limit in limits)
    detail = "logits are not finite" if not finite else "" if measurable else f"the reference overflows in {precision}"
    passed = finite and measurable and all(value <= limit for value, limit in limits)
    return Check(name, passed, detail, found.max_error, error_limit, found.kl, kl_limit, found.top1)
