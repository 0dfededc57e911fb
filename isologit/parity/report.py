"""The outcome of a verification, as data. This file does not import torch."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from isologit.errors import IsologitError


@dataclass
class Check:
    name: str
    passed: bool
    detail: str = ""
    max_error: float | None = None
    max_error_limit: float | None = None
    kl: float | None = None
    kl_limit: float | None = None
    top1: float | None = None


@dataclass
class LayerError:
    """A module's largest error when it is given the reference's own input."""

    module: str
    error: float
    noise: float


@dataclass
class Loss:
    """What a lower precision costs, on text that the model was not calibrated on."""

    precision: str
    tokens: int
    kl: float
    top1: float
    perplexity: float
    reference_perplexity: float


@dataclass
class Report:
    artifact: str
    reference: str = ""
    checked: str = "none"  # logits, weights or none
    provider: str | None = None
    checks: list[Check] = field(default_factory=list)
    first_divergence: str | None = None
    diagnosis: str | None = None
    layers: list[LayerError] = field(default_factory=list)
    loss: Loss | None = None
    fp16_headroom: float | None = None  # 65,504 over the largest activation
    perplexity: float | None = None  # given where there are no logits to compare with
    size_bytes: int | None = None
    notes: list[str] = field(default_factory=list)
    probe: dict[str, Any] = field(default_factory=dict, repr=False)  # goes into the manifest

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    def to_json(self) -> dict[str, Any]:
        content: dict[str, Any] = _finite({"passed": self.passed if self.checks else None, **asdict(self)})
        del content["probe"]
        return content

    def __str__(self) -> str:
        from isologit.parity.render import as_text

        return as_text(self)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class ParityError(IsologitError):
    """An output failed verification, and so was not written."""

    def __init__(self, report: Report) -> None:
        super().__init__(str(report))
        self.report = report

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.report,)
