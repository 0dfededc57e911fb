"""Table rows for the matrices that torchtitan stores fused, from its version 0.4 on."""

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from isologit.convert.table import Row, Shape, Transform
from isologit.formats.lazy import LazyTensor, Tensors, concatenate

QKV = "attention.wqkv"
_FUSED_NAMES = {r"attention\.w[qkv](?=\.)": QKV, r"feed_forward\.w[13](?=\.)": "feed_forward.w13"}


class _Cut(Transform):
    description = "cut apart"


@dataclass(frozen=True)
class _FusedRow(Row):
    """Its `shape` is the stored one. Each of the `groups` holds a share of every part's rows, in turn."""

    parts: Sequence[Row] = ()
    groups: int = 1

    def source_shape(self) -> Shape:
        return self.shape

    def to_native(self, tensor: LazyTensor) -> Tensors:
        whole = tensor.unstacked() if len(self.shape) > len(self.parts[0].shape) else tensor
        natives: Tensors = {}
        offset, stride = 0, whole.shape[0] // self.groups
        for part in self.parts:
            share = part.shape[0] // self.groups
            starts = range(offset, whole.shape[0], stride)
            natives |= part.to_native(concatenate([whole.rows(start, start + share) for start in starts]))
            offset += share
        return natives


def fuse_rows(rows: Sequence[Row], stored: Container[str], kv_heads: int) -> list[Row]:
    """`wqkv` holds each key head's queries, key and value side by side. `w13` stacks gate and up on a new axis."""
    members: dict[str, list[Row]] = {}
    for row in rows:
        name = row.source
        for pattern, fused in _FUSED_NAMES.items():
            name = re.sub(pattern, fused, name)
        members.setdefault(name if name in stored else row.source, []).append(row)

    def joined(name: str, parts: list[Row]) -> Row:
        natives, shape = [part.natives[0] for part in parts], parts[0].shape
        stacked = _FusedRow(name, natives, (len(parts), *shape), _Cut(), parts)
        height = sum(part.shape[0] for part in parts)
        return replace(stacked, shape=(height, *shape[1:]), groups=kv_heads) if QKV in name else stacked

    return [joined(name, parts) if parts[1:] else parts[0] for name, parts in members.items()]
