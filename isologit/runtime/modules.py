"""Reference modules built from checkpoints, and the runner for them."""

import torch
from torch import Tensor

from isologit.convert.checkpoint import Checkpoint
from isologit.errors import InputError
from isologit.formats.dtypes import Array, DType, torch_dtype
from isologit.formats.mapped import mapped_tensors
from isologit.models.attention import KVCache
from isologit.models.decoder import Decoder


def torch_device(name: str | torch.device) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"{name!r} is not a device. Use cpu or cuda.") from None
    if device.type == "cuda" and not torch.cuda.is_available():
        missing = (
            "no GPU or driver was found" if torch.version.cuda else f"torch {torch.__version__} is built without it"
        )
        raise InputError(f"CUDA was asked for, but {missing}. Install what is missing, or use --device cpu.")
    return device


def meta_module(checkpoint: Checkpoint) -> Decoder:
    with torch.device("meta"):
        return checkpoint.architecture.module(checkpoint.config).eval()


def resident_module(checkpoint: Checkpoint, dtype: DType, device: torch.device) -> Decoder:
    module = meta_module(checkpoint)
    if device.type == "meta":
        return module.to(torch_dtype(dtype))
    # Narrowing is checked for overflow. Widening cannot overflow, and torch does it on all cores.
    tensors = {n: t.cast(dtype, n) if dtype.itemsize <= t.dtype.itemsize else t for n, t in checkpoint.tensors.items()}
    state = {name: tensor.to(device, torch_dtype(dtype)) for name, tensor in mapped_tensors(tensors).items()}
    module.load_state_dict(state, assign=True)
    return module


class ModuleRunner:
    all_logits = True

    def __init__(self, module: Decoder, device: torch.device) -> None:
        self.module, self.device, self.provider = module, device, f"torch ({device.type})"
        self.reset(1, 0)

    def reset(self, batch: int, capacity: int) -> None:
        self.cache = KVCache()
        self.mask: Tensor | None = None  # stays None while nothing is padded, which is faster

    @torch.inference_mode()
    def feed(self, tokens: Array, mask: Array | None = None, last_only: bool = False) -> Array:
        ids = torch.as_tensor(tokens, device=self.device)
        if self.mask is not None or (mask is not None and not mask.all()):
            past = ids.new_ones(len(ids), self.cache.length) if self.mask is None else self.mask[:, : self.cache.length]
            self.mask = torch.cat((past, torch.ones_like(ids) if mask is None else ids.new_tensor(mask)), 1)
        logits: Tensor = self.module(ids, self.mask, self.cache, last_only=last_only)
        return logits.numpy(force=True)

    def rewind(self, count: int) -> None:
        self.cache.length -= count
