"""Turn the residual stream by a fixed orthogonal matrix, so that no channel is an outlier. The logits stay the same.

Norm weights fold into the products that follow them. The last norm's cannot if the head is tied, so it becomes
one square product, `head_mix`. If a few of its channels are far louder than the rest, as GPT-2's are, their excess
moves into the head, and `embedding_mix` takes it out of a tied embedding again.

Verification derives these weights again, so the matrices here must never change.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from isologit.convert.checkpoint import Checkpoint
from isologit.formats.dtypes import FP32, Array, to_torch
from isologit.formats.lazy import LazyTensor, Tensors, deferred, filled
from isologit.models.config import GPT2Config
from isologit.models.decoder import Decoder
from isologit.models.layers import Linear
from isologit.runtime.modules import meta_module

HEAD_MIX, EMBEDDING_MIX = "head_mix", "embedding_mix"
_LOUD = 4  # times the median channel


@dataclass(frozen=True)
class _Roles:
    blocks: str
    readers: dict[str, tuple[str, ...]]  # each norm, and the products that read it
    values: str
    attention_out: str
    feed_forward_out: str
    final_norm: str
    scale: str
    shift: str | None = None


_LLAMA = _Roles(
    "layers",
    {
        "attention_norm": ("attention.wq", "attention.wk", "attention.wv"),
        "ffn_norm": ("feed_forward.w1", "feed_forward.w3"),
    },
    *("attention.wv", "attention.wo", "feed_forward.w2", "norm", "weight"),
)
_GPT2 = _Roles(
    "trf_blocks",
    {"norm1": ("att.W_query", "att.W_key", "att.W_value"), "norm2": ("ff.layers.0",)},
    *("att.W_value", "att.out_proj", "ff.layers.2", "final_norm", "scale", "shift"),
)


def export_module(checkpoint: Checkpoint) -> Decoder:
    """The reference module on the meta device, with the square products if the checkpoint is rotated."""
    model, dim = meta_module(checkpoint), checkpoint.config.dim
    if f"{EMBEDDING_MIX}.weight" in checkpoint.tensors:
        model.add_module(EMBEDDING_MIX, unmix := Linear(dim, dim, bias=False, device="meta"))
        model.get_submodule(model.EMBEDDING).register_forward_hook(lambda _, args, result: unmix(result))
    if f"{HEAD_MIX}.weight" in checkpoint.tensors:
        model.add_module(HEAD_MIX, mix := Linear(dim, dim, f"{HEAD_MIX}.bias" in checkpoint.tensors, device="meta"))
        model.get_submodule(model.HEAD).register_forward_pre_hook(lambda _, args: (mix(*args),))
    return model


@cache
def _turn(size: int, keep_mean: bool) -> Tensor:
    """A Hartley transform with fixed random signs: it spreads each channel evenly, and exists at every size."""
    steps = torch.arange(size)
    angles = (steps[:, None] * steps % size).double() * (2 * np.pi / size)
    signs = torch.from_numpy(np.random.RandomState(0).randint(2, size=size) * 2.0 - 1)
    turn: Tensor = (angles.cos() + angles.sin()) * signs / size**0.5
    if keep_mean:  # LayerNorm commutes with a rotation that leaves the all-ones vector alone
        mirror = torch.nn.functional.normalize(turn.sum(1) - 1, dim=0)
        turn = turn - 2 * torch.outer(mirror, mirror @ turn)
    return turn.float()


def _roles(checkpoint: Checkpoint) -> _Roles:
    return _GPT2 if isinstance(checkpoint.config, GPT2Config) else _LLAMA


def loud_channels(checkpoint: Checkpoint) -> Tensor | None:
    """How much louder than the median each channel of the last norm is, if any is loud."""
    roles = _roles(checkpoint)
    gains = to_torch(checkpoint.tensors[f"{roles.final_norm}.{roles.scale}"].whole()).float().abs()
    return (gains / gains.median()).clamp(min=1) if gains.max() > _LOUD * gains.median() > 0 else None


def unrotated(checkpoint: Checkpoint) -> Checkpoint:
    """The original weights, in the shape of a rotated checkpoint."""
    config, dim = checkpoint.config, checkpoint.config.dim
    names = [HEAD_MIX, EMBEDDING_MIX] if config.tie_embeddings and loud_channels(checkpoint) is not None else [HEAD_MIX]
    mix = {
        f"{name}.weight": LazyTensor((dim, dim), FP32, lambda a, b: np.eye(b - a, dim, a, dtype=FP32)) for name in names
    }
    if isinstance(config, GPT2Config):  # the norms' shifts become biases
        checkpoint = checkpoint.widened(replace(config, qkv_bias=True))
        mix[f"{HEAD_MIX}.bias"] = filled((dim,), FP32)
    return replace(checkpoint, tensors=checkpoint.tensors | mix)


def rotated(checkpoint: Checkpoint) -> Checkpoint:
    checkpoint = unrotated(checkpoint)
    config, old = checkpoint.config, checkpoint.tensors
    roles = _roles(checkpoint)
    turn, head_turn = _turn(config.dim, bool(roles.shift)), _turn(config.head_size, False)
    new: Tensors = dict(old)

    def whole(name: str) -> Tensor:
        return to_torch(old[name].whole()).float()

    def by_rows(name: str, function: Callable[[Tensor], Tensor], group: int = 1) -> None:
        new[name] = new[name].map(lambda rows: function(to_torch(rows).float()).numpy(), FP32, group)

    def turn_outputs(product: str, function: Callable[[Tensor], Tensor], group: int) -> None:
        for name in {f"{product}.weight", f"{product}.bias"} & new.keys():
            by_rows(name, function, group)

    def fold(norm: str, product: str) -> None:
        weight, bias, scale = f"{product}.weight", f"{product}.bias", f"{norm}.{roles.scale}"
        by_rows(weight, lambda rows: (rows * whole(scale)) @ turn.T)
        new[scale] = filled((config.dim,), FP32, 1)
        if roles.shift:
            shift = f"{norm}.{roles.shift}"
            new[bias] = deferred(old[bias].shape, FP32, lambda: (whole(bias) + whole(weight) @ whole(shift)).numpy())
            new[shift] = filled((config.dim,), FP32)

    def turn_heads(rows: Tensor) -> Tensor:
        return (head_turn @ rows.reshape(len(rows) // config.head_size, config.head_size, -1)).reshape(rows.shape)

    fold(roles.final_norm, HEAD_MIX)
    writers = [HEAD_MIX]
    if (excess := loud_channels(checkpoint)) is not None:
        by_rows(checkpoint.head, lambda rows: rows * excess)
        turn_outputs(HEAD_MIX, lambda rows: (rows.t() / excess).t(), config.dim)
        if config.tie_embeddings:
            by_rows(f"{EMBEDDING_MIX}.weight", lambda rows: (rows / excess) @ turn.T)
            writers.append(EMBEDDING_MIX)
    for name in {checkpoint.architecture.embedding, checkpoint.head, "pos_emb.weight"} & old.keys():
        by_rows(name, lambda rows: rows @ turn.T)
    for layer in range(config.n_layers):
        block = f"{roles.blocks}.{layer}."
        for norm, products in roles.readers.items():
            for product in products:
                fold(block + norm, block + product)
        turn_outputs(block + roles.values, turn_heads, config.head_size)
        by_rows(
            f"{block}{roles.attention_out}.weight",
            lambda rows: (rows.unflatten(1, (-1, config.head_size)) @ head_turn.T).flatten(1),
        )
        writers += [block + roles.attention_out, block + roles.feed_forward_out]
    recent = _Recent()
    for name in (name for product in writers for name in (f"{product}.weight", f"{product}.bias") if name in new):
        new[name] = recent.turned(turn, new[name])
    return replace(checkpoint, tensors=new)


class _Recent:
    """Each row of a turned writer needs all of its old rows, so the last such matrix is kept."""

    def __init__(self) -> None:
        self.source: LazyTensor | None = None
        self.values = torch.empty(0)

    def turned(self, turn: Tensor, source: LazyTensor) -> LazyTensor:
        def read(start: int, stop: int) -> Array:
            if self.source is not source:
                self.source, self.values = source, turn @ to_torch(source.whole()).float()
            return self.values[start:stop].numpy().copy()

        return LazyTensor(source.shape, FP32, read)
