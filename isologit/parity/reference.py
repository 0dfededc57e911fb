"""What an artifact is compared with."""

from dataclasses import dataclass, replace
from functools import cached_property

from isologit.convert.checkpoint import Checkpoint, map_tensors
from isologit.convert.hf import hf_names
from isologit.convert.source import read_checkpoint
from isologit.export.rope_tables import rope_tables
from isologit.formats.dtypes import FP32, FP64, torch_dtype
from isologit.formats.lazy import Tensors
from isologit.parity.native_model import NativeModel
from isologit.parity.torch_model import TorchModel


@dataclass(frozen=True)
class Reference:
    name: str
    model: TorchModel
    checkpoint: Checkpoint  # the model's weights under native names

    @cached_property
    def rope_tables(self) -> Tensors:
        config = self.checkpoint.config
        return rope_tables(self.model.rope, config.context_length, config.head_size) if self.model.rope else {}


def open_reference(source: Checkpoint) -> Reference:
    """transformers for a Hugging Face source. Anything else has no upstream, so the native module judges."""
    location = source.location
    name = (f"{location.repo}@{(location.revision or '')[:7]}" if location.repo else location.name) + (
        f" with the adapter {source.adapter.name}" if source.adapter else ""
    )
    if source.format != "hf":
        return Reference(f"{name} (the native module)", NativeModel(source), source)

    from isologit.parity.upstream import Upstream  # importing transformers' models takes seconds

    base = read_checkpoint(location) if source.adapter else source
    dtypes = {tensor.dtype for tensor in base.tensors.values()}
    stored = dtypes.pop() if len(dtypes) == 1 else FP64 if FP64 in dtypes else FP32
    model = Upstream(
        location.folder,
        torch_dtype(stored),
        source.adapter.folder if source.adapter else None,
        source.config.vocab_size,
    )
    if source.adapter:  # peft never forms the merged weights; its logits are what proves ours
        return Reference(f"{name} (peft)", model, source)
    architecture, tensors = source.architecture, hf_names(source.architecture, model.weights, location.folder)
    if source.config.tie_embeddings:
        del tensors["lm_head.weight"]
    _, tensors = map_tensors(architecture, source.config, architecture.rows, tensors, location.folder)
    return Reference(f"{name} (transformers)", model, replace(source, tensors=tensors))
