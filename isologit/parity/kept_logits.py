"""The few logits that a manifest keeps, for checks that have no access to the source."""

import math
from typing import Any

import torch

from isologit.errors import InputError
from isologit.parity.metrics import measure
from isologit.parity.probe import Row, every_token
from isologit.parity.report import Check, Report
from isologit.parity.subject import Subject

_KEPT_TOKENS, _KEPT_COLUMNS = 24, 8


def keepsake(row: Row, logits: torch.Tensor, limit: float) -> dict[str, Any]:
    """The reference's largest logits on the first tokens of a row."""
    top = logits[:_KEPT_TOKENS].topk(min(_KEPT_COLUMNS, logits.shape[1]))
    return {
        "tokens": row.tokens[:_KEPT_TOKENS],
        "positions": row.positions and row.positions[:_KEPT_TOKENS],
        "columns": top.indices.tolist(),
        "logits": top.values.tolist(),
        "limit": limit,
    }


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
            (played,) = subject.play([every_token(name, row, subject.all_logits)])
            found = measure(expected, torch.cat(played, 1)[0].gather(1, torch.tensor(record["columns"])))
        except (KeyError, TypeError, ValueError, RuntimeError, OverflowError, IndexError):
            raise InputError(
                "The probe in the manifest is damaged. Restore it, or name the source with --against."
            ) from None
        passed = math.isfinite(limit) and found.max_error <= limit and (max_kl is None or found.kl <= max_kl)
        report.checks.append(Check(name, passed, "", found.max_error, limit, found.kl, max_kl, found.top1))
