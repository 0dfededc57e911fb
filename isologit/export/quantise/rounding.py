"""Choosing a matrix's integers and scales: by plain rounding, or with error feedback (GPTQ)."""

import torch
from torch import Tensor

from isologit.export.quantise.blocks import full_range_scales, in_blocks, nearest_levels

_DAMPING = 0.08  # a short sample's smallest directions are mostly noise
_PANEL = 64
_RANGES = (1.05, 1.0, 0.95, 0.9, 0.85)


def round_plainly(rows: Tensor, bits: int, block: int, scale_type: torch.dtype) -> tuple[Tensor, Tensor]:
    """Levels (rows, blocks, block) and scales (rows, blocks, 1)."""
    blocks = in_blocks(rows, block)
    scales = full_range_scales(blocks, bits).to(scale_type).float()
    return nearest_levels(blocks, scales, bits), scales


class Feedback:
    """Rounds one input channel at a time, and moves the channels still to come so that they cancel its error.

    Channels go in order of importance while blocks stay where they are, so the result needs no `g_idx`.
    """

    def __init__(self, moments: Tensor) -> None:
        """`moments` is the summed outer product of the matrix's inputs."""
        self.moments = moments.clone()
        diagonal = self.moments.diagonal()
        diagonal += _DAMPING * diagonal.mean() + 1e-20
        self.order = diagonal.argsort(descending=True, stable=True)
        backwards = self.order.flip(0)
        self._factor = torch.linalg.cholesky(self.moments[backwards][:, backwards])
        upper = self._factor.flip(0, 1)  # moments, in order, is upper @ upper.T
        # The first sweep passes errors forward only. The second revisits each channel, given all the others.
        shares = (upper, self.moments[self.order][:, self.order])
        self.carries = [(each / each.diagonal()).T.contiguous().fill_diagonal_(0) for each in shares]

    def solve(self, right: Tensor) -> Tensor:
        """moments^-1 @ right."""
        backwards = self.order.flip(0)
        return torch.empty_like(right).index_copy_(0, backwards, torch.cholesky_solve(right[backwards], self._factor))

    def round(self, rows: Tensor, bits: int, block: int, scale_type: torch.dtype) -> tuple[Tensor, Tensor]:
        scales = self._search_scales(in_blocks(rows, block), bits)
        wanted = rows.T[self.order].contiguous()
        ordered = None
        for carry in self.carries:
            steps = scales.squeeze(-1).T[self.order // block]
            errors = torch.zeros_like(wanted) if ordered is None else wanted - ordered * steps
            ordered = _sweep(wanted, errors, carry, steps, bits)
            levels = in_blocks(torch.empty_like(ordered).index_copy_(0, self.order, ordered).T, block)
            scales = self._refit_scales(rows, levels, scales)
        return levels, scales.to(scale_type).float()

    def _search_scales(self, blocks: Tensor, bits: int) -> Tensor:
        """Clipping a block's largest weight can pay for finer steps."""
        full = best = full_range_scales(blocks, bits)
        least = torch.full_like(full, torch.inf)
        importance = in_blocks(self.moments.diagonal(), blocks.shape[-1])
        for share in _RANGES if bits == 4 else ():
            scales = full * share
            misses = nearest_levels(blocks, scales, bits).mul_(scales).sub_(blocks)
            error = misses.square_().mul_(importance).sum(-1, keepdim=True)
            best, least = torch.where(error < least, scales, best), torch.minimum(error, least)
        return best

    def _refit_scales(self, rows: Tensor, levels: Tensor, scales: Tensor) -> Tensor:
        """With the integers fixed, move each block's scale in turn to where it does the least harm."""
        block, width = levels.shape[-1], rows.shape[1]
        errors, scales = rows - (levels * scales).flatten(1)[:, :width], scales.clone()
        for index, first in enumerate(range(0, width, block)):
            span = slice(first, first + block)
            own = levels[:, index, : min(block, width - first)]
            slope = ((errors @ self.moments[:, span]) * own).sum(1, keepdim=True)
            change = slope / ((own @ self.moments[span, span]) * own).sum(1, keepdim=True).clamp(min=1e-30)
            scales[:, index] += change
            errors[:, span] -= change * own
        return scales


def _sweep(wanted: Tensor, errors: Tensor, carry: Tensor, steps: Tensor, bits: int) -> Tensor:
    """Round each channel in turn, aiming at its weights plus its share of the others' errors. All are (in, out)."""
    levels, inverses = torch.empty_like(wanted), steps.reciprocal().nan_to_num_(posinf=0.0, neginf=0.0)
    low, high = -(1 << bits - 1), (1 << bits - 1) - 1
    for first in range(0, len(wanted), _PANEL):
        panel = slice(first, first + _PANEL)
        near, recent = carry[panel, panel].contiguous(), errors[panel].T
        aims = torch.addmm(wanted[panel], carry[panel], errors).addmm_(near, errors[panel], alpha=-1)
        for n, (aim, shares) in enumerate(zip(aims, near, strict=True), first):
            level = torch.mul(aim.addmv_(recent, shares), inverses[n], out=levels[n]).round_().clamp_(low, high)
            torch.addcmul(wanted[n], level, steps[n], value=-1, out=errors[n])
    return levels
