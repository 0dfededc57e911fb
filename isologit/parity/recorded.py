"""Checks against logits that were recorded earlier: the manifest's probe, or a file from the user's training code."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch

from isologit.errors import InputError
from isologit.formats.dtypes import BF16, FP16, FP32, short_name
from isologit.formats.safetensors import read_safetensors
from isologit.parity.gate import every_token
from isologit.parity.metrics import Metrics, gate, measure, noisy_arithmetic
from isologit.parity.probe import MAX_TEXT_TOKENS, Row, whole
from isologit.parity.report import Check, Report
from isologit.parity.subject import CheckpointSubject, Subject


def check_kept_probe(report: Report, subject: Subject, kept: dict[str, Any], max_kl: float | None) -> None:
    report.checked, report.provider = "logits", subject.provider
    report.notes += ["KL and top-1 cover only the largest logits, which the manifest keeps.", *subject.notes]
    for name, record in (("kept logits", kept), ("kept logits, far positions", kept.get("far"))):
        if record is None:
            continue
        try:
            row = Row(tuple(map(int, record["tokens"])), record["positions"] and tuple(map(int, record["positions"])))
            expected, limit = torch.tensor(record["logits"], dtype=torch.float32), float(record["limit"])
            assert subject.config
            if not 0 < len(row.tokens) <= 256 or not all(
                0 <= token < subject.config.vocab_size for token in row.tokens
            ):
                raise ValueError
            (played,) = subject.play([every_token(name, row, subject)])
            found = measure(expected, torch.cat(played, 1)[0].gather(1, torch.tensor(record["columns"])))
        except (KeyError, TypeError, ValueError, RuntimeError, OverflowError, IndexError):
            raise InputError(
                "The probe in the manifest is damaged. Restore it, or name the source with --against."
            ) from None
        passed = math.isfinite(limit) and found.max_error <= limit and (max_kl is None or found.kl <= max_kl)
        report.checks.append(Check(name, passed, "", found.max_error, limit, found.kl, max_kl, found.top1))


def holds_logits(path: Path) -> bool:
    return (
        path.suffix == ".safetensors"
        and path.is_file()
        and not {"input_ids", "logits"}.isdisjoint(read_safetensors(path))
    )


def check_saved_logits(report: Report, subject: Subject, path: Path, max_kl: float | None) -> None:
    if not isinstance(subject, CheckpointSubject):
        raise InputError(
            "Saved logits judge a checkpoint. Verify the import against them, and the export against the import."
        )
    saved, config = read_safetensors(path), subject.checkpoint.config
    ids, logits = saved.get("input_ids"), saved.get("logits")
    if (
        not ids
        or not logits
        or len(ids.shape) != 2
        or ids.dtype.kind not in "iu"
        or logits.shape != (*ids.shape, config.vocab_size)
    ):
        raise InputError(
            f"{path} must hold input_ids (batch, length) and logits (batch, length, {config.vocab_size}). Save both."
        )
    if not 8 <= ids.shape[1] <= config.context_length or not 0 < ids.size <= MAX_TEXT_TOKENS:
        raise InputError(
            f"{path} has rows of {ids.shape[1]} tokens. Save from 8 to {config.context_length} in a row, as one token "
            f"cannot show a wrong head count or theta, and at most {MAX_TEXT_TOKENS:,} in all."
        )
    if not np.isin(ids.whole(), np.arange(config.vocab_size)).all():
        raise InputError(
            f"{path} has input_ids outside the vocabulary of {config.vocab_size}. Save the ids that were run."
        )

    # Training code often runs in half precision and widens its logits last. Their low bits tell.
    first = logits.read(0, 1).astype(FP32)
    with np.errstate(over="ignore"):
        precision = next(
            (short_name(h) for h in (BF16, FP16) if np.array_equal(first.astype(h).astype(FP32), first)), "fp32"
        )
    found, noise = Metrics(), Metrics()
    for index, tokens in enumerate(ids.whole().tolist()):
        ((ours,),) = subject.play([whole("", Row(tuple(tokens)))])
        found += measure(torch.from_numpy(logits.read(index, index + 1)[0].astype(FP32)), ours[0])
        noise += measure(ours[0], subject.model.logits([(tokens, None)], noisy_arithmetic(precision))[0])
    report.reference, report.checked, report.provider = path.name, "logits", subject.provider
    report.checks.append(gate("saved logits", found, noise, precision, max_kl))
    if precision != "fp32":
        report.notes.append(
            f"The saved logits are {precision}, whose rounding hides small faults. Save them from an fp32 run."
        )
    if not report.checks[-1].passed:
        report.diagnosis = (
            "The logits differ from the saved ones. Check each --set (heads, theta, epsilon, activation), "
            "and that they were saved in eval mode."
        )
