"""The floating-point types that weights are stored in, under their numpy, torch and short names."""

from typing import TYPE_CHECKING, Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

from isologit.errors import InputError

if TYPE_CHECKING:
    import torch

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]

FP64, FP32, FP16, BF16 = (np.dtype(kind) for kind in (np.float64, np.float32, np.float16, ml_dtypes.bfloat16))
FLOATS: dict[str, DType] = {"fp32": FP32, "fp16": FP16, "bf16": BF16}
FP16_MAX = 65504.0


def parse_dtype(name: object) -> DType:
    """Accept `bf16`, `bfloat16` or `torch.bfloat16`."""
    for short, dtype in FLOATS.items():
        if str(name).removeprefix("torch.") in (short, dtype.name):
            return dtype
    raise InputError(f"{name!r} is not a weight type. Use one of {', '.join(FLOATS)}.")


def short_name(dtype: DType) -> str:
    return next((short for short, known in FLOATS.items() if known == dtype), dtype.name)


def torch_dtype(dtype: DType) -> "torch.dtype":
    import torch

    found: torch.dtype = getattr(torch, dtype.name)
    return found


def to_torch(array: Array) -> "torch.Tensor":
    """Share an array's memory with torch, which does not know numpy's bfloat16."""
    import torch

    if not array.flags.writeable:
        array = array.copy()
    if array.dtype == BF16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_numpy(tensor: "torch.Tensor") -> Array:
    import torch

    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy(force=True).view(BF16)
    return tensor.numpy(force=True)
