"""How much KL each matrix costs when it alone is rounded, from one backward pass."""

from collections.abc import Iterable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as recomputed

from isologit.convert.checkpoint import Checkpoint
from isologit.export.names import parts
from isologit.export.quantise.blocks import simulate
from isologit.export.quantise.rotation import export_module
from isologit.formats.dtypes import to_torch
from isologit.formats.lazy import LazyTensor
from isologit.runtime.streaming import streamed
from isologit.terminal import progress

_ROWS, _ROWS_AT_ONCE = 16, 4


def sensitivities(
    checkpoint: Checkpoint, names: Iterable[str], tokens: Tensor, device: torch.device
) -> dict[str, float]:
    """The KL of rounding each matrix to 4 bits.

    To second order, that is half the mean square of the change in log-likelihood of tokens that the model draws
    itself. The change is the gradient at the matrix's output times the error that rounding puts there.
    """
    model, weights, tokens = export_module(checkpoint), checkpoint.with_head(), tokens[:_ROWS].to(device)
    owners = {part: name for name in names for part in parts(name)}
    costs = dict.fromkeys(owners.values(), 0.0)
    random = torch.Generator(device).manual_seed(0)

    def watch(name: str, weight: LazyTensor, module: nn.Module, args: tuple[Tensor], result: Tensor) -> None:
        def add_cost(x: Tensor, gradient: Tensor) -> None:
            if isinstance(module, nn.Embedding):
                change = (gradient * (simulate(x, 4) - x)).sum(-1)
            else:
                change = torch.zeros_like(gradient[..., 0])
                for start, stop in weight.spans():
                    rows = to_torch(weight.read(start, stop)).to(x)
                    change += (gradient[..., start:stop] * F.linear(x, simulate(rows, 4) - rows)).sum(-1)
            costs[name] += float(change.square().sum()) / (2 * tokens.numel())

        # The inputs are at hand only while a block is run again for the backward pass.
        if torch.is_grad_enabled():
            seen = result if isinstance(module, nn.Embedding) else args[0]
            result.requires_grad_().register_hook(partial(add_cost, seen.detach()))

    for path, module in model.named_modules():
        if name := owners.get(checkpoint.head if path == model.HEAD else f"{path}.weight"):
            module.register_forward_hook(partial(watch, name, weights[f"{path}.weight"]))
    for block in model.blocks:
        block.forward = partial(recomputed, block.forward, use_reentrant=True)
    model.get_submodule(model.EMBEDDING).register_forward_hook(lambda _, args, result: result.requires_grad_())
    with (
        streamed(model, weights, device=device),
        torch.enable_grad(),
        progress("Measuring sensitivity", len(tokens)) as advance,
    ):
        for batch in tokens.split(_ROWS_AT_ONCE):
            logits = model(batch).flatten(0, 1)
            drawn = torch.multinomial(logits.detach().softmax(-1), 1, generator=random)
            F.cross_entropy(logits, drawn.squeeze(1), reduction="sum").backward()
            advance(len(batch))
    return costs
