"""The things that can be verified, behind one interface."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from isologit.convert.checkpoint import Checkpoint
from isologit.convert.hf import hf_tensors
from isologit.errors import InputError
from isologit.formats.dtypes import FLOATS, short_name
from isologit.formats.lazy import Tensors
from isologit.models.config import Config
from isologit.parity.native_model import NativeModel
from isologit.parity.probe import Row, Scenario
from isologit.parity.reference import Reference, open_reference
from isologit.parity.report import Check
from isologit.parity.torch_model import TorchModel, Trace
from isologit.parity.weights import Stored, is_lossy
from isologit.runtime.modules import ModuleRunner
from isologit.runtime.runner import Runner

Played = list[list[Tensor]]
"""For each scenario, the logits of each call."""


class Subject(ABC):
    provider: str
    precision = "fp32"
    activations = "fp32"
    label: str | None = None  # for the precision, where it is a mix
    config: Config | None = None  # what it claims to be
    has_cache = takes_positions = False
    takes_left_padding = all_logits = True
    computed_weights = False  # True if they are not simply the source's, rounded
    wide_head: int | None = None  # its rows, if it is held to what a head of 8 bits loses
    notes: Sequence[str] = ()
    size_bytes: int | None = None

    @abstractmethod
    def play(self, scenarios: Sequence[Scenario]) -> Played: ...

    def adopt(self, reference: Reference) -> None:  # noqa: B027
        """Learn what is known only beside the reference, such as whether the stored type loses anything."""

    def twin(self, reference: Reference) -> "Subject | None":
        """The same structure in fp32 with the source's exact weights. Lower precisions would hide its faults."""
        return self if self.precision == "fp32" else None

    def stored(self, reference: Reference) -> dict[str, Stored] | None:
        return None

    def expected(self, reference: Reference) -> Tensors:
        return reference.checkpoint.with_head()

    def settings(self) -> dict[str, Any]:
        return {}

    def static_checks(self) -> list[Check]:
        return []

    def trace(self, row: Row, forced: Trace) -> Trace:
        return {}


def play_on(runner: Runner, scenarios: Sequence[Scenario]) -> Iterator[list[Tensor]]:
    for scenario in scenarios:
        batches = scenario.batches()
        runner.reset(len(scenario.rows), sum(tokens.shape[1] for tokens, _ in batches))
        yield [torch.tensor(runner.feed(tokens, mask)) for tokens, mask in batches]


def lowest_precision(stored: Tensors, expected: Tensors) -> str:
    lossy = {short_name(tensor.dtype) for name, tensor in stored.items() if is_lossy(tensor, expected.get(name))}
    return next((name for name in reversed(FLOATS) if name in lossy), "fp32")


class CheckpointSubject(Subject):
    """A native checkpoint in the reference module, or a Hugging Face folder in transformers."""

    takes_positions = True

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.checkpoint, self.config = checkpoint, checkpoint.config
        self.model: TorchModel
        if checkpoint.format == "hf":
            loaded = open_reference(checkpoint)
            self.model, self.checkpoint = loaded.model, loaded.checkpoint
            self.model.device, self.provider = device, f"transformers ({device.type})"
        else:
            self.model, self.provider, self.has_cache = NativeModel(checkpoint, device), f"torch ({device.type})", True

    def adopt(self, reference: Reference) -> None:
        self.precision = self.activations = lowest_precision(self.checkpoint.tensors, reference.checkpoint.tensors)

    def play(self, scenarios: Sequence[Scenario]) -> Played:
        single = [s.rows[0] for s in scenarios if len(s.calls) == len(s.rows) == 1]
        logits = iter(self.model.logits([(row.tokens, row.positions) for row in single]) if single else [])
        played: Played = []
        for scenario in scenarios:
            if len(scenario.calls) == len(scenario.rows) == 1:
                played.append([next(logits)[None]])
            else:
                assert isinstance(self.model, NativeModel)
                with self.model.running():
                    played += play_on(ModuleRunner(self.model.module, self.model.device), [scenario])
        return played

    def twin(self, reference: Reference) -> Subject:
        if self.precision == "fp32":
            return self
        ours, exact = self.checkpoint.tensors, reference.checkpoint.with_head()
        tensors = {n: exact[n] if n in exact and exact[n].shape == t.shape else t for n, t in ours.items()}
        twin, checkpoint = copy(self), replace(self.checkpoint, tensors=tensors)
        twin.model = copy(self.model)
        in_transformers = checkpoint.format == "hf"
        head = {"lm_head.weight": tensors[checkpoint.head]}
        twin.model.weights = head | hf_tensors(checkpoint) if in_transformers else checkpoint.with_head()
        return twin

    def stored(self, reference: Reference) -> dict[str, Stored]:
        return {name: Stored(tensor) for name, tensor in self.checkpoint.with_head().items()}

    def settings(self) -> dict[str, Any]:
        return self.model.settings()

    def trace(self, row: Row, forced: Trace) -> Trace:
        return self.model.trace(row.tokens, row.positions, forced)


class CallableSubject(Subject):
    """Any function from a (batch, length) tensor of tokens to logits."""

    def __init__(self, function: Callable[[Tensor], Any], precision: str, device: torch.device) -> None:
        self.function, self.device, self.precision = function, device, precision
        self.activations = precision if precision in FLOATS else "fp32"
        self.provider = f"the callable ({device.type})"

    def adopt(self, reference: Reference) -> None:
        self.vocabulary = reference.checkpoint.config.vocab_size

    def play(self, scenarios: Sequence[Scenario]) -> Played:
        return [[self._call(scenario.rows[0])] for scenario in scenarios]

    @torch.no_grad()
    def _call(self, row: Row) -> Tensor:
        result = self.function(torch.tensor([row.tokens], device=self.device))
        logits = torch.as_tensor(getattr(result, "logits", result)).float().cpu()
        if logits.shape != (wanted := (1, len(row.tokens), self.vocabulary)):
            raise InputError(f"The callable returned the shape {tuple(logits.shape)}. Return logits of shape {wanted}.")
        return logits


def differing_settings(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    def same(a: Any, b: Any) -> bool:
        return math.isclose(a, b, rel_tol=1e-6) if isinstance(a, float) else bool(a == b)  # ONNX keeps floats in fp32

    return {key: (value, theirs[key]) for key, value in ours.items() if not same(value, theirs[key])}
