"""A floating-point export: the weights stream to disk while the graph is captured."""

from pathlib import Path

from isologit.convert.checkpoint import Checkpoint
from isologit.export.data_file import DataFile
from isologit.export.target import Target
from isologit.formats.shards import total_bytes
from isologit.terminal import progress


def write_float_graph(graph: Path, checkpoint: Checkpoint, target: Target) -> bool:
    """Returns whether attention is the fused operator."""
    tensors = checkpoint.cast(target.dtype).tensors
    with (
        progress("Writing weights", total_bytes(tensors)) as advance,
        DataFile(graph.with_name(f"{graph.name}_data"), advance) as data,
    ):
        data.write_ahead(tensors)
        # These import torch, which takes about as long as the writing does.
        from isologit.export.capture import capture
        from isologit.export.fuse import fuse
        from isologit.export.lower import write_graph
        from isologit.runtime.modules import meta_module

        ops = fuse(capture(meta_module(checkpoint)), target.runtime_operators)
        return write_graph(graph, ops, checkpoint.config, target, data, tensors, {})
