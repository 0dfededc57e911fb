"""`isologit.load`."""

import torch

from isologit.convert.source import open_checkpoint
from isologit.formats.dtypes import parse_dtype
from isologit.formats.hub import Source
from isologit.models.decoder import Decoder
from isologit.runtime.modules import resident_module, torch_device


def load(
    source: Source,
    dtype: torch.dtype | str | None = "fp32",
    device: torch.device | str = "cpu",
    *,
    adapter: Source | None = None,
    revision: str | None = None,
) -> Decoder:
    """The reference module in eval mode, from a Hugging Face or native source. `dtype=None` keeps the stored type."""
    place = torch_device(device)
    checkpoint = open_checkpoint(source, revision, adapter)
    return resident_module(checkpoint, checkpoint.dtype if dtype is None else parse_dtype(dtype), place)
