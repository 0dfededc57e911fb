"""`torch.export` archives with a static KV cache, and AOTInductor packages of their decode step."""

import warnings
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from isologit.errors import InputError, first_line
from isologit.formats.pickles import torch_write_errors
from isologit.models.attention import Step
from isologit.models.decoder import Decoder
from isologit.runtime.program_runner import blank_cache


class _StaticStep(Step):
    """Attends over the whole cache under a mask, so that no shape depends on how full it is."""

    def __init__(self, mask: Tensor, new_slots: Tensor, buffers: list[Tensor]) -> None:
        self.buffers = buffers
        self._lay_out(torch.arange(mask.shape[1], device=mask.device), new_slots, mask != 0)

    def remember(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        old_keys, old_values = self.buffers[2 * layer : 2 * layer + 2]
        return old_keys.index_copy_(2, self.new_slots, keys), old_values.index_copy_(2, self.new_slots, values)


class _WithStaticCache(nn.Module):
    def __init__(self, model: Decoder) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor, cache_position: Tensor, cache: list[Tensor]) -> Tensor:
        return self.model.logits(self.model.hidden(input_ids, _StaticStep(attention_mask, cache_position, cache)))


def _export(model: Decoder, decode_only: bool) -> ExportedProgram:
    weight = next(model.parameters())
    batch, length, capacity = (1, 1, 8) if decode_only else (2, 3, 8)
    ids, mask = (torch.ones(batch, size, dtype=torch.int64, device=weight.device) for size in (length, capacity))
    cache = blank_cache(model.config, batch, capacity, weight.dtype, weight.device)
    free = Dim.STATIC if decode_only else Dim.DYNAMIC
    shapes = ({0: free, 1: free}, {0: free, 1: Dim.DYNAMIC}, {0: free}, [{0: free, 2: Dim.DYNAMIC}] * len(cache))
    example = (ids, mask, torch.arange(length, device=weight.device), cache)
    return torch.export.export(_WithStaticCache(model).requires_grad_(False), example, dynamic_shapes=shapes)


def write_program(path: Path, model: Decoder) -> None:
    program = _export(model, decode_only=False)
    program.example_inputs = None
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds paths on the exporting machine
    with torch_write_errors():
        torch.export.save(program, path)


def write_compiled_step(path: Path, model: Decoder) -> None:
    """One token of one row, at any cache size. The package holds its own copy of the weights."""
    from torch._inductor import aoti_compile_and_package

    if next(model.parameters()).is_cpu:
        for module in model.modules():
            if isinstance(module, nn.Linear):
                vars(module)["forward"] = partial(_as_reduction, module)
    options = {"cpp.dynamic_threads": True}
    try:
        with warnings.catch_warnings(action="ignore"):
            aoti_compile_and_package(_export(model, decode_only=True), package_path=str(path), inductor_configs=options)
    except RuntimeError as error:
        raise InputError(
            f"AOTInductor failed: {first_line(error)}. Install a C++ compiler, or leave out --compile."
        ) from None


def _as_reduction(module: nn.Linear, x: Tensor) -> Tensor:
    """Inductor spreads this over all cores and fuses it with its neighbours, where a BLAS call would use one."""
    out = (x.unsqueeze(-2).float() * module.weight.float()).sum(-1).to(x.dtype)
    return out if module.bias is None else out + module.bias
