"""Decoding with a `torch.export` archive, and with its compiled step where there is one."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

from isologit.convert.native import manifest_model
from isologit.errors import InputError, first_line
from isologit.formats.dtypes import Array
from isologit.formats.files import member
from isologit.formats.origin import was_built_here
from isologit.models.config import Config
from isologit.models.layers import product
from isologit.runtime.artifact import Artifact
from isologit.terminal import notice

PROGRAM, COMPILED = "model.pt2", "decode.aoti.pt2"


def blank_cache(config: Config, batch: int, capacity: int, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Keys and then values, layer by layer."""
    shape = (batch, config.kv_heads, capacity, config.head_size)
    return [torch.zeros(shape, dtype=dtype, device=device) for _ in range(2 * config.n_layers)]


def open_program(artifact: Artifact, device: torch.device, trust: bool) -> "ProgramRunner":
    assert artifact.manifest
    compiled_for = artifact.manifest.options.get("compiled_for")
    if compiled_for not in (None, device.type):
        notice(f"The compiled step is for {compiled_for}, so on {device.type} the program runs uncompiled.")
    paths = [member(artifact.folder, name) for name in [PROGRAM, COMPILED][: 1 + (compiled_for == device.type)]]
    if not trust and not all(map(was_built_here, paths)):
        raise InputError(
            f"Loading a .pt2 file runs the code in it, and {artifact.folder} was not exported by you on this machine, "
            "or has changed since. Add --trust if you know where it came from."
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.export.load(paths[0])
            program = program if device.type == "cpu" else move_to_device_pass(program, device)
            step = _load_compiled(str(paths[1])) if paths[1:] else None
    except Exception as error:  # a damaged archive can fail in any way
        raise InputError(f"torch cannot load {artifact.folder}: {first_line(error)}. Export it again here.") from None
    return ProgramRunner(program, manifest_model(artifact.manifest, artifact.folder)[1], device, step)


def _load_compiled(path: str) -> Any:
    from torch._inductor import aoti_load_package

    return aoti_load_package(path, run_single_threaded=True)  # its thread pool's events cannot be captured


class ProgramRunner:
    all_logits = True

    def __init__(
        self, program: ExportedProgram, config: Config, device: torch.device, step: Callable[..., Tensor] | None
    ) -> None:
        self.program, self.config, self.device, self.step = program, config, device, step
        self.module = program.module()
        for node in self.module.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default):
            node.target = product  # the same maths, at up to twice the speed on a CPU
        self.module.recompile()
        self.dtype = next(iter(program.state_dict.values())).dtype
        self.provider = f"{'AOTInductor and ' if step else ''}torch.export ({device.type})"
        self.mask = torch.empty(0)

    @torch.inference_mode()
    def reset(self, batch: int, capacity: int) -> None:
        self.length = 0
        if self.mask.shape != (batch, capacity := max(capacity, 2)):
            self.mask = torch.zeros(batch, capacity, dtype=torch.int64, device=self.device)
            self.cache = blank_cache(self.config, batch, capacity, self.dtype, self.device)
            self.token, self.slot = self.mask.new_zeros(1, 1), self.mask.new_zeros(1)
            self.replay: torch.cuda.CUDAGraph | None = None
        self.mask.zero_()

    @torch.inference_mode()
    def feed(self, tokens: Array, mask: Array | None = None, last_only: bool = False) -> Array:
        start, self.length = self.length, self.length + tokens.shape[1]
        self.mask[:, start : self.length] = 1 if mask is None else torch.as_tensor(mask)
        if self.step and tokens.size == 1:
            self.token.fill_(tokens.item())
            self.slot.fill_(start)
            return self._decode(self.step).numpy(force=True)
        slots = torch.arange(start, self.length, device=self.device)
        logits: Tensor = self.module(torch.as_tensor(tokens, device=self.device), self.mask, slots, self.cache)
        return (logits[:, -1:] if last_only else logits).numpy(force=True)

    def _decode(self, step: Callable[..., Tensor]) -> Tensor:
        """A step writes one fixed slot, so the extra runs that capture needs do no harm."""
        inputs = (self.token, self.mask, self.slot, self.cache)
        if self.device.type != "cuda":
            return step(*inputs)
        if self.replay is None:
            step(*inputs)  # loads the kernels, which may not happen during capture
            torch.cuda.synchronize()
            self.replay = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.replay):
                self.logits = step(*inputs)
        self.replay.replay()
        return self.logits

    @torch.inference_mode()
    def rewind(self, count: int) -> None:
        self.length -= count
        self.mask[:, self.length :] = 0
