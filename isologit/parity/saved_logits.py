"""The check against logits that users save from their own training code."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from isologit.convert.training.llama import llama3_scaling
from isologit.errors import InputError
from isologit.formats.dtypes import BF16, FP16, FP32, Array, short_name
from isologit.formats.lazy import LazyTensor
from isologit.formats.safetensors import read_safetensors
from isologit.models.config import Config, ModelArgs, RopeScaling
from isologit.models.settings import build
from isologit.parity.metrics import Metrics, gate, measure, noisy_arithmetic
from isologit.parity.native_model import NativeModel
from isologit.parity.probe import MAX_TEXT_TOKENS
from isologit.parity.report import Report
from isologit.parity.subject import CheckpointSubject, Subject
from isologit.parity.torch_model import TorchModel


def holds_logits(path: Path) -> bool:
    is_safetensors = path.suffix == ".safetensors" and path.is_file()
    return is_safetensors and not {"input_ids", "logits"}.isdisjoint(read_safetensors(path))


def check_saved_logits(report: Report, subject: Subject, path: Path, max_kl: float | None) -> None:
    if not isinstance(subject, CheckpointSubject):
        raise InputError(
            "Saved logits judge a checkpoint. Verify the import against them, and the export against the import."
        )
    rows, saved = _read(path, subject.checkpoint.config)
    length = len(rows[0])
    precision = _precision(saved.read(0, length).astype(FP32))

    def run(model: TorchModel, index: int) -> tuple[torch.Tensor, Metrics]:
        (ours,) = model.logits([(rows[index], None)])
        return ours, measure(torch.from_numpy(saved.read(index * length, (index + 1) * length).astype(FP32)), ours)

    found, noise = Metrics(), Metrics()
    for index, tokens in enumerate(rows):
        ours, distance = run(subject.model, index)
        found += distance
        noise += measure(ours, subject.model.logits([(tokens, None)], noisy_arithmetic(precision))[0])
    report.reference, report.checked, report.provider = path.name, "logits", subject.provider
    report.checks.append(gate("saved logits", found, noise, precision, max_kl))
    if precision != "fp32":
        report.notes.append(
            f"The saved logits are {precision}, whose rounding hides small faults. Save them from an fp32 run."
        )
    if not report.checks[-1].passed:
        report.diagnosis = (
            "The logits differ from the saved ones. Check each --set (heads, theta, scaling, epsilon, activation), "
            "and that they were saved in eval mode."
        )
        return
    for spelling, config in _other_scalings(subject.checkpoint.config):
        if gate("", run(NativeModel(replace(subject.checkpoint, config=config)), 0)[1], noise, precision).passed:
            report.notes.append(
                f"The RoPE scaling is not proved: rope_scaling={spelling} also fits these logits, and differs on long "
                f"text. Save rows of more than {length} tokens."
            )
            break


def _read(path: Path, config: Config) -> tuple[list[list[int]], LazyTensor]:
    """The rows of tokens, and their logits end to end. torchtitan's one row has no batch axis."""
    saved = read_safetensors(path)
    ids, logits = saved.get("input_ids"), saved.get("logits")
    has_ids = ids and len(ids.shape) in (1, 2) and ids.dtype.kind in "iu"
    if not (ids and has_ids and logits and logits.shape == (*ids.shape, config.vocab_size)):
        raise InputError(
            f"{path} must hold input_ids (batch, length) and logits (batch, length, {config.vocab_size}). Save both."
        )
    if not 8 <= ids.shape[-1] <= config.context_length or not 0 < ids.size <= MAX_TEXT_TOKENS:
        raise InputError(
            f"{path} has rows of {ids.shape[-1]} tokens. Save from 8 to {config.context_length} in a row, as one token "
            f"cannot show a wrong head count or theta, and at most {MAX_TEXT_TOKENS:,} in all."
        )
    rows = np.atleast_2d(ids.whole())
    if rows.min() < 0 or rows.max() >= config.vocab_size:
        raise InputError(
            f"{path} has input_ids outside the vocabulary of {config.vocab_size}. Save the ids that were run."
        )
    return rows.tolist(), logits.unstacked() if len(ids.shape) == 2 else logits


def _precision(logits: Array) -> str:
    """Training code often runs in half precision and widens its logits last. Their low bits tell."""
    with np.errstate(over="ignore"):
        halves = (half for half in (BF16, FP16) if np.array_equal(logits.astype(half).astype(FP32), logits))
        return short_name(next(halves, FP32))


def _other_scalings(config: Config) -> Iterator[tuple[str, Config]]:
    """These move only RoPE's slowest channels, so a short row may not tell them apart."""
    if isinstance(config, ModelArgs):
        scalings = {f"llama3:{factor}": build(RopeScaling, llama3_scaling(factor)) for factor in (8, 32)}
        for spelling, scaling in {"none": None, **scalings}.items():
            if scaling != config.rope_scaling:
                yield spelling, replace(config, rope_scaling=scaling)
