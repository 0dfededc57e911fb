"""What an ONNX export is for, and which combinations exist."""

from dataclasses import dataclass

from isologit.errors import InputError
from isologit.formats.dtypes import FLOATS, DType
from isologit.formats.file_names import GRAPH

PRECISIONS = {
    "cpu": ("fp32", "int8", "int4"),
    "cuda": ("fp16", "bf16", "fp32", "int8", "int4"),
    "portable": ("fp32", "fp16", "bf16"),
}
BITS = {"int8": 8, "int4": 4}
LAYOUTS = ("standard", "transformers.js")
_JS_DTYPES = {"fp32": "fp32", "fp16": "fp16", "int8": "q8", "int4": "q4", "mixed": "q4"}
_JS_SUFFIXES = {"fp32": "", "fp16": "_fp16", "q8": "_quantized", "q4": "_q4"}


@dataclass(frozen=True)
class Target:
    name: str
    precision: str  # `mixed` under a KL budget
    activations: str
    logits: str = "all"
    layout: str = "standard"

    @property
    def dtype(self) -> DType:
        return FLOATS[self.activations]

    @property
    def quantised(self) -> bool:
        return self.precision not in FLOATS

    @property
    def runtime_operators(self) -> bool:
        return self.name != "portable"

    @property
    def js_dtype(self) -> str:
        return _JS_DTYPES[self.precision]

    @property
    def graph_file(self) -> str:
        return GRAPH if self.layout == "standard" else f"onnx/model{_JS_SUFFIXES[self.js_dtype]}.onnx"

    def fuses_attention(self, head_size: int, rotary: bool) -> bool:
        """Whether GroupQueryAttention can serve. It has no fp32 kernel on CUDA."""
        has_kernel = self.name == "cpu" or (self.name == "cuda" and self.activations != "fp32" and head_size <= 256)
        return has_kernel and head_size % (16 if rotary else 8) == 0


def quantised_bytes(weights: int, in_head: int, bits: int) -> int:
    """About the size of a default export: at most, the head has 8 bits. A block of 32 or 64 has a 16-bit scale."""
    return int(in_head * 8.5 + (weights - in_head) * (bits + bits / 16)) // 8


def choose_target(
    name: str, precision: str | None, activations: str | None, logits: str, layout: str, has_budget: bool
) -> Target:
    for option, value, allowed in (
        ("target", name, PRECISIONS),
        ("precision", precision or "fp32", PRECISIONS["cuda"]),
        ("activations", activations or "fp16", ("fp16", "bf16")),
        ("logits", logits, ("all", "last")),
        ("layout", layout, LAYOUTS),
    ):
        if value not in allowed:
            raise InputError(f"--{option} is {value!r}. Use one of {', '.join(allowed)}.")
    if has_budget and not precision and name != "portable":
        precision = "mixed"
    precision = precision or PRECISIONS[name][0]
    if precision not in (*PRECISIONS[name], "mixed"):
        nearest = f"--target {'cpu' if precision in BITS else 'cuda'} --precision {precision}"
        raise InputError(f"--target {name} takes {', '.join(PRECISIONS[name])}. The nearest that works is {nearest}.")
    if activations and (name != "cuda" or precision in FLOATS):
        raise InputError("--activations goes with --target cuda and --precision int8 or int4. Leave it out.")
    if layout != "standard" and "bf16" in (precision, activations):
        raise InputError("transformers.js has no bf16. Use fp16 or fp32.")
    activations = precision if precision in FLOATS else activations or PRECISIONS[name][0]
    return Target(name, precision, activations, logits, layout)
