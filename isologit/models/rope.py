"""Rotary position embeddings in real arithmetic, turning adjacent channel pairs."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from isologit.models.config import RopeScaling


@dataclass(frozen=True)
class Rope:
    """Not a module and without buffers, so no cast of the model can round its angles."""

    head_dim: int
    theta: float
    scaling: RopeScaling | None = None
    frequencies: list[float] = field(default_factory=list, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        self.frequencies.extend(self._derive_frequencies().tolist())

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """cos and sin in fp32, each (*positions.shape, head_dim / 2)."""
        frequencies = torch.tensor(self.frequencies, dtype=torch.float32, device=positions.device)
        angles = positions.unsqueeze(-1).float() * frequencies
        return angles.cos() * self.amplitude(), angles.sin() * self.amplitude()

    def _derive_frequencies(self) -> Tensor:
        # In fp32, as models are trained: at position 100,000 the last bit is worth 0.01 radians.
        pairs = torch.arange(self.head_dim // 2, dtype=torch.float32, device="cpu")
        periods = self.theta ** (2 * pairs / self.head_dim)
        plain = 1 / periods
        match self.scaling:
            case None:
                return plain
            case RopeScaling("llama3", factor, int(context), low, high) if low and high:
                turns = context / (2 * math.pi / plain)
                kept = ((turns - low) / (high - low)).clamp(0, 1)
                return (1 - kept) * plain / factor + kept * plain
            case RopeScaling("yarn", factor, int(context)) as yarn:
                first, last = (self._pair_with(turns, context) for turns in (yarn.beta_fast or 32, yarn.beta_slow or 1))
                if yarn.truncate is not False:
                    first, last = math.floor(first), math.ceil(last)
                first, last = max(first, 0), min(last, self.head_dim - 1)
                kept = 1 - ((pairs - first) / (last - first or 0.001)).clamp(0, 1)
                return 1 / (factor * periods) * (1 - kept) + plain * kept
        return plain / self.scaling.factor

    def _pair_with(self, turns: float, context: int) -> float:
        """The channel pair that makes this many turns over the original context."""
        return self.head_dim * math.log(context / (turns * 2 * math.pi)) / (2 * math.log(self.theta))

    def amplitude(self) -> float:
        """YaRN also lengthens queries and keys."""
        yarn = self.scaling
        if yarn is None or yarn.rope_type != "yarn":
            return 1.0
        growth = 0.1 * math.log(max(yarn.factor, 1))
        if yarn.attention_factor is None and yarn.mscale and yarn.mscale_all_dim:
            return (1 + growth * yarn.mscale) / (1 + growth * yarn.mscale_all_dim)
        return yarn.attention_factor or 1 + growth


def spread(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """From (batch, length, pairs) to the (batch, 1, length, head_dim) factors that `rotate` takes."""
    return torch.stack((cos, cos), -1).flatten(-2).unsqueeze(1), torch.stack((-sin, sin), -1).flatten(-2).unsqueeze(1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    swapped = x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
    return torch.addcmul(x * cos, swapped, sin).type_as(x)
