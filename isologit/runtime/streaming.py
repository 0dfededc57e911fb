"""Run any torch model in any precision while holding only a slice of one matrix at a time."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isologit.formats.dtypes import to_torch
from isologit.formats.lazy import LazyTensor

_CPU = torch.device("cpu")
_CHUNK_BYTES = 2 << 20


@dataclass(frozen=True)
class Arithmetic:
    """Values are held in `dtype`. Products accumulate in at least fp32, as they do on a GPU."""

    dtype: torch.dtype = torch.float32
    # These two simulate quantisation. The first is given some rows, and how many their matrix has.
    round_matrix: Callable[[Tensor, int], Tensor] | None = None
    round_input: Callable[[Tensor], Tensor] | None = None


EXACT = Arithmetic()
Product = Callable[[Tensor, Tensor], Tensor]


@contextmanager
def streamed(
    model: nn.Module,
    weights: Mapping[str, LazyTensor],
    arithmetic: Arithmetic = EXACT,
    device: torch.device = _CPU,
    product: Product = F.linear,
) -> Iterator[None]:
    """Within the block, `model` reads its parameters from `weights`. Its own are ignored, and may be on meta."""
    stream = _Stream(arithmetic, device, product)
    with ExitStack() as undo:
        for path, module in model.named_modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                weight = weights[f"{path}.{name}".removeprefix(".")]
                if name == "weight" and (forward := stream.forward_for(module, weight)):
                    module.forward = forward
                    undo.callback(delattr, module, "forward")
                else:
                    values = to_torch(weight.whole()).to(device, arithmetic.dtype)
                    setattr(module, name, nn.Parameter(values, requires_grad=False))
                    undo.callback(setattr, module, name, parameter)
        yield


class _Stream:
    def __init__(self, arithmetic: Arithmetic, device: torch.device, product: Product) -> None:
        self.arithmetic, self.device = arithmetic, device
        self.product = product
        self.wide = torch.promote_types(arithmetic.dtype, torch.float32)

    def forward_for(self, module: nn.Module, weight: LazyTensor) -> Callable[[Tensor], Tensor] | None:
        if isinstance(module, nn.Embedding):
            return partial(self.look_up, weight)
        if isinstance(module, nn.Linear):
            spans = list(weight.spans(_CHUNK_BYTES))
            return partial(self.multiply, module, spans, lambda start, stop: to_torch(weight.read(start, stop)))
        if type(module).__name__ == "Conv1D":  # transformers' GPT-2 stores (in, out)
            return partial(self.multiply, module, [(0, weight.shape[1])], lambda *_: to_torch(weight.whole()).T)
        return None

    def prepare(self, rows: Tensor, height: int) -> Tensor:
        rows = rows.to(self.device).to(self.arithmetic.dtype).to(self.wide)
        return self.arithmetic.round_matrix(rows, height) if self.arithmetic.round_matrix else rows

    def look_up(self, weight: LazyTensor, ids: Tensor) -> Tensor:
        distinct, where = ids.unique(return_inverse=True)
        rows = np.concatenate([weight.read(row, row + 1) for row in distinct.tolist()])
        return self.prepare(to_torch(rows), weight.shape[0]).to(self.arithmetic.dtype)[where]

    def multiply(
        self, module: Any, spans: list[tuple[int, int]], rows: Callable[[int, int], Tensor], x: Tensor
    ) -> Tensor:
        x = x.to(self.wide)
        if self.arithmetic.round_input:
            x = self.arithmetic.round_input(x)
        # Filled in place: pieces kept between the chunks would pin each chunk's freed memory in the heap.
        out = x.new_empty(*x.shape[:-1], spans[-1][1])
        for start, stop in spans:
            out[..., start:stop] = self.product(x, self.prepare(rows(start, stop), spans[-1][1]))
        if module.bias is not None:
            out += module.bias
        return out.to(self.arithmetic.dtype)
