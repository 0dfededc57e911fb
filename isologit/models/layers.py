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


class Linear(nn.Linear):
    """`nn.Linear`, with every core at work when decoding on a CPU."""

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        is_plain = type(weight) is nn.Parameter and weight.is_cpu and weight.dtype == torch.float32
        if is_plain and not torch.is_grad_enabled() and input.numel() == self.in_features:
            return row_product(input, weight, self.bias)
        return F.linear(input, weight, self.bias)

    def reset_parameters(self) -> None:
        if not self.weight.is_meta:  # drawing on the meta device is slow, and draws nothing
            super().reset_parameters()


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        if not self.weight.is_meta:
            super().reset_parameters()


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
