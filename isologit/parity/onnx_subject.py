"""ONNX exports under test: ours in full, and other tools' by their logits."""

from collections.abc import Sequence
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from isologit.convert.native import manifest_model
from isologit.export.cuda_rules import cuda_problems
from isologit.export.names import named_rows, parts
from isologit.export.quantise.rotation import loud_channels, rotated, unrotated
from isologit.export.target import BITS
from isologit.formats.lazy import Tensors
from isologit.formats.onnx_file import attributes, read_graph
from isologit.parity.graph_contents import stored_settings, stored_weights
from isologit.parity.graph_surgery import Graph, cut_at_sites, exact_twin, widened
from isologit.parity.probe import Row, Scenario
from isologit.parity.reference import Reference
from isologit.parity.report import Check
from isologit.parity.slices import Values, run_in_slices
from isologit.parity.subject import Played, Subject, play_on
from isologit.parity.torch_model import Trace
from isologit.parity.weights import Stored
from isologit.runtime.artifact import Artifact
from isologit.runtime.onnx_runner import PAST, gives_all_logits, has_fused_attention, onnx_runner
from isologit.runtime.runner import Runner
from isologit.runtime.sessions import CPU, CUDA, require_cuda

WHOLE_GRAPH_BYTES = 2 << 30  # beyond this a graph is run in slices on the CPU
_FLOAT_NAMES: dict[int, str] = {onnx.TensorProto.FLOAT16: "fp16", onnx.TensorProto.BFLOAT16: "bf16"}


class ForeignOnnxSubject(Subject):
    has_cache = True

    def __init__(self, artifact: Artifact, device: str) -> None:
        if device == "cuda":
            require_cuda()
        self.artifact, self.device, self.provider = artifact, device, CUDA if device == "cuda" else CPU
        path: Path = artifact.graph_path
        self.graph = Graph(path, read_graph(path))
        model = self.graph.model
        self.size_bytes = sum(file.stat().st_size for file in path.parent.iterdir() if file.name.startswith(path.name))
        self.all_logits = gives_all_logits(model)
        cache_types = (value.type.tensor_type.elem_type for value in model.graph.input if value.name.startswith(PAST))
        self.activations = _FLOAT_NAMES.get(next(cache_types, 0), "fp32")
        bits = [
            attributes(node).get("bits", 4)
            for node in model.graph.node
            if node.op_type in ("MatMulNBits", "GatherBlockQuantized")
        ]
        bits += [8 for node in model.graph.node if node.op_type in ("MatMulInteger", "DequantizeLinear")]
        self.precision = ("int4" if min(bits) <= 4 else "int8") if bits else self.activations
        if not artifact.manifest and has_fused_attention(model):
            self.takes_left_padding = False
            self.notes = ["Left padding was not tried: GroupQueryAttention on its own gets it wrong."]

    @cached_property
    def runner(self) -> Runner:
        return onnx_runner(self.graph.path, self.graph.model, self.device, self.artifact.head_size)

    def play(self, scenarios: Sequence[Scenario]) -> Played:
        return list(play_on(self.runner, scenarios))


class OnnxSubject(ForeignOnnxSubject):
    def __init__(self, artifact: Artifact, device: str) -> None:
        super().__init__(artifact, device)
        assert artifact.manifest
        self.options = artifact.manifest.options
        self.config = manifest_model(artifact.manifest, artifact.folder)[1]
        self.label = "mixed" if self.options.get("max_kl") and self.precision in BITS else None
        self.computed_weights = bool(self.options.get("rotated"))
        size = sum(tensor.nbytes for tensor in self.graph.initializers().values())
        self.running = self.graph
        self.in_slices = device == "cpu" and (size > WHOLE_GRAPH_BYTES or self.activations != "fp32")
        if device == "cpu" and self.activations == "bf16":
            self.running, self.provider = widened(self.graph), f"{CPU} (the fp32 twin: it has no bf16)"
        if device == "cpu" and self.options.get("target") == "cuda":
            self.notes = ["This CUDA graph was not run on a GPU. `isologit verify --device cuda` does that."]

    def adopt(self, reference: Reference) -> None:
        self.reference = reference
        # Four plain bits ruin such a head. Our exports avoid that, so it must not raise their limit.
        if loud_channels(reference.checkpoint) is not None:
            self.wide_head = reference.checkpoint.config.vocab_size

    def play(self, scenarios: Sequence[Scenario]) -> Played:
        if not self.in_slices:
            return super().play(scenarios)
        results = run_in_slices(self.running, [_script(scenario) for scenario in scenarios], ["logits"])
        return [[torch.from_numpy(call["logits"]) for call in script] for script in results]

    def expected(self, reference: Reference) -> Tensors:
        checkpoint = reference.checkpoint
        if self.options.get("rotated"):
            checkpoint = rotated(checkpoint)
        return checkpoint.with_head() | reference.rope_tables

    def twin(self, reference: Reference) -> Subject:
        return self if self.precision == "fp32" else self._with_weights(self.expected(reference))

    def _with_weights(self, tensors: Tensors) -> "OnnxSubject":
        names = {name.partition(":")[0] for name in self.graph.initializers()}
        known = (name for name in names if all(part in tensors for part in parts(name)))
        twin = copy(self)
        twin.running = exact_twin(self.graph, {name: named_rows(name, tensors) for name in known})
        twin.in_slices = True
        return twin

    def stored(self, reference: Reference) -> dict[str, Stored]:
        found = stored_weights(self.graph, self.expected(reference))
        architecture = reference.checkpoint.architecture
        if architecture.embedding in found:
            found.setdefault(architecture.head, found[architecture.embedding])
        return found

    def settings(self) -> dict[str, Any]:
        assert self.config
        return stored_settings(self.graph.model.graph, self.config.norm_eps)

    def static_checks(self) -> list[Check]:
        if self.options.get("target") != "cuda":
            return []
        problems = cuda_problems(self.graph.model)
        detail = (
            problems[0] if problems else f"{len(self.graph.model.graph.node)} nodes have one for their types and shapes"
        )
        return [Check("CUDA kernels", not problems, detail)]

    def trace(self, row: Row, forced: Trace) -> Trace:
        traced = self
        if self.options.get("rotated"):  # the same graph, turned back to the basis that the reference works in
            checkpoint = self.reference.checkpoint
            traced = self._with_weights(unrotated(checkpoint).with_head() | self.reference.rope_tables)
        graph, outputs, late = cut_at_sites(traced.running, forced)
        tokens = np.array([row.tokens])
        inputs: Values = {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}
        for site in outputs:
            inputs[f"forced {site}"] = forced[site][:, -1 if site in late and not self.all_logits else 0 :].numpy()
        ((values,),) = run_in_slices(graph, [[inputs]], list(outputs.values()))
        return {site: torch.from_numpy(values[name]) for site, name in outputs.items()}


def _script(scenario: Scenario) -> list[Values]:
    tokens, masks = zip(*scenario.batches(), strict=True)
    return [{"input_ids": ids, "attention_mask": np.concatenate(masks[: n + 1], 1)} for n, ids in enumerate(tokens)]
