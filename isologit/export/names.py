"""Names in a written graph say where each thing came from, so that verification needs nothing else.

An initializer is named after the native tensors whose rows it stacks, `a.weight+b.weight`, or after the band of
rows that it holds, `a.weight#0-64`. A quantised one is two, `NAME:packed` and `NAME:scales`. A node is named
`MODULE/Operator_N`.
"""

import re
from collections.abc import Iterable

from isologit.formats.lazy import LazyTensor, Tensors, concatenate

PACKED, SCALES = ":packed", ":scales"
ROPE_TABLES = ("rope.cos", "rope.sin")


def join(names: Iterable[str]) -> str:
    return "+".join(names)


def parts(name: str) -> list[str]:
    return re.split("[:#]", name)[0].split("+")


def bands(name: str, cut: int, rows: int) -> list[str]:
    return [f"{name}#0-{cut}", f"{name}#{cut}-{rows}"]


def band_rows(name: str) -> range | None:
    match = re.search("#([0-9]{1,9})-([0-9]{1,9})", name)
    return range(int(match[1]), int(match[2])) if match else None


def named_rows(name: str, tensors: Tensors) -> LazyTensor:
    """What an initializer of this name holds."""
    whole, rows = concatenate([tensors[part] for part in parts(name)]), band_rows(name)
    return whole.rows(rows.start, min(rows.stop, whole.shape[0])) if rows else whole


def module_of(node_name: str) -> str:
    return node_name.partition("/")[0]


def is_within(path: str, module: str) -> bool:
    return f"{path}.".startswith(f"{module}.")
