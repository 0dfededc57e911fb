"""`isologit inspect`: what a checkpoint is and how it would map, without reading its weights."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from isologit.convert.architecture import Architecture
from isologit.convert.hf import hf_names, read_hf_config
from isologit.convert.native import manifest_model
from isologit.convert.table import Row, fold_layers, native_rows, tidy_names, to_native
from isologit.errors import InputError
from isologit.export.target import BITS, quantised_bytes
from isologit.formats.dtypes import short_name
from isologit.formats.file_names import CONFIG
from isologit.formats.hub import Location, Source, locate, tokenizer_only
from isologit.formats.lazy import Tensors
from isologit.formats.manifest import has_manifest, read_manifest
from isologit.formats.remote import remote_headers
from isologit.formats.shards import read_weights, total_bytes
from isologit.models.settings import build
from isologit.terminal import one_line, size_text


@dataclass
class Inspection:
    source: str
    format: str
    architecture: str
    parameters: int = 0
    dtypes: dict[str, int] = field(default_factory=dict)  # parameters of each type
    mapping: dict[str, list[str]] = field(default_factory=dict)  # stored name to native names; none if dropped
    transforms: dict[str, str] = field(default_factory=dict)
    bytes_needed: dict[str, int] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [
            f"Source:        {self.source}",
            f"Format:        {self.format}",
            f"Architecture:  {self.architecture}",
            f"Parameters:    {self.parameters:,} ({', '.join(f'{n:,} {name}' for name, n in self.dtypes.items())})",
            f"Disk needed:   {', '.join(f'{size_text(n)} as {name}' for name, n in self.bytes_needed.items())}",
        ]
        groups: dict[str, list[str]] = {}
        for name in self.mapping:
            groups.setdefault(_any_layer(name), []).append(name)
        folded = {fold_layers(names): names[0] for names in groups.values()}
        for label, name in folded.items():
            target = ", ".join(map(_any_layer, self.mapping[name])) or "dropped"
            how = f" ({self.transforms[name]})" if self.transforms.get(name) else ""
            lines.append(f"  {label:{max(map(len, folded))}}  ->  {target}{how}")
        return "\n".join(one_line(line) for line in (*lines, *self.problems))


def _any_layer(name: str) -> str:
    return re.sub(r"\.[0-9]+\.", ".N.", name, count=1)


def inspect(source: Source, *, revision: str | None = None) -> Inspection:
    location = locate(source, revision, wanted=tokenizer_only)
    folder = location.folder
    manifest = read_manifest(folder) if has_manifest(folder) else None
    if manifest and manifest.kind in ("onnx", "program"):
        raise InputError(
            f"{folder} is an export ({manifest.kind}), which its isologit.json describes. Name a checkpoint."
        )
    is_training_file = location.file and location.file.suffix in (".pt", ".pth")
    if is_training_file or (manifest.kind == "dcp" if manifest else not (folder / CONFIG).exists()):
        return _inspect_training(location)
    stored = remote_headers(location) if location.repo else read_weights(folder)
    if manifest and manifest.kind == "native":
        architecture, config, _ = manifest_model(manifest, folder)
        tidied, rows = tidy_names(stored, folder, {}, architecture.stale), native_rows(architecture.rows(config))
        return _describe(location, "native", architecture, stored, tidied, rows)
    architecture, config, _ = read_hf_config(folder)
    tidied = hf_names(architecture, stored, folder)
    if config.tie_embeddings and "lm_head.weight" in tidied:  # whether it is a copy cannot be told from the header
        config = replace(config, tie_embeddings=False)
    return _describe(location, "Hugging Face", architecture, stored, tidied, architecture.rows(config))


def _inspect_training(location: Location) -> Inspection:
    from isologit.convert.training.files import read_training_files
    from isologit.convert.training.infer import infer

    where, files = location.file or location.folder, read_training_files(location)
    tensors = files.tidied(where)
    found = infer(files, tensors, {}, where)
    needed = found.options_needed
    if "n_heads" in found.needed:  # any count that fits the shapes gives the same names
        found = infer(files, tensors, {"n_heads": 1} if found.architecture.name == "gpt2" else {"head_dim": 2}, where)
    has_head = not {found.architecture.head, "lm_head.weight"}.isdisjoint(tensors)
    rows = found.rows(build(found.architecture.config_class, {**found.values, "tie_embeddings": not has_head}))
    tidied = tidy_names(tensors, where, {}, found.architecture.stale)
    result = _describe(location, found.format, found.architecture, files.tensors, tidied, rows)
    result.problems += [f"To import it, add: {needed}"] if needed else []
    return result


def _describe(
    location: Location,
    format: str,
    architecture: Architecture[Any],
    stored: Tensors,
    tidied: Tensors,
    rows: Iterable[Row],
) -> Inspection:
    result = Inspection(location.repo or str(location.file or location.folder), format, architecture.name)
    table = {row.source: row for row in rows}
    renamed = {id(tensor): name for name, tensor in tidied.items()}
    for name, tensor in stored.items():
        row = table.get(renamed.get(id(tensor), ""))
        if row or id(tensor) not in renamed:
            result.mapping[name] = list(row.natives) if row else []
            result.transforms[name] = row.transform.description if row else ""
    dtypes: Counter[str] = Counter()
    for tensor in tidied.values():
        dtypes[short_name(tensor.dtype)] += tensor.size
    result.parameters, result.dtypes = dtypes.total(), dict(dtypes)
    head = next((math.prod(row.shape) for row in table.values()), 0)  # it has the embedding's shape
    result.bytes_needed = {
        "stored": total_bytes(tidied),
        "fp32": 4 * result.parameters,
        "fp16 or bf16": 2 * result.parameters,
    }
    result.bytes_needed |= {name: quantised_bytes(result.parameters, head, bits) for name, bits in BITS.items()}
    try:
        to_native(list(table.values()), tidied, result.source)
    except InputError as error:
        result.problems.append(str(error))
    return result
