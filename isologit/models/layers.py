"""Small layers that both architectures use."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu_tanh": lambda: nn.GELU("tanh"),
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "relu": nn.ReLU,
}
_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
_SMALL = 1 << 14


class Linear(nn.Linear):
    """`nn.Linear`, with faster kernels for inference on a CPU."""

    def forward(self, input: Tensor) -> Tensor:
        if type(self.weight) is nn.Parameter:  # not sharded, and not being traced
            return product(input, self.weight, self.bias)
        return F.linear(input, self.weight, self.bias)

    def reset_parameters(self) -> None:
        if not self.weight.is_meta:  # drawing on the meta device is slow, and draws nothing
            super().reset_parameters()


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        if not self.weight.is_meta:
            super().reset_parameters()


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. On AMD processors MKL, which that calls, takes twice as long as these two ways."""
    is_plain = weight.is_cpu and x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not is_plain or torch.is_grad_enabled() or torch.compiler.is_compiling() or weight.numel() < _SMALL:
        return F.linear(x, weight, bias)
    if x.numel() == x.shape[-1]:
        return row_product(x, weight, bias)
    out: Tensor = (
        torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "") if _ONEDNN else F.linear(x, weight, bias)
    )
    return out


def row_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """BLAS runs one matrix-vector product on one thread, and a batch of slices of it on all."""
    rows, width = weight.shape
    parts = torch.get_num_threads()
    even = rows - rows % parts
    column = x.reshape(1, width).T
    out = torch.bmm(weight[:even].reshape(parts, even // parts, width), column.expand(parts, width, 1))
    if even < rows:
        out = torch.cat((out.view(even, 1), weight[even:] @ column))
    out = out.view(*x.shape[:-1], rows)
    return out if bias is None else out + bias
