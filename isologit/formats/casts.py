"""Rounding weights to another floating-point type, without ever making one infinite."""

import numpy as np

from isologit.errors import InputError
from isologit.formats.dtypes import BF16, FP16, FP64, Array, DType, short_name


def cast(values: Array, dtype: DType, name: str) -> Array:
    return _bf16_to_fp16(values, name) if (values.dtype, dtype) == (BF16, FP16) else _checked(values, dtype, name)


def _checked(values: Array, dtype: DType, name: str) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        out = values.astype(dtype)
    if dtype.itemsize <= values.itemsize and _any_not_finite(out) and np.isfinite(values[np.isinf(out)]).any():
        raise InputError(
            f"{name} holds {np.nanmax(np.abs(values.astype(FP64))):.3g}, which is beyond the range of "
            f"{short_name(dtype)}. Use {'bf16' if dtype == FP16 else 'the stored type'} instead."
        )
    return out


def _any_not_finite(values: Array) -> bool:
    # Integer comparisons, because numpy's half-precision arithmetic is ten times slower.
    bits = np.dtype(f"u{values.itemsize}")
    magnitude = values.view(bits) & (np.iinfo(bits).max >> 1)
    return bool(magnitude.max(initial=0) >= np.array(np.inf, values.dtype).view(bits))


def _bf16_to_fp16(values: Array, name: str) -> Array:
    """The usual cast of a CUDA export, at twice numpy's speed: within fp16's normal range only bits move."""
    flat = values.reshape(-1)
    bits = flat.view(np.uint16) * 2  # the exponent is now the high byte; numpy multiplies faster than it shifts
    bits -= 113 << 8  # 2**-14, fp16's smallest normal, becomes 0, and anything smaller wraps round
    others = np.flatnonzero(bits >= 30 << 8)
    bits *= 4
    bits += 1 << 10
    bits |= flat.view(np.uint16) & 0x8000
    out: Array = bits.view(FP16)
    out[others] = _checked(flat[others], FP16, name)
    return out.reshape(values.shape)
