"""`isologit export program`."""

from pathlib import Path

import torch

from isologit.commands.publish import Written, output_path, publish
from isologit.convert.source import open_checkpoint
from isologit.export.program import write_compiled_step, write_program
from isologit.formats.dtypes import parse_dtype, short_name
from isologit.formats.hub import Source
from isologit.formats.manifest import Manifest
from isologit.formats.origin import note_built_here
from isologit.formats.shards import total_bytes
from isologit.runtime.modules import resident_module
from isologit.runtime.program_runner import COMPILED, PROGRAM


def export_program(
    source: Source,
    out: Source | None = None,
    *,
    precision: str = "fp32",
    compile: bool = False,
    adapter: Source | None = None,
    revision: str | None = None,
    force: bool = False,
    verify: bool = True,
) -> Written:
    """Write `model.pt2`. With `compile`, also an AOTInductor package for the GPU if there is one, or else the CPU."""
    dtype = parse_dtype(precision)
    checkpoint = open_checkpoint(source, revision, adapter)
    config = checkpoint.config
    device = ("cuda" if torch.cuda.is_available() else "cpu") if compile else None

    def write(folder: Path) -> Manifest:
        model = resident_module(checkpoint, dtype, torch.device("cpu"))
        write_program(folder / PROGRAM, model)
        if device:
            write_compiled_step(folder / COMPILED, model.to(device))
        for path in folder.glob("*.pt2"):
            note_built_here(path)
        cache = {"tensors": 2 * config.n_layers, "heads": config.kv_heads, "head_dim": config.head_size}
        return checkpoint.new_manifest("program", precision=short_name(dtype), compiled_for=device, cache=cache)

    path = output_path(out, checkpoint, f"-program-{short_name(dtype)}")
    return publish(
        checkpoint, path, write, (1 + compile) * total_bytes(checkpoint.cast(dtype).tensors), force=force, verify=verify
    )
