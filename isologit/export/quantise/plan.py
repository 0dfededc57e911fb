"""Quantised exports, from a checkpoint to a written graph."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch

from isologit.convert.checkpoint import Checkpoint
from isologit.export.capture import WEIGHT, capture
from isologit.export.data_file import DataFile
from isologit.export.fuse import fuse
from isologit.export.lower import write_graph
from isologit.export.names import bands, named_rows
from isologit.export.quantise import budget
from isologit.export.quantise.blocks import QuantisedMatrix
from isologit.export.quantise.calibrate import calibrate
from isologit.export.quantise.own_text import rows_of, sample_text
from isologit.export.quantise.rotation import EMBEDDING_MIX, HEAD_MIX, export_module, loud_channels, rotated
from isologit.export.quantise.sensitivity import sensitivities
from isologit.export.quantise.spool import Spool
from isologit.export.target import BITS, Target
from isologit.formats.dtypes import BF16, FP16
from isologit.terminal import progress

Matrices = Mapping[str, QuantisedMatrix]
_KEPT_AS_FLOATS = (f"{HEAD_MIX}.weight", f"{EMBEDDING_MIX}.weight")  # small, and every logit passes through them
_SECOND_START = 0.75
_COMMON_SHARE = 0.9  # of the calibration text lies in the first band of the head


@dataclass(frozen=True)
class Recipe:
    calibrated: bool
    rotated: bool
    text: list[int] | None  # the user's calibration tokens
    vocabulary: int  # the rows that may be sampled


class Quantiser:
    def __init__(self, source: Checkpoint, target: Target, recipe: Recipe, graph: Path, scratch: Path) -> None:
        self.source, self.target, self.recipe, self.graph = source, target, recipe, graph
        self.checkpoint = rotated(source) if recipe.rotated else source
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.spool = Spool(scratch / "spool", BF16 if target.activations == "bf16" else FP16, self.device)
        self.ops = fuse(capture(export_module(self.checkpoint)), runtime_operators=True)
        names = [
            source.architecture.embedding,
            *(op.inputs[1].removeprefix(WEIGHT) for op in self.ops if op.kind == "linear"),
        ]
        self.floor = BITS.get(target.precision, 4)
        self.head = self._head_bands()
        names = [name for name in names if name not in (*_KEPT_AS_FLOATS, self.checkpoint.head)]
        self.matrices = {name: named_rows(name, self.checkpoint.tensors) for name in (*names, *self.head)}
        self.fused_attention = False
        self.bits: budget.Bits = {}

    @cached_property
    def tokens(self) -> torch.Tensor:
        if self.recipe.text is not None:
            return rows_of(self.recipe.text, self.source.config.context_length)
        return sample_text(self.source, self.recipe.vocabulary, self.spool.path.parent, self.device)

    def _head_bands(self) -> list[str]:
        """Tokenizers number common tokens first, so the head's first rows do most of its work and deserve more bits."""
        head, rows = self.checkpoint.head, self.source.config.vocab_size
        if not self.recipe.calibrated or self.floor == 8:
            return [head]
        cut = 64 * (1 + int(self.tokens[:, 1:].float().quantile(_COMMON_SHARE)) // 64)
        return bands(head, cut, rows) if cut <= 0.75 * rows else [head]

    def quantise(self, bits: budget.Bits, calibrated: bool) -> Matrices:
        if calibrated:
            return calibrate(self.checkpoint, bits, self.tokens, self.spool)
        done = {}
        with progress("Quantising", sum(self.matrices[name].size for name in bits)) as advance:
            for name, width in bits.items():
                done[name] = self.spool.quantise(name, self.matrices[name], width)
                advance(self.matrices[name].size)
        return done

    def write(self, quantised: Matrices) -> None:
        tensors = self.checkpoint.cast(self.target.dtype).tensors
        with DataFile(self.graph.with_name(f"{self.graph.name}_data")) as data:
            self.fused_attention = write_graph(
                self.graph, self.ops, self.checkpoint.config, self.target, data, tensors, quantised
            )
        self.bits = {name: matrix.bits for name, matrix in quantised.items()}

    def write_default(self) -> None:
        bits = dict.fromkeys(self.matrices, self.floor)
        # Nothing comes after the head to repair its error, and a loud channel multiplies it.
        if self.recipe.calibrated or loud_channels(self.source) is not None:
            bits[self.head[0]] = 8
        self.write(self.quantise(bits, self.recipe.calibrated))

    def write_within(self, max_kl: float, measure: Callable[[], float]) -> None:
        """`measure` gives the KL of the graph as it is on disk. If nothing fits, the all-float graph is left there."""
        base = self.quantise(dict.fromkeys(self.matrices, self.floor), self.recipe.calibrated)
        self.write(base)
        if (kl := measure()) <= max_kl:
            return
        eight = self.quantise(dict.fromkeys(self.matrices, 8), calibrated=False)
        measured = self.head if self.floor == 4 else []  # calibration helps the head less than it helps the rest
        costs = sensitivities(
            self.checkpoint, [n for n in self.matrices if n not in measured], self.tokens, self.device
        )
        shares = {}
        for band in measured:
            self.write({**base, band: eight[band]})
            shares[band] = max(1 - measure() / kl, 0.01)
        whole = sum(costs.values()) / max(1 - sum(shares.values()), 0.01)
        costs |= {band: share * whole for band, share in shares.items()}
        sizes = {name: matrix.size for name, matrix in self.matrices.items()}
        steps = budget.upgrades(costs, sizes, 8 * self.target.dtype.itemsize, self.floor)

        def mix(count: int, calibrated: Matrices) -> Matrices:
            bits = budget.after(self.matrices, self.floor, steps[:count])
            return {
                name: calibrated[name] if calibrated[name].bits == width else eight[name]
                for name, width in bits.items()
            }

        def fits(calibrated: Matrices, count: int) -> bool:
            self.write(mix(count, calibrated))
            return measure() <= max_kl

        count = budget.fewest_steps(0, len(steps), partial(fits, base))
        if self.recipe.calibrated and 4 in budget.after(self.matrices, self.floor, steps[:count]).values():
            # Matrices were fitted to repair errors that the upgrades have removed. Fit them again, near the answer.
            start = int(_SECOND_START * count)
            again = {**eight, **self.quantise(budget.after(self.matrices, self.floor, steps[:start]), calibrated=True)}
            if (fewer := budget.fewest_steps(start - 1, count, partial(fits, again))) < count:
                base, count = again, fewer
        self.write(mix(count, base))
