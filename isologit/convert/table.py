"""Name-mapping tables. A row's transform knows its inverse, so one table serves both directions."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from isologit.errors import InputError
from isologit.formats.dtypes import FLOATS, FP32, FP64, Array
from isologit.formats.lazy import LazyTensor, Tensors, concatenate, filled
from isologit.terminal import one_line

Shape = tuple[int, ...]
_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:_orig_mod|module|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_QUANTISED = re.compile(r"\.(qweight|qzeros|g_idx|weight_scale|weight_scale_inv|weight_packed|absmax|SCB)$")


class Transform:
    """The identity, and the base of the others."""

    description = ""

    def forward(self, tensor: LazyTensor) -> LazyTensor:
        return tensor

    def inverse(self, tensor: LazyTensor) -> LazyTensor:
        return tensor


class Transpose(Transform):
    description = "transposed"

    def forward(self, tensor: LazyTensor) -> LazyTensor:
        return tensor.transposed()

    inverse = forward


@dataclass(frozen=True)
class PairRows(Transform):
    """Hugging Face's RoPE pairs channel i of a head with channel i + head_dim / 2. Ours pairs neighbours."""

    head_dim: int
    description = "rows reordered within each head"

    def forward(self, tensor: LazyTensor) -> LazyTensor:
        return self._swap(tensor, 2, self.head_dim // 2)

    def inverse(self, tensor: LazyTensor) -> LazyTensor:
        return self._swap(tensor, self.head_dim // 2, 2)

    def _swap(self, tensor: LazyTensor, outer: int, inner: int) -> LazyTensor:
        def swap(rows: Array) -> Array:
            return rows.reshape(-1, outer, inner, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)

        return tensor.map(swap, group=self.head_dim)


SAME, TRANSPOSE = Transform(), Transpose()


@dataclass(frozen=True)
class Row:
    """One source tensor. After the transform it is cut into equal native parts, each of `shape`."""

    source: str
    natives: Sequence[str]
    shape: Shape
    transform: Transform = SAME

    def source_shape(self) -> Shape:
        return self.to_source({name: filled(self.shape, FP32) for name in self.natives}).shape

    def to_native(self, tensor: LazyTensor) -> Tensors:
        whole, rows = self.transform.forward(tensor), self.shape[0]
        return {name: whole.rows(n * rows, (n + 1) * rows) for n, name in enumerate(self.natives)}

    def to_source(self, tensors: Tensors) -> LazyTensor:
        return self.transform.inverse(concatenate([tensors[name] for name in self.natives]))


def linear(source: str, natives: Sequence[str], shape: Shape, transform: Transform, bias: bool) -> list[Row]:
    """The rows of a matrix and, if it has one, of its bias, which moves with the matrix's rows."""
    rows = [Row(f"{source}.weight", [f"{name}.weight" for name in natives], shape, transform)]
    if bias:
        along = SAME if transform is TRANSPOSE else transform
        rows.append(Row(f"{source}.bias", [f"{name}.bias" for name in natives], shape[:1], along))
    return rows


def native_rows(rows: Iterable[Row]) -> list[Row]:
    """The table of a file that already has the native names and layout."""
    return [Row(name, [name], row.shape) for row in rows for name in row.natives]


def to_native(rows: Sequence[Row], tensors: Tensors, where: object) -> Tensors:
    """Map every tensor, or report in one message all that are missing, unexpected or misshapen."""
    expected = {row.source: row.source_shape() for row in rows}
    problems = {
        "missing": [name for name in expected if name not in tensors],
        "unexpected": [name for name in tensors if name not in expected],
        "misshapen": [
            f"{name} is {list(tensors[name].shape)} and should be {list(shape)}"
            for name, shape in expected.items()
            if name in tensors and tensors[name].shape != shape
        ],
    }
    if any(problems.values()):
        found = "; ".join(f"{kind}: {fold_layers(names)}" for kind, names in problems.items() if names)
        raise InputError(
            f"The weights in {where} do not fit its config ({found}). "
            "Check that both come from the same model, and that it is a causal language model."
        )
    for name, tensor in tensors.items():
        if tensor.dtype not in (*FLOATS.values(), FP64):
            raise _quantised(f"{name} is {tensor.dtype.name}", where)
    return {name: part for row in rows for name, part in row.to_native(tensors[row.source]).items()}


def to_source(rows: Iterable[Row], tensors: Tensors) -> Tensors:
    return {row.source: row.to_source(tensors) for row in rows}


def tidy_names(tensors: Tensors, where: object, renames: Mapping[str, str], dropped: str) -> Tensors:
    """Remove wrappers' prefixes, apply regular-expression renames, and drop the names that match `dropped`."""
    originals: dict[str, str] = {}
    for original in tensors:
        if _QUANTISED.search(original):
            raise _quantised(f"it has {original!r:.200}", where)
        name = _WRAPPERS.sub("", original)
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        if originals.setdefault(name, original) != original:
            raise InputError(f"{where} has both {originals[name]!r} and {original!r}, which collide. Remove one.")
    return {name: tensors[original] for name, original in originals.items() if not re.search(dropped, name)}


def _quantised(evidence: str, where: object) -> InputError:
    return InputError(f"{where} is quantised ({evidence}), and a cast would not undo that. Use the unquantised model.")


def fold_layers(names: Iterable[str], most: int = 12) -> str:
    """Write names that differ only in their layer as one, such as `layers.{0-29}.wq`."""
    layers: dict[tuple[str, str], list[int]] = defaultdict(list)
    for name in names:
        if match := re.fullmatch(r"(.*?\.)([0-9]{1,6})(\..*)", name):
            layers[match[1], match[3]].append(int(match[2]))
        else:
            layers[name, ""] = []
    folded = [one_line(f"{before}{_number_set(numbers)}{after}"[:200]) for (before, after), numbers in layers.items()]
    return ", ".join(folded[:most]) + (f" and {len(folded) - most} more" if len(folded) > most else "")


def _number_set(numbers: list[int]) -> str:
    if len(numbers) < 2:
        return "".join(map(str, numbers))
    first, last = min(numbers), max(numbers)
    return f"{{{first}-{last}}}" if last - first + 1 == len(numbers) else f"{{{','.join(map(str, sorted(numbers)))}}}"
