"""Stage 2a: rewrite the captured operations into fewer, larger ones."""

from collections import Counter, defaultdict
from dataclasses import replace

from isologit.export.capture import WEIGHT, Op
from isologit.export.names import join


def fuse(ops: list[Op], runtime_operators: bool) -> list[Op]:
    """With `runtime_operators`, also make the fusions that only ONNX Runtime's own operators can express."""
    ops = _pack_products(_absorb_norm_weights(ops))
    return _absorb_biases(_absorb_residual_sums(ops)) if runtime_operators else ops


class _Flow:
    def __init__(self, ops: list[Op]) -> None:
        self.producer = {name: index for index, op in enumerate(ops) for name in op.outputs}
        self.uses = Counter(name for op in ops for name in op.inputs)
        self.ops: dict[int, Op] = dict(enumerate(ops))

    def source(self, name: str, kind: str, sole_use: bool = True) -> int | None:
        """The index of the operation that makes `name`, if it is of this kind."""
        index = self.producer.get(name, -1)
        fits = index in self.ops and self.ops[index].kind == kind and (self.uses[name] == 1 or not sole_use)
        return index if fits else None

    def result(self) -> list[Op]:
        return list(self.ops.values())


def _absorb_norm_weights(ops: list[Op]) -> list[Op]:
    flow = _Flow(ops)
    for index, op in enumerate(ops):
        if op.kind == "mul" and op.inputs[-1].startswith(WEIGHT):
            found = flow.source(op.inputs[0], "rms_norm")
            if found is not None and not ops[found].inputs[1]:
                flow.ops[index] = replace(
                    flow.ops.pop(found), inputs=(ops[found].inputs[0], op.inputs[1]), outputs=op.outputs
                )
    return flow.result()


def _pack_products(ops: list[Op]) -> list[Op]:
    """Products of one input become one product and a split: q, k and v, or gate and up."""
    siblings: dict[tuple[str, bool], list[Op]] = defaultdict(list)
    for op in ops:
        if op.kind == "linear":
            siblings[op.inputs[0], bool(op.inputs[2])].append(op)
    packed = []
    for op in ops:
        group = siblings[op.inputs[0], bool(op.inputs[2])] if op.kind == "linear" else [op]
        if len(group) == 1:
            packed.append(op)
        elif op is group[0]:
            weight, bias = (op.inputs[n] and WEIGHT + join(each.inputs[n][1:] for each in group) for n in (1, 2))
            module, whole = op.module.rpartition(".")[0], f"{op.outputs[0]}.packed"
            sizes = [each.settings["widths"][0] for each in group]
            packed.append(Op("linear", module, (op.inputs[0], weight, bias), (whole,)))
            packed.append(Op("split", module, (whole,), tuple(each.outputs[0] for each in group), {"sizes": sizes}))
    return packed


def _absorb_residual_sums(ops: list[Op]) -> list[Op]:
    """norm(stream + branch) becomes one operation with the inputs (branch, stream, *weights) and both results."""
    flow = _Flow(ops)
    for index, op in enumerate(ops):
        found = flow.source(op.inputs[0], "add", sole_use=False) if op.kind in ("rms_norm", "layer_norm") else None
        if found != index - 1 or found is None:
            continue
        add = ops[found]
        if len(add.inputs) == 2 and all(name in flow.producer for name in add.inputs) and add.settings["alpha"] == 1:
            del flow.ops[found]
            outputs = (*op.outputs, *add.outputs) if flow.uses[op.inputs[0]] > 1 else op.outputs
            flow.ops[index] = replace(
                op, kind=f"skip_{op.kind}", inputs=(*add.inputs[::-1], *op.inputs[1:]), outputs=outputs
            )
    return flow.result()


def _absorb_biases(ops: list[Op]) -> list[Op]:
    """A product's bias moves into the GELU or layer norm that follows it, as that operation's last input."""
    flow = _Flow(ops)
    for index, op in enumerate(ops):
        found = flow.source(op.inputs[0], "linear") if op.kind in ("gelu", "skip_layer_norm") else None
        if found is not None and (bias := ops[found].inputs[2]):
            flow.ops[found] = replace(ops[found], inputs=(*ops[found].inputs[:2], ""))
            flow.ops[index] = replace(op, inputs=(*op.inputs, bias))
    return flow.result()
