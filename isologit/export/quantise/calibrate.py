"""Calibrated quantisation in one forward pass, holding one matrix at a time.

The batch runs twice over: its first half through the exact weights, and its second through those already
quantised. Each matrix is fitted to give the first half's output from the second half's input, so it also
repairs what it can of the error that came before it.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from isologit.convert.checkpoint import Checkpoint
from isologit.export.names import named_rows, parts
from isologit.export.quantise.blocks import QuantisedMatrix
from isologit.export.quantise.rotation import export_module
from isologit.export.quantise.rounding import Feedback
from isologit.export.quantise.spool import Spool
from isologit.formats.dtypes import to_torch
from isologit.formats.lazy import from_array
from isologit.models.layers import product
from isologit.runtime.streaming import streamed
from isologit.terminal import progress

_REPAIR = 0.5  # the share of inherited error to fit; all of it would also fit the sample's noise
_TOKENS_AT_ONCE = 1024  # small temporaries are reused by the allocator, and large ones are mapped afresh


def calibrate(
    checkpoint: Checkpoint, bits: Mapping[str, int], tokens: Tensor, spool: Spool
) -> dict[str, QuantisedMatrix]:
    """Quantise each matrix named in `bits`. The checkpoint must be rotated."""
    model = export_module(checkpoint)
    total = sum(named_rows(name, checkpoint.tensors).size for name in bits)
    with (
        streamed(model, checkpoint.with_head(), device=spool.device),
        torch.no_grad(),
        progress("Calibrating", total) as advance,
    ):
        state = _Pass(checkpoint, bits, spool, advance)
        if (embedding := checkpoint.architecture.embedding) in bits and embedding != checkpoint.head:
            state.done[embedding] = spool.quantise(embedding, checkpoint.tensors[embedding], bits[embedding])
        owners = {part: name for name in bits for part in parts(name)}
        for path, module in model.named_modules():
            if isinstance(module, nn.Linear) and path != model.HEAD:
                vars(module)["forward"] = partial(
                    state.multiply, owners.get(f"{path}.weight", f"{path}.weight"), path, module
                )
            elif "Norm" in type(module).__name__ and path.count(".") < 3:
                module.register_forward_hook(state.note_norm)
        model.get_submodule(model.HEAD).forward = state.head
        model(torch.cat((tokens, tokens)).to(spool.device))
    return state.done


class _Pass:
    def __init__(
        self, checkpoint: Checkpoint, bits: Mapping[str, int], spool: Spool, advance: Callable[[float], None]
    ) -> None:
        self.checkpoint, self.bits, self.spool, self.advance = checkpoint, bits, spool, advance
        self.done: dict[str, QuantisedMatrix] = {}
        self.pending: dict[str, Tensor] = {}  # results of products that are packed with one that has run
        self.stream = self.normed = torch.empty(0)

    def note_norm(self, _: nn.Module, args: tuple[Tensor], result: Tensor) -> None:
        self.stream, self.normed = args[0], result

    def multiply(self, name: str, path: str, module: nn.Linear, x: Tensor) -> Tensor:
        if f"{path}.weight" not in self.pending:
            weight = to_torch(named_rows(name, self.checkpoint.tensors).whole()).to(x)
            out = x.new_empty(*x.shape[:2], len(weight))
            (exact, inherited), (wanted, given) = _halves(x), _halves(out)
            for piece, result in zip(exact, wanted, strict=True):
                result.copy_(product(piece, weight))
            if name in self.bits:
                fit = self._reader(weight, x) if x is self.normed else self._writer(weight, x, wanted)
                weight = self._quantise(name, weight, *fit)
            for piece, result in zip(inherited, given, strict=True):
                result.copy_(product(piece, weight))
            heights = [self.checkpoint.tensors[part].shape[0] for part in parts(name)]
            self.pending = dict(zip(parts(name), out.split(heights, -1), strict=True))
        out = self.pending.pop(f"{path}.weight")
        return out if module.bias is None else out + module.bias

    def _reader(self, weight: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """The moments of the input, and its correlation with the error in the output."""
        moments, drift = x.new_zeros(2, x.shape[-1], x.shape[-1])
        for exact, inherited in zip(*_halves(x), strict=True):
            moments += _outer(inherited, inherited)
            drift += _outer(inherited, exact - inherited)
        return moments, product(drift, weight)

    def _writer(self, weight: Tensor, x: Tensor, wanted: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The same for a product that adds to the residual stream, whose own error it can also repair."""
        moments, aim = x.new_zeros(x.shape[-1], x.shape[-1]), x.new_zeros(weight.T.shape)
        for inherited, result, right, drifted in zip(_halves(x)[1], wanted, *_halves(self.stream), strict=True):
            # A norm comes next, so error counts relative to the stream. The first token's can be far the longest.
            importance = (right + result).norm(dim=1, keepdim=True).clamp(min=1e-6).reciprocal()
            weighted = inherited * importance
            moments += _outer(weighted, weighted)
            aim += _outer(weighted, (result + right - drifted) * importance)
        return moments, aim - product(moments, weight)

    def _quantise(self, name: str, weight: Tensor, moments: Tensor, pull: Tensor) -> Tensor:
        feedback = Feedback(moments)
        aim = weight + _REPAIR * feedback.solve(pull).T
        self.done[name] = self.spool.quantise(name, from_array(aim.numpy(force=True)), self.bits[name], feedback)
        self.advance(weight.numel())
        return to_torch(self.done[name].dequantised().whole()).to(weight)

    def head(self, x: Tensor) -> Tensor:
        """The head may also be the embedding, so it stays near its own weights and repairs nothing."""
        if bands := [name for name in self.bits if parts(name) == [self.checkpoint.head]]:
            inherited = torch.cat(_halves(x)[1])
            feedback = Feedback(_outer(inherited, inherited))
            for name in bands:
                matrix = named_rows(name, self.checkpoint.tensors)
                self.done[name] = self.spool.quantise(name, matrix, self.bits[name], feedback)
                self.advance(matrix.size)
        return x[..., :1]


def _halves(x: Tensor) -> list[tuple[Tensor, ...]]:
    """The exact half of the batch and the quantised half, each as pieces of (tokens, channels)."""
    return [half.split(_TOKENS_AT_ONCE) for half in x.flatten(0, 1).chunk(2)]


def _outer(a: Tensor, b: Tensor) -> Tensor:
    return product(a.T, b.T)
