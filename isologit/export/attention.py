"""Stage 2c: attention, its cache and its padding, in ONNX Runtime's fused operator or in standard ones."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from isologit.export.builder import BOOL, INT64, MICROSOFT, Builder
from isologit.export.target import Target
from isologit.models.attention import AttentionSpec
from isologit.models.config import Config

BATCH, LENGTH, PAST_LENGTH, TOTAL_LENGTH = (
    "batch_size",
    "sequence_length",
    "past_sequence_length",
    "total_sequence_length",
)
_END = 1 << 62


class AttentionLowering(ABC):
    """Declares the graph's inputs, and derives from the mask what the layers need."""

    tokens: ir.Value
    positions: ir.Value

    def __init__(self, op: Builder, config: Config, target: Target) -> None:
        self.op, self.config, self.target = op, config, target
        self.ids = op.input("input_ids", INT64, [BATCH, LENGTH])
        self.mask = op.input("attention_mask", INT64, [BATCH, TOTAL_LENGTH])
        shape: list[int | str] = [BATCH, config.kv_heads, PAST_LENGTH, config.head_size]
        self.past = [
            [op.input(f"past_key_values.{layer}.{kind}", target.dtype, shape) for kind in ("key", "value")]
            for layer in range(config.n_layers)
        ]
        self.present: list[Sequence[ir.Value]] = []
        self.length, self.total = op.axis_length(self.ids, 1), op.axis_length(self.mask, 1)
        self.read_mask()

    @abstractmethod
    def read_mask(self) -> None:
        """Set `tokens` and `positions`."""

    @abstractmethod
    def attend(self, qkv: Sequence[ir.Value], spec: AttentionSpec, tables: Sequence[ir.Value]) -> ir.Value:
        """Lower the next layer's attention."""

    @abstractmethod
    def select(self, hidden: ir.Value) -> ir.Value:
        """After the last attention: the tokens that get logits, in the caller's order."""

    def declare_present(self) -> None:
        for layer, pair in enumerate(self.present):
            for kind, value in zip(("key", "value"), pair, strict=True):
                self.op.output(
                    value, f"present.{layer}.{kind}", [BATCH, self.config.kv_heads, TOTAL_LENGTH, self.config.head_size]
                )

    def gather_tokens(self, hidden: ir.Value, columns: ir.Value) -> ir.Value:
        op = self.op
        shape = op("Concat", op.constant([1, 1]), op.axis_length(hidden, 2), axis=0)
        return op("GatherElements", hidden, op("Expand", op("Unsqueeze", columns, [2]), shape), axis=1)


class FusedAttention(AttentionLowering):
    """GroupQueryAttention knows only right padding, so each row's real tokens move to the front and back again.

    Sizes reach the device only as slice bounds: as operands they would need a copy, which CUDA graphs forbid.
    """

    def read_mask(self) -> None:
        op = self.op
        ones = op("Clip", self.ids, 1, 1)
        ones_then_mask = op("Concat", ones, self.mask, axis=1)

        def mask_tail_if(condition: ir.Value) -> ir.Value:
            start = op("Mul", condition, self.total)
            return op("Slice", ones_then_mask, start, op("Add", start, self.length), [1])

        is_first = op.cast(op("Equal", self.total, self.length), INT64)
        is_wide = op.cast(op("Equal", self.total, op.axis_length(self.past[0][0], 2)), INT64)
        real = mask_tail_if(is_first)
        real_count, count = op("ReduceSum", real, [1]), op("ReduceSum", self.mask, [1])
        self.last = op("Sub", op("Max", real_count, 1), 1)
        slots, ranks = op("CumSum", ones, 1), op("CumSum", real, 1)
        behind = op("Add", real_count, op("Sub", slots, ranks))
        self.destinations = op("Sub", op("Where", op.cast(real, BOOL), ranks, behind, dtype=INT64), 1)
        self.tokens = op("ScatterElements", self.ids, self.destinations, self.ids, axis=1)
        earlier = op("Sub", count, real_count)
        self.positions = op("Add", earlier, op("Min", op("Sub", slots, 1), self.last))
        int32 = np.dtype(np.int32)
        self.lengths = [op.cast(op("Squeeze", op("Add", earlier, self.last), [1]), int32)]
        self.lengths.append(op.cast(op("Squeeze", self.total, [0]), int32))

        # Padding among later tokens cannot be honoured. Nor can an id out of range, which would wrap or read zeros.
        must_be_real = mask_tail_if(op("Sub", 1, op("Max", is_first, is_wide)))
        strays = op("Abs", op("Sub", self.ids, op("Clip", self.ids, 0, self.config.vocab_size - 1)))
        faults = op(
            "Sub", op("ReduceSum", op("Add", op("Sub", ones, must_be_real), strays), [1]), op("Min", earlier, 0)
        )
        # An index out of range is an error on the CPU, under this name. On CUDA it gives 0, and so NaN logits.
        op.module = "padding is allowed only in the first call, and ids only inside the vocabulary"
        self.guard = op("Gather", op.constant([[1.0]], self.target.dtype), faults)
        op.module = ""

    def attend(self, qkv: Sequence[ir.Value], spec: AttentionSpec, tables: Sequence[ir.Value]) -> ir.Value:
        split = qkv[0].producer()
        is_packed = split is not None and split.op_type == "Split" and list(split.outputs) == list(qkv)
        mixed, *present = self.op.several(
            f"{MICROSOFT}.GroupQueryAttention",
            *([split.inputs[0], None, None] if split and is_packed else qkv),
            *self.past[len(self.present)],
            *self.lengths,
            *tables,
            count=3,
            num_heads=self.config.n_heads,
            kv_num_heads=self.config.kv_heads,
            scale=spec.scale,
            local_window_size=spec.window or -1,
            do_rotary=int(bool(tables)),
            rotary_interleaved=int(bool(tables)),
        )
        self.present.append(present)
        return mixed

    def select(self, hidden: ir.Value) -> ir.Value:
        columns = self.last if self.target.logits == "last" else self.destinations
        return self.op("Div", self.gather_tokens(hidden, columns), self.guard)


class StandardAttention(AttentionLowering):
    """Within TensorRT's limits: four axes, the cache outside the operator, and an explicit mask. Any mask is right."""

    def read_mask(self) -> None:
        op = self.op
        self.start = op("Sub", self.total, self.length)
        self.ranks = op("Max", op("Sub", op("CumSum", self.mask, 1), 1), 0)
        self.slots = op("Unsqueeze", op("Range", 0, op("Squeeze", self.total, [0]), 1), [0])
        self.tokens, self.positions = self.ids, self.newest(self.ranks)
        self.masks: dict[int | None, ir.Value] = {}

    def newest(self, columns: ir.Value) -> ir.Value:
        return self.op("Slice", columns, self.start, [_END], [1])

    def visible(self, window: int | None) -> ir.Value:
        op = self.op
        if window not in self.masks:
            keys, queries = op("Unsqueeze", self.slots, [1]), op("Unsqueeze", self.newest(self.slots), [2])
            seen = op("And", op("LessOrEqual", keys, queries), op("Unsqueeze", op.cast(self.mask, BOOL), [1]))
            if window:
                distance = op("Sub", op("Unsqueeze", self.positions, [2]), op("Unsqueeze", self.ranks, [1]))
                seen = op("And", seen, op("Less", distance, window))
            seen = op("Unsqueeze", op("Or", seen, op("Equal", keys, queries)), [1])  # an empty row would give NaN
            self.masks[window] = op("Concat", *[seen] * (self.config.n_heads // self.config.kv_heads), axis=2)
        return self.masks[window]

    def attend(self, qkv: Sequence[ir.Value], spec: AttentionSpec, tables: Sequence[ir.Value]) -> ir.Value:
        op, size = self.op, spec.head_dim
        q, k, v = (op("Transpose", op("Reshape", x, [0, 0, -1, size]), perm=[0, 2, 1, 3]) for x in qkv)
        if tables:
            q, k = (op("RotaryEmbedding", x, *tables, self.positions, interleaved=1) for x in (q, k))
        present = [
            op("Concat", past, new, axis=2) for past, new in zip(self.past[len(self.present)], (k, v), strict=True)
        ]
        self.present.append(present)
        # The queries that share a key head are laid end to end, so that no runtime need repeat the cache.
        grouped = op("Reshape", q, [0, self.config.kv_heads, -1, size])
        mixed = op("Attention", grouped, *present, self.visible(spec.window), scale=spec.scale)
        heads = op("Reshape", mixed, [0, self.config.n_heads, -1, size])
        return op("Reshape", op("Transpose", heads, perm=[0, 2, 1, 3]), [0, 0, -1])

    def select(self, hidden: ir.Value) -> ir.Value:
        if self.target.logits == "all":
            return hidden
        op = self.op
        real_slots = op("Mul", self.newest(self.mask), op("Sub", self.newest(self.slots), self.start))
        return self.gather_tokens(hidden, op("ReduceMax", real_slots, [1]))
