"""The smallest mix of 4 bits, 8 bits and floats whose measured KL is within a budget."""

from bisect import bisect_left
from collections.abc import Callable, Mapping

Bits = dict[str, int]
"""A matrix that is absent stays a float."""

_KL_SHARE = {4: 1.0, 8: 1 / 256, None: 0.0}  # four more bits divide the error by 16


def upgrades(
    costs: Mapping[str, float], sizes: Mapping[str, int], float_bits: int, floor: int
) -> list[tuple[str, int | None]]:
    """Every step up from `floor` bits, best first by the KL that it saves for each byte that it adds."""
    steps: list[tuple[float, str, int | None]] = []
    for name, cost in costs.items():
        for old, new in ((4, 8), (8, None))[floor // 8 :]:
            saved = (cost + 1e-30) * (_KL_SHARE[old] - _KL_SHARE[new])
            steps.append((saved / (sizes[name] * ((new or float_bits) - old)), name, new))
    return [(name, new) for _, name, new in sorted(steps, key=lambda step: -step[0])]


def after(names: Mapping[str, object], floor: int, steps: list[tuple[str, int | None]]) -> Bits:
    return {name: bits for name, bits in (dict.fromkeys(names, floor) | dict(steps)).items() if bits}


def fewest_steps(low: int, high: int, fits: Callable[[int], bool]) -> int:
    """Bisect above `low`. The result was itself seen to fit, or is `high`, which is not tried."""
    return bisect_left(range(high), True, low + 1, key=fits) if low + 1 < high else high
