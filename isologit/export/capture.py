"""Stage 1: `torch.export` of the reference module on the meta device, as a flat list of operations."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim

from isologit.errors import InputError
from isologit.models.attention import AttentionSpec, Step
from isologit.models.decoder import Decoder

WEIGHT = "@"  # marks an input that is a parameter
TOKENS, POSITIONS = "tokens", "positions"
# In eval mode and with one floating-point type throughout, these change nothing.
_PASS_THROUGH = {"dropout", "to", "type_as", "contiguous", "alias", "clone"}
_ASSERTIONS = {"_assert_tensor_metadata", "_assert_scalar"}

_LIBRARY = torch.library.Library("isologit", "DEF")
_LIBRARY.define("attention(Tensor q, Tensor k, Tensor v, int spec) -> Tensor")
_LIBRARY.impl("attention", lambda q, k, v, spec: torch.empty_like(q), "Meta")


@dataclass(frozen=True)
class Op:
    kind: str
    module: str
    inputs: tuple[str, ...]  # "" for an optional one that is absent
    outputs: tuple[str, ...]
    settings: dict[str, Any] = field(default_factory=dict)


class _TracedStep(Step):
    """Attention as one operator, which each target lowers in its own way."""

    def __init__(self, positions: Tensor, specs: list[AttentionSpec]) -> None:
        self.positions, self.specs = positions, specs

    def attend(self, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec, layer: int, dropout: float) -> Tensor:
        self.specs.append(spec)
        mixed: Tensor = torch.ops.isologit.attention(q, k, v, len(self.specs) - 1)
        return mixed


def capture(model: Decoder) -> list[Op]:
    """Trace each distinct block once, and repeat its operations for the others. `model` is used up."""
    signatures = [_signature(block) for block in model.blocks]
    distinct = dict(zip(signatures, model.blocks, strict=True))
    setattr(model, model.BLOCKS, nn.ModuleList(distinct.values()))
    specs: list[AttentionSpec] = []
    model.new_step = lambda tokens, mask, cache, positions: _TracedStep(positions, specs)
    tokens, positions = (torch.zeros(2, 3, dtype=torch.int64, device="meta") for _ in range(2))
    axes = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    program = torch.export.export(
        model, (tokens,), {POSITIONS: positions}, dynamic_shapes={TOKENS: axes, POSITIONS: axes}
    )

    parameters = dict(program.graph_signature.inputs_to_parameters)
    if model.config.tie_embeddings:
        parameters = {key: name.replace(f"{model.HEAD}.", f"{model.EMBEDDING}.") for key, name in parameters.items()}
    ops = _flatten(program.graph, {key: WEIGHT + name for key, name in parameters.items()}, specs)
    return _repeat_blocks(ops, model.BLOCKS, [list(distinct).index(signature) for signature in signatures])


def _signature(block: nn.Module) -> tuple[object, ...]:
    """Equal for blocks that differ in nothing but their weights."""
    return tuple(
        (
            type(module),
            tuple((key, repr(value)) for key, value in vars(module).items() if not key.startswith("_")),
            tuple(tuple(parameter.shape) for parameter in module.parameters(recurse=False)),
        )
        for module in block.modules()
    )


def _flatten(graph: fx.Graph, names: dict[str, str], specs: list[AttentionSpec]) -> list[Op]:
    ops = []
    for node in graph.nodes:
        if node.op == "placeholder":
            names.setdefault(node.name, node.name)
        if node.op != "call_function":
            continue
        kind = getattr(node.target, "_opname", str(node.target))
        module = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("",))[0]
        if kind in _ASSERTIONS or not node.users:
            continue
        if not isinstance(node.meta.get("val"), Tensor):
            raise InputError(
                f"{module or 'The model'} computes with a size ({kind}), which cannot be exported. Remove it."
            )
        if kind in _PASS_THROUGH and node.meta["val"].dtype == node.args[0].meta["val"].dtype:
            names[node.name] = names[node.args[0].name]
            continue
        inputs, settings = [], {}
        for index, argument in enumerate(node.target._schema.arguments):
            value = (
                node.args[index] if index < len(node.args) else node.kwargs.get(argument.name, argument.default_value)
            )
            if isinstance(value, fx.Node):
                inputs.append(names[value.name])
            elif value is None and "Tensor" in str(argument.type):
                inputs.append("")
            else:
                settings[argument.name] = value
        shapes = [each.meta["val"].shape for each in (node, *node.all_input_nodes)]
        settings |= {"rank": len(shapes[0]), "widths": [shape[-1] for shape in shapes if isinstance(shape[-1], int)]}
        if kind == "attention":
            settings["spec"] = specs[settings["spec"]]
        names[node.name] = node.name
        ops.append(Op(kind, module, tuple(inputs), (node.name,), settings))
    return ops


def _repeat_blocks(ops: list[Op], blocks: str, choices: list[int]) -> list[Op]:
    traced: dict[int, list[Op]] = {}
    inside = []
    for index, op in enumerate(ops):
        if match := re.match(rf"{blocks}\.(\d+)", op.module):
            traced.setdefault(int(match[1]), []).append(op)
            inside.append(index)
    before, after = ops[: inside[0]], ops[inside[-1] + 1 :]
    # Each traced block reads the stream that the operation before it wrote.
    entries = {n: ops[ops.index(block[0]) - 1].outputs[0] for n, block in traced.items()}

    repeated, stream = list(before), before[-1].outputs[0]
    for layer, choice in enumerate(choices):
        old, new = f"{blocks}.{choice}", f"{blocks}.{layer}"
        names = {entries[choice]: stream} | {op.outputs[0]: f"{op.outputs[0]}.{layer}" for op in traced[choice]}
        for op in traced[choice]:
            inputs = tuple(names.get(name) or name.replace(f"{WEIGHT}{old}.", f"{WEIGHT}{new}.") for name in op.inputs)
            stream = names[op.outputs[0]]
            repeated.append(replace(op, module=op.module.replace(old, new, 1), inputs=inputs, outputs=(stream,)))
    last = ops[inside[-1]].outputs[0]
    return repeated + [
        replace(op, inputs=tuple(stream if name == last else name for name in op.inputs)) for op in after
    ]
