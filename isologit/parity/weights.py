"""Stored weights against the source's. Logits cannot see a bad row that the probe never uses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from isologit.convert.table import fold_layers
from isologit.export.names import ROPE_TABLES
from isologit.formats.dtypes import FP32, Array
from isologit.formats.lazy import LazyTensor, Tensors, concatenate, differing_rows
from isologit.parity.report import Check

# Of a row's length. Calibrated int4 moves rows by up to a third; a lost or misplaced row is off by 1 or more.
_ROW_ERROR = {4: 0.7, 8: 0.1}


@dataclass(frozen=True)
class Stored:
    tensor: LazyTensor
    bits: int | None = None  # if it was quantised
    bands: Sequence["Stored"] = ()  # if runs of its rows are stored in different ways

    @staticmethod
    def of_bands(bands: Sequence["Stored"]) -> "Stored":
        return Stored(concatenate([band.tensor for band in bands]), max(band.bits or 0 for band in bands), bands)


def bad_rows(name: str, stored: Stored, expected: LazyTensor, computed: bool = False) -> Iterator[int]:
    """Each value must be the expected one, rounded to the stored type. A `computed` one may be off by its last bit."""
    tensor = stored.tensor
    if tensor.shape != expected.shape:
        yield 0
    elif stored.bands:
        start = 0
        for band in stored.bands:
            stop = start + band.tensor.shape[0]
            yield from (start + row for row in bad_rows(name, band, expected.rows(start, stop), computed))
            start = stop
    elif stored.bits or computed or name in ROPE_TABLES:
        for start, stop in expected.spans():
            actual, wanted = (
                side.read(start, stop).astype(FP32).reshape(stop - start, -1) for side in (tensor, expected)
            )
            yield from (start + np.flatnonzero(~_close(name, stored, actual, wanted, start))).tolist()
    else:
        with np.errstate(over="ignore"):
            yield from differing_rows(
                tensor, expected.map(lambda rows: rows.astype(tensor.dtype, copy=False), tensor.dtype)
            )


def _close(name: str, stored: Stored, actual: Array, wanted: Array, start: int) -> Array:
    if stored.bits:
        lengths = np.linalg.norm(wanted, axis=1)
        allowed = _ROW_ERROR[stored.bits] * np.maximum(lengths, 0.1 * np.median(lengths)) + 1e-6
        return np.asarray(np.linalg.norm(actual - wanted, axis=1) <= allowed)
    kind = ml_dtypes.finfo(stored.tensor.dtype)
    allowed = float(kind.eps) * np.abs(wanted) + float(kind.smallest_subnormal) + 1e-5 * np.abs(wanted).max()
    if name in ROPE_TABLES:  # the last bit of a frequency turns the angle in proportion to the position
        allowed = allowed + 2.5e-7 * np.arange(start, start + len(wanted))[:, None]
    return np.asarray((np.abs(actual - wanted) <= allowed).all(1))


def matches(name: str, stored: Stored, expected: LazyTensor, computed: bool = False) -> bool:
    return next(bad_rows(name, stored, expected, computed), None) is None


def check_weights(stored: dict[str, Stored], expected: Tensors, computed: bool) -> tuple[Check, list[str]]:
    """The check, and the names that fail it. A bias of zeros is the same as none."""
    differing, verdicts = [], {}
    for name in expected | stored:
        if name in stored and name in expected:
            pair = (id(stored[name].tensor), id(expected[name]))  # a tied matrix is compared once
            if pair not in verdicts:
                verdicts[pair] = matches(name, stored[name], expected[name], computed)
            same = verdicts[pair]
        else:
            same = name.endswith(".bias") and not (expected.get(name) or stored[name].tensor).whole().any()
        if not same:
            differing.append(name)
    if differing:
        return Check("weights", False, f"differ: {fold_layers(differing, 4)}"), differing
    exact = not computed and not any(
        s.bits or is_lossy(s.tensor, expected.get(n)) for n, s in stored.items() if n not in ROPE_TABLES
    )
    how = "identical" if exact else "as near as their type allows"
    return Check("weights", True, f"{len(verdicts)} tensors, {how}"), []


def is_lossy(stored: LazyTensor, expected: LazyTensor | None) -> bool:
    return expected is not None and stored.dtype != expected.dtype and stored.dtype.itemsize <= expected.dtype.itemsize
