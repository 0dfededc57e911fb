"""Names in a written graph say where each thing came from, so that verification needs nothing else.

An initializer is named after the native tensors whose rows it stacks: `a.weight+b.weight`. A quantised one is
two, `NAME:packed` and `NAME:scales`. A node is named `MODULE/Operator_N`.
"""

from collections.abc import Iterable

PACKED, SCALES = ":packed", ":scales"
ROPE_TABLES = ("rope.cos", "rope.sin")


def join(names: Iterable[str]) -> str:
    return "+".join(names)


def parts(name: str) -> list[str]:
    return name.partition(":")[0].split("+")


def module_of(node_name: str) -> str:
    return node_name.partition("/")[0]


def is_within(path: str, module: str) -> bool:
    return f"{path}.".startswith(f"{module}.")
