"""Calibration text that the model samples itself, so that no data set is needed."""

import math
from pathlib import Path

import torch
from torch import Tensor

from isologit.convert.checkpoint import Checkpoint
from isologit.errors import InputError
from isologit.models.attention import KVCache, LayerCache
from isologit.models.layers import product
from isologit.runtime.modules import meta_module
from isologit.runtime.streaming import streamed
from isologit.terminal import progress

ROWS, LENGTH = 96, 128
_SEED = 0


class _DiskCache(LayerCache):
    """Mapped only while its layer runs, so that memory does not grow with depth."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def extend(self, start: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        batch, heads, length, size = keys.shape
        with self.path.open("ab") as file:  # a write can report a full disk, and a store to a mapping cannot
            file.write(torch.stack((keys, values)).permute(3, 0, 1, 2, 4).contiguous().numpy().data)
        shape = (start + length, 2, batch, heads, size)
        stored = torch.from_file(str(self.path), shared=False, size=math.prod(shape)).view(shape)
        keys, values = stored.permute(1, 2, 3, 0, 4)
        return keys, values


def sample_text(checkpoint: Checkpoint, vocabulary: int, scratch: Path, device: torch.device) -> Tensor:
    """(rows, length) tokens. Each row starts at a random token, which spreads the rows over many kinds of text."""
    length = min(LENGTH, checkpoint.config.context_length)
    random = torch.Generator().manual_seed(_SEED)
    tokens = torch.randint(vocabulary, (ROWS, 1), generator=random)
    model, cache = meta_module(checkpoint), KVCache()
    if device.type == "cpu":
        cache.layers = {n: _DiskCache(scratch / f"cache-{n}") for n in range(checkpoint.config.n_layers)}
    with (
        streamed(model, checkpoint.with_head(), device=device, product=product),
        torch.no_grad(),
        progress("Sampling text", length - 1) as advance,
    ):
        for _ in range(length - 1):
            logits = model(tokens[:, -1:].to(device), cache=cache)[:, 0, :vocabulary]
            cumulative = logits.softmax(-1).cumsum(-1).cpu()
            if not cumulative[:, -1].isfinite().all():
                raise InputError("The model's logits are not finite, so it cannot be calibrated. Check its weights.")
            drawn = torch.searchsorted(cumulative, torch.rand(ROWS, 1, generator=random) * cumulative[:, -1:])
            tokens = torch.cat((tokens, drawn), 1)
            advance(1)
    for path in scratch.glob("cache-*"):
        path.unlink()
    return tokens


def rows_of(ids: list[int], context: int) -> Tensor:
    """The user's own text, as evenly spaced rows."""
    length = min(LENGTH, context)
    if len(ids) < 8 * length:
        raise InputError(
            f"The calibration text has {len(ids)} tokens. Give at least {8 * length:,} ({ROWS * length:,} is best), "
            "or leave out --calibration."
        )
    starts = torch.linspace(0, len(ids) - length, min(ROWS, len(ids) // length)).long()
    return torch.tensor(ids)[starts[:, None] + torch.arange(length)]
