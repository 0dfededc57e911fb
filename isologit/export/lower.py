"""Stage 2b: turn fused operations into ONNX nodes, and save the graph."""

from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from isologit.errors import InputError
from isologit.export.attention import BATCH, LENGTH, FusedAttention, StandardAttention
from isologit.export.builder import MICROSOFT, Builder
from isologit.export.capture import POSITIONS, TOKENS, WEIGHT, Op
from isologit.export.data_file import DataFile
from isologit.export.matrices import MatrixLowering
from isologit.export.quantise.blocks import QuantisedMatrix
from isologit.export.rope_tables import rope_tables
from isologit.export.target import Target
from isologit.formats.dtypes import FP32
from isologit.formats.lazy import Tensors
from isologit.models.config import Config
from isologit.models.rope import Rope

_UNARY = {"relu": "Relu", "tanh": "Tanh", "sigmoid": "Sigmoid", "neg": "Neg"}
_BINARY = {"add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div"}


def write_graph(
    path: Path,
    ops: list[Op],
    config: Config,
    target: Target,
    data: DataFile,
    tensors: Tensors,
    quantised: Mapping[str, QuantisedMatrix],
) -> bool:
    """Save the graph, add to `data` whatever it lacks, and say whether attention is the fused operator."""
    specs = [op.settings["spec"] for op in ops if op.kind == "attention"]
    fused = target.fuses_attention(config.head_size, any(spec.rope for spec in specs))
    matrices = MatrixLowering(Builder(path.parent), target, data, tensors, quantised)
    lowering = _Lowering(matrices, config, fused)
    builder, attention = lowering.op, lowering.attention
    values = {TOKENS: attention.tokens, POSITIONS: attention.positions}
    for index, op in enumerate(ops):
        builder.module = op.module
        is_product = op.kind in ("linear", "embedding")  # these take their matrix by name
        inputs = [
            values[name] if name in values else matrices.weight(name.removeprefix(WEIGHT))
            for n, name in enumerate(op.inputs)
            if name and not (is_product and n == (op.kind == "linear"))
        ]
        values |= zip(op.outputs, lowering.lower(op, inputs), strict=True)
        if op.kind == "attention" and len(attention.present) == len(specs):
            builder.module = ""  # from here on each token stands alone, so those without logits can go
            needed = dict.fromkeys(name for later in ops[index + 1 :] for name in later.inputs if name in values)
            values = {name: attention.select(values[name]) for name in needed}
    builder.module = ""
    length = LENGTH if target.logits == "all" else 1
    builder.output(builder.cast(values[ops[-1].outputs[0]], FP32), "logits", [BATCH, length, config.vocab_size])
    attention.declare_present()
    builder.save(path)
    return fused


class _Lowering:
    def __init__(self, matrices: MatrixLowering, config: Config, fused: bool) -> None:
        self.op, self.target, self.matrices, self.config = matrices.op, matrices.target, matrices, config
        self.attention = (FusedAttention if fused else StandardAttention)(self.op, config, self.target)
        self.rope: Rope | None = None

    def lower(self, source: Op, inputs: list[ir.Value]) -> list[ir.Value]:
        op, settings, runtime = self.op, source.settings, self.target.runtime_operators
        match source.kind, inputs:
            case "linear", [x, *bias]:
                product = self.matrices.product(x, source.inputs[1].removeprefix(WEIGHT))
                return [op("Add", product, *bias) if bias else product]
            case "embedding", [ids]:
                return [self.matrices.look_up(ids, source.inputs[0].removeprefix(WEIGHT))]
            case "split", [x]:
                return op.several("Split", x, settings["sizes"], count=len(source.outputs), axis=-1)
            case "attention", qkv:
                return [self.attention.attend(qkv, settings["spec"], self.tables(settings["spec"].rope))]
            case "rms_norm", [x, scale]:
                return [op("RMSNormalization", x, scale, epsilon=settings["eps"])]
            case "layer_norm", [x, scale, shift]:
                return [op("LayerNormalization", x, scale, shift, epsilon=settings["eps"])]
            case "skip_rms_norm" | "skip_layer_norm", _:
                name = "SkipLayerNormalization" if "layer" in source.kind else "SkipSimplifiedLayerNormalization"
                results = op.several(
                    f"{MICROSOFT}.{name}", *inputs, count=3 * len(source.outputs) - 2, epsilon=settings["eps"]
                )
                for statistic in results[1:3]:
                    statistic.name = ""
                return results[::3]
            case "silu", [x]:
                return [op(f"{MICROSOFT}.QuickGelu", x, alpha=1.0) if runtime else op("Mul", x, op("Sigmoid", x))]
            case "gelu", [x, *bias] if runtime and (bias or settings["approximate"] == "tanh"):
                return [op(f"{MICROSOFT}.{'FastGelu' if settings['approximate'] == 'tanh' else 'BiasGelu'}", x, *bias)]
            case "gelu", [x]:
                return [op("Gelu", x, approximate=settings["approximate"])]
            case "unflatten", [x] if settings["dim"] in (-1, 2) and settings["rank"] == 4:
                return [op("Reshape", x, [0, 0, *settings["sizes"]])]
            case "flatten", [x] if settings["rank"] == 3 and settings["end_dim"] in (-1, 3):
                return [op("Reshape", x, [0, 0, -1])]
            case kind, [x] if kind in _UNARY:
                return [op(_UNARY[kind], x)]
            case kind, [x, *other] if (
                kind in _BINARY and settings.get("alpha", 1) == 1 and "rounding_mode" not in settings
            ):
                return [op(_BINARY[kind], x, *other or [op.constant(settings["other"], self.target.dtype)])]
        raise InputError(
            f"{source.module or 'The model'} uses {source.kind}, which has no ONNX lowering. Add one, or avoid it."
        )

    def tables(self, rope: Rope | None) -> list[ir.Value]:
        if rope is None:
            return []
        if self.rope not in (None, rope):
            raise InputError("The layers use different RoPE tables, and an export holds one. Give them all the same.")
        self.rope = rope
        data, tables = self.matrices.data, rope_tables(rope, self.config.context_length, rope.head_dim)
        return [self.op.weight(name, data.add(name, t.cast(self.target.dtype))) for name, t in tables.items()]
