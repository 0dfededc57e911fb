"""Name the first module that differs, and the mistake that explains it."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isologit.convert.checkpoint import Checkpoint
from isologit.export.names import ROPE_TABLES, is_within
from isologit.export.rope_tables import rope_tables
from isologit.formats.dtypes import FP32
from isologit.formats.lazy import Tensors
from isologit.models.attention import Step
from isologit.models.config import ModelArgs
from isologit.models.rope import Rope
from isologit.parity.metrics import ERROR_MARGIN, noise_floor, noisy_arithmetic
from isologit.parity.native_model import NativeModel
from isologit.parity.probe import Row
from isologit.parity.reference import Reference
from isologit.parity.report import LayerError
from isologit.parity.subject import Subject
from isologit.parity.suspects import config_faults, describe_setting, label, module_faults, tensor_faults
from isologit.parity.torch_model import Trace
from isologit.parity.weights import Stored, bad_rows, matches


@dataclass
class Evidence:
    """What the gate found, apart from logits."""

    stored: dict[str, Stored] = field(default_factory=dict)
    expected: Tensors = field(default_factory=dict)
    differing: list[str] = field(default_factory=list)
    settings: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # the artifact's value, then the right one
    computed: bool = False


def _distance(expected: Tensor, actual: Tensor) -> float:
    if expected.shape[-1] != actual.shape[-1] or not actual.isfinite().all():
        return math.inf
    return float((expected[:, -actual.shape[1] :] - actual).abs().max())


class Examination:
    """Gives each module of the subject the reference's own input."""

    def __init__(self, reference: Reference, subject: Subject, row: Row) -> None:
        self.reference, self.subject, self.row = reference, subject, row
        self.inputs: Trace = {}
        self.truth = reference.model.trace(row.tokens, row.positions, inputs=self.inputs)
        self.seen = subject.trace(row, self.truth)
        noisy = (
            reference.model.trace(row.tokens, row.positions, self.truth, noisy_arithmetic("fp32")) if self.seen else {}
        )
        self.layers = [
            LayerError(
                site,
                _distance(right, self.seen[site]),
                noise_floor(_distance(right, noisy[site]), float(right.abs().max())),
            )
            for site, right in self.truth.items()
            if site in self.seen
        ]

    def diagnose(self, evidence: Evidence) -> tuple[str | None, str | None]:
        """The module, and a sentence about it."""
        sites = list(self.truth)
        layers = [site for site in sites if "." in site]

        def owner(name: str) -> str | None:
            return layers[1] if name in ROPE_TABLES else next((site for site in sites if is_within(name, site)), None)

        loud = next((layer for layer in self.layers if layer.error > ERROR_MARGIN * layer.noise), None)
        owners = {owner(name): name for name in reversed(evidence.differing)}
        site = next((site for site in sites if site in owners or (loud and site == loud.module)), None)
        cause = None
        if site in owners:
            cause = self._explain_weight(owners[site], site or "", evidence)
        elif loud:
            cause = self._explain_behaviour(loud, evidence)
        if cause is None and evidence.settings:
            key, (found, right) = next(iter(evidence.settings.items()))
            if key == "windows" and len(found) != len(right):
                key, found, right = "the number of layers", len(found), len(right)
            elif key == "windows":
                attentions = layers[1::4]
                site = site or next(name for name, a, b in zip(attentions, found, right, strict=True) if a != b)
            elif key == "norm_eps":
                site = site or layers[0]
            cause = describe_setting(key, found, right)
        if site is None:
            return None, cause
        return site, f"{site} differs first: {cause or 'none of the usual mistakes explains it'}"

    def _claims(self, evidence: Evidence) -> dict[str, Any]:
        claimed = vars(self.subject.config) if self.subject.config else {}
        return {**claimed, **{key: found for key, (found, _) in evidence.settings.items()}}

    def _explain_weight(self, name: str, site: str, evidence: Evidence) -> str:
        checkpoint, expected, short = self.reference.checkpoint, evidence.expected, label(name, site)
        if name not in expected or name not in evidence.stored:
            return f"{short} is {'missing' if name in expected else 'not in the source'}"
        stored, right = evidence.stored[name], expected[name]
        if stored.tensor.shape != right.shape:
            return f"{short} has the shape {list(stored.tensor.shape)}, and should have {list(right.shape)}"

        def is_stored(key: str, candidate: Any) -> bool:
            return key in evidence.stored and matches(key, evidence.stored[key], candidate, evidence.computed)

        if name in ROPE_TABLES:
            for description, config in config_faults(checkpoint.config, self._claims(evidence)):
                assert isinstance(config, ModelArgs)
                rope = Rope(config.head_size, config.rope_theta, config.rope_scaling)
                if is_stored(name, rope_tables(rope, right.shape[0], rope.head_dim)[name]):
                    return description
        for other, tensor in expected.items():
            if other != name and tensor.shape == right.shape and is_stored(name, tensor):
                if is_stored(other, right):
                    return f"{short} and {label(other, site)} are swapped"
                if (name, other) == (checkpoint.architecture.head, checkpoint.architecture.embedding):
                    return "the head is a stale tie: it equals the embedding, and the source has a head of its own"
                return f"{short} holds {label(other, site)}"
        for description, tensor in tensor_faults(name, site, expected, checkpoint.config):
            if is_stored(name, tensor):
                return description
        if name == checkpoint.architecture.head and checkpoint.config.tie_embeddings:
            return "the head is stale: the source ties it to the embedding, and this one differs"
        return f"{short} {_describe_difference(name, stored, evidence)}"

    def _explain_behaviour(self, layer: LayerError, evidence: Evidence) -> str | None:
        """Find the mistake that turns the correct module's output into the one that was seen.

        If our own table or parser is at fault, ours is not the correct module, so seek the change that repairs it.
        """
        site, checkpoint = layer.module, self.reference.checkpoint
        bound = ERROR_MARGIN * layer.noise if math.isfinite(layer.error) else 0.0
        ours_is_right = _distance(self.truth[site], self._run(checkpoint, site)) <= bound
        goal = self.seen[site] if ours_is_right else self.truth[site]
        for description, variant in self._variants(site, evidence):
            with suppress(RuntimeError):  # a claimed setting that these weights do not fit
                if _distance(self._run(variant, site), goal) <= min(bound, layer.error / 4):
                    return ("" if ours_is_right else "isologit's reading of the source fits only if ") + description
        return None

    def _variants(self, site: str, evidence: Evidence) -> Iterator[tuple[str, Checkpoint]]:
        checkpoint = self.reference.checkpoint
        rows = checkpoint.architecture.rows
        names = [row.natives for row in rows(checkpoint.config)]
        for description, config in config_faults(checkpoint.config, self._claims(evidence)):
            if [row.natives for row in rows(config)] == names:
                yield description, replace(checkpoint, config=config)
        for description, changed in module_faults(site, checkpoint.tensors, checkpoint.config):
            yield description, replace(checkpoint, tensors=checkpoint.tensors | changed)

    def _run(self, checkpoint: Checkpoint, site: str) -> Tensor:
        model, tokens = NativeModel(checkpoint), torch.tensor([self.row.tokens])
        module = model.sites[site]
        step = Step(tokens, None, None, torch.tensor([self.row.positions]) if self.row.positions else None)
        with model.running():
            out: Tensor = module(self.inputs[site], *((step, 0) if hasattr(module, "spec") else ()))
        return out


def _describe_difference(name: str, stored: Stored, evidence: Evidence) -> str:
    right = evidence.expected[name]
    rows = list(islice(bad_rows(name, stored, right, evidence.computed), 100))
    actual, wanted = (
        side.read(rows[0], min(rows[0] + 64, right.shape[0])).astype(FP32) for side in (stored.tensor, right)
    )
    if not np.isfinite(actual).all():
        return f"has a value that is not finite, from row {rows[0]}"
    factor = float(np.vdot(actual, wanted) / (np.vdot(wanted, wanted) or 1))
    if len(rows) > 1 and abs(factor - 1) > 1e-4 and np.allclose(actual, factor * wanted, rtol=1e-2, atol=0):
        return f"is {factor:.4g} times the source's"
    if len(rows) == 1:
        return f"differs from the source's in row {rows[0]}"
    return f"differs from the source's in {'100 or more' if len(rows) == 100 else len(rows)} rows, from row {rows[0]}"
