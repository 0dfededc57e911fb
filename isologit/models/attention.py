"""Causal attention over a KV cache and a padding mask, shared by every architecture."""

from collections import defaultdict
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from isologit.models.rope import Rope, rotate, spread


@dataclass(frozen=True)
class AttentionSpec:
    head_dim: int
    scale: float
    rope: Rope | None = None
    window: int | None = None


class LayerCache:
    """One layer's keys and values, each (batch, kv heads, capacity, head_dim)."""

    def __init__(self) -> None:
        self.buffers: list[Tensor] = []

    def extend(self, start: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store new entries from `start` on, and return everything up to their end."""
        stop = start + keys.shape[2]
        if not self.buffers or self.buffers[0].shape[2] < stop:
            old, self.buffers = self.buffers, [F.pad(x, (0, 0, start, 64 + stop // 2)) for x in (keys, values)]
            for buffer, kept in zip(self.buffers, old, strict=False):
                buffer[:, :, :start] = kept[:, :, :start]
        self.buffers[0][:, :, start:stop] = keys
        self.buffers[1][:, :, start:stop] = values
        return self.buffers[0][:, :, :stop], self.buffers[1][:, :, :stop]


class KVCache:
    """Pass one to successive forward calls. It grows as needed; lower `length` to take tokens back."""

    def __init__(self) -> None:
        self.length = 0
        self.layers: dict[int, LayerCache] = defaultdict(LayerCache)


class Step:
    """What the layers of one forward call share: positions, the padding mask and the cache."""

    def __init__(self, tokens: Tensor, mask: Tensor | None, cache: KVCache | None, positions: Tensor | None) -> None:
        self.cache = cache
        self.start = cache.length if cache else 0
        slots = torch.arange(self.start + tokens.shape[1], device=tokens.device)
        self._lay_out(slots, slots[self.start :], None if mask is None else mask.bool())
        if positions is not None:
            self.positions = positions

    def _lay_out(self, slots: Tensor, new_slots: Tensor, mask: Tensor | None) -> None:
        self.slots, self.new_slots, self.mask = slots, new_slots, mask
        # A token's rank counts only the real tokens before it, so padding anywhere changes nothing.
        self.ranks = slots.unsqueeze(0) if mask is None else (mask.cumsum(1) - 1).clamp(min=0)
        self.positions = self.ranks.index_select(1, new_slots)
        self._rotations: dict[Rope, tuple[Tensor, Tensor]] = {}
        self._visible: dict[int | None, Tensor] = {}

    def attend(self, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec, layer: int, dropout: float) -> Tensor:
        """q is (batch, length, heads x head_dim), and so is the result. k and v may have fewer heads."""
        q, k, v = (x.unflatten(-1, (-1, spec.head_dim)).transpose(1, 2) for x in (q, k, v))
        if spec.rope:
            if spec.rope not in self._rotations:
                self._rotations[spec.rope] = spread(*spec.rope(self.positions))
            q, k = (rotate(x, *self._rotations[spec.rope]) for x in (q, k))
        k, v = self.remember(layer, k, v)
        plain = self.mask is None and (spec.window is None or k.shape[2] <= spec.window)
        causal = plain and self.start == 0
        visible = None if causal or (plain and q.shape[2] == 1) else self.visible(spec.window)
        mixed = F.scaled_dot_product_attention(
            q, k, v, visible, dropout, is_causal=causal, scale=spec.scale, enable_gqa=q.shape[1] != k.shape[1]
        )
        return mixed.transpose(1, 2).flatten(2)

    def remember(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return self.cache.layers[layer].extend(self.start, keys, values) if self.cache else (keys, values)

    def visible(self, window: int | None) -> Tensor:
        """(batch, 1, new tokens, all tokens). Padding sees itself, because an empty row would give NaN."""
        if window not in self._visible:
            seen = (self.slots <= self.new_slots.unsqueeze(1)).unsqueeze(0)
            if self.mask is not None:
                seen = seen & self.mask.unsqueeze(1)
            if window is not None:
                distance = self.ranks.index_select(1, self.new_slots).unsqueeze(2) - self.ranks.unsqueeze(1)
                seen = seen & (distance < window)
            self._visible[window] = (seen | (self.slots == self.new_slots.unsqueeze(1))).unsqueeze(1)
        return self._visible[window]
