"""The reference module as a model under test, or as the judge of what is made from an imported checkpoint."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from isologit.convert.checkpoint import Checkpoint
from isologit.models.config import Config
from isologit.models.decoder import Decoder
from isologit.models.rope import Rope
from isologit.parity.torch_model import TorchModel
from isologit.runtime.modules import meta_module
from isologit.runtime.streaming import EXACT, Arithmetic


def config_settings(config: Config) -> dict[str, Any]:
    windows = [config.window(layer) for layer in range(config.n_layers)]
    return {"norm_eps": config.norm_eps, "context_length": config.context_length, "windows": windows}


class NativeModel(TorchModel):
    module: Decoder
    rope: Rope | None

    def __init__(self, checkpoint: Checkpoint, device: torch.device = TorchModel.device) -> None:
        self.checkpoint, self.device = checkpoint, device
        self.module = meta_module(checkpoint)
        self.weights = checkpoint.with_head()
        self.rope = getattr(self.module, "rope", None)
        self.sites = dict(_sites(self.module))

    def call(self, tokens: Tensor, positions: Tensor) -> Tensor:
        logits: Tensor = self.module(tokens, positions=positions)
        return logits

    @contextmanager
    def running(self, arithmetic: Arithmetic = EXACT) -> Iterator[None]:
        rope = self.rope
        with ExitStack() as stack:
            stack.enter_context(super().running(arithmetic))
            if arithmetic.dtype == torch.float64 and rope:  # as for upstream: move the frequencies' last bit
                exact = list(rope.frequencies)
                stack.callback(rope.frequencies.__setitem__, slice(None), exact)
                rope.frequencies[:] = torch.tensor(exact).nextafter(torch.zeros(())).tolist()
            yield

    def settings(self) -> dict[str, Any]:
        return config_settings(self.checkpoint.config)


def _sites(parent: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in parent.named_children():
        if isinstance(child, nn.ModuleList):
            for layer, block in enumerate(child):
                yield from _sites(block, f"{name}.{layer}.")
        elif any(True for _ in child.parameters()):
            yield prefix + name, child
