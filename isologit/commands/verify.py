"""`isologit verify`, and the checks that the writing commands run on their own output."""

import filecmp
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from isologit.commands.lineage import judging_source, recorded_source
from isologit.convert.checkpoint import Checkpoint
from isologit.convert.source import open_checkpoint, read_checkpoint
from isologit.convert.table import fold_layers
from isologit.errors import InputError
from isologit.export.target import PRECISIONS
from isologit.formats.files import read_text
from isologit.formats.hub import Location, Source, locate
from isologit.formats.manifest import changed_files
from isologit.formats.side_files import side_files
from isologit.parity.gate import Options, judge
from isologit.parity.kept_logits import check_kept_probe
from isologit.parity.metrics import measure
from isologit.parity.probe import check_tokenizer, make_probe
from isologit.parity.reference import open_reference
from isologit.parity.report import Check, Report
from isologit.parity.report_files import ReportFiles
from isologit.parity.saved_logits import check_saved_logits, holds_logits
from isologit.parity.subject import CallableSubject, CheckpointSubject, Subject
from isologit.parity.weights import Stored, check_weights
from isologit.runtime.artifact import Artifact, open_artifact
from isologit.runtime.modules import torch_device
from isologit.runtime.runner import check_device
from isologit.runtime.tokenizer import load_tokenizer

_NOT_COMPARED = (
    "Logits were not compared: a checkpoint from training code has no upstream, and a wrong --set would pass. "
    "Save input_ids and logits from your own code, and give that file as --against."
)
_CPU = torch.device("cpu")


def verify(
    artifact: Source | Callable[[torch.Tensor], Any],
    against: Source | None = None,
    *,
    revision: str | None = None,
    adapter: Source | None = None,
    text: Source | None = None,
    max_kl: float | None = None,
    device: str = "cpu",
    precision: str = "fp32",
    trust: bool = False,
    json: Source | None = None,
    junit: Source | None = None,
    html: Source | None = None,
) -> Report:
    """Judge a folder, or any callable from tokens to logits that computes in `precision`. A mismatch does not raise."""
    check_device(device)
    check_budget(max_kl)
    if against is None and (callable(artifact) or revision or adapter):
        raise InputError("Name the model to compare with: --against SOURCE.")
    files = ReportFiles(json, junit, html)
    options = Options(None if text is None else read_text(Path(text)), max_kl, layers=html is not None)
    if callable(artifact):
        if precision not in PRECISIONS["cuda"]:
            raise InputError(f"{precision!r} is not a precision. Use one of {', '.join(PRECISIONS['cuda'])}.")
        report = Report(getattr(artifact, "__name__", type(artifact).__name__))
        assert against
        subject: Subject = CallableSubject(artifact, precision, torch_device(device))
        _compare(report, subject, {}, against, options, revision, adapter)
    else:
        report, opened = Report(os.fspath(artifact)), open_artifact(locate(artifact))
        if against is None:
            _repeat(report, opened, device, trust, options)
        else:
            subject = _subject(opened, device, trust)
            _compare(report, subject, side_files(opened.folder), against, options, revision, adapter)
    files.write(report)
    return report


def check_budget(max_kl: float | None) -> None:
    if max_kl is not None and not 0 < max_kl < math.inf:
        raise InputError(f"--max-kl is {max_kl}. Give a number above 0, such as 0.05.")


def check_folder(folder: Path, source: Checkpoint, report: Report, max_kl: float | None = None) -> None:
    """For output that this process has just written."""
    artifact = open_artifact(Location(folder))
    compiled_for = artifact.manifest and artifact.manifest.options.get("compiled_for")
    subject = _subject(artifact, compiled_for or "cpu", trust=True)
    _judge(report, subject, side_files(folder), source, Options(max_kl=max_kl))


def check_checkpoint(checkpoint: Checkpoint, source: Checkpoint, report: Report) -> None:
    _judge(report, CheckpointSubject(checkpoint, _CPU), checkpoint.side_files, source, Options())


def check_import(folder: Path, source: Checkpoint, against: Source | None, report: Report) -> None:
    written = read_checkpoint(Location(folder))
    subject = CheckpointSubject(written, _CPU)
    stored = {name: Stored(tensor) for name, tensor in written.tensors.items()}
    report.checks.append(check_weights(stored, source.tensors, computed=False)[0])
    if against:
        report.checks[-1].name = "copied weights"
        _compare(report, subject, written.side_files, against, Options())
    else:
        report.reference = f"{source.location.name} ({source.format})"
        _without_logits(report, subject)


def _subject(artifact: Artifact, device: str, trust: bool) -> Subject:
    if artifact.kind == "onnx":
        from isologit.parity.onnx_subject import ForeignOnnxSubject, OnnxSubject

        return (OnnxSubject if artifact.manifest else ForeignOnnxSubject)(artifact, device)
    if artifact.kind == "program":
        from isologit.parity.program_subject import ProgramSubject
        from isologit.runtime.program_runner import open_program

        return ProgramSubject(open_program(artifact, torch_device(device), trust))
    return CheckpointSubject(read_checkpoint(artifact.location), torch_device(device))


def _compare(
    report: Report,
    subject: Subject,
    files: dict[str, Path],
    against: Source,
    options: Options,
    revision: str | None = None,
    adapter: Source | None = None,
) -> None:
    if holds_logits(Path(against)):
        if options.text is not None:
            raise InputError("Saved logits cannot judge new text. Leave out --text.")
        check_saved_logits(report, subject, Path(against), options.max_kl)
    else:
        _judge(report, subject, files, open_checkpoint(against, revision, adapter), options)


def _judge(report: Report, subject: Subject, files: dict[str, Path], source: Checkpoint, options: Options) -> None:
    kind = source.architecture.name
    theirs = load_tokenizer(source.side_files, kind)
    is_copy = all(
        name in files and filecmp.cmp(path, files[name], shallow=False) for name, path in source.side_files.items()
    )
    ours = theirs if theirs and is_copy else load_tokenizer(files, kind)
    if ours and theirs and ours is not theirs:
        report.checks.append(check_tokenizer(ours, theirs))
    judge(report, open_reference(source), subject, theirs or ours, options)


def _repeat(report: Report, artifact: Artifact, device: str, trust: bool, options: Options) -> None:
    """Against the recorded source if it can be had, and else against what the manifest keeps."""
    manifest = artifact.manifest
    if not manifest:
        raise InputError(
            f"{artifact.folder} was not written by isologit. Name the model to compare it with: --against SOURCE."
        )
    if has_hashes := any(manifest.files.values()):
        changed = changed_files(artifact.folder, manifest)
        detail = f"changed or gone: {fold_layers(changed)}" if changed else f"{len(manifest.files)} match their hashes"
        report.checks.append(Check("files", not changed, detail))
    source, report.reference = recorded_source(manifest), "its manifest"
    if not source and (options.text is not None or not has_hashes):
        cause = (
            "--text needs the source" if has_hashes else "It was written with --no-verify, so it keeps nothing to check"
        )
        raise InputError(f"The source of {artifact.folder} is not at hand. {cause}. Name it with --against SOURCE.")
    try:
        subject = _subject(artifact, device, trust)
    except InputError as error:
        if report.passed:
            raise
        report.checked, report.diagnosis = "weights", str(error)  # the hashes have already failed it
        return
    if source:
        _judge(report, subject, side_files(artifact.folder), judging_source(source), options)
    elif manifest.probe:
        check_kept_probe(report, subject, manifest.probe, options.max_kl)
    else:
        _without_logits(report, subject)


def _without_logits(report: Report, subject: Subject) -> None:
    report.checked = "weights"
    report.notes.append(_NOT_COMPARED)
    if isinstance(subject, CheckpointSubject):
        checkpoint = subject.checkpoint
        tokenizer = load_tokenizer(checkpoint.side_files, checkpoint.architecture.name)
        config = checkpoint.config
        row = make_probe(tokenizer, config.vocab_size, config.context_length, rotary=False).held_out[0]
        (logits,) = subject.model.logits([(row.tokens[: 160 if tokenizer else 16], None)])
        report.checks.append(Check("finite logits", bool(logits.isfinite().all())))
        if tokenizer and report.passed:
            report.perplexity = measure(logits, logits, row.tokens[1 : len(logits)]).perplexities[0]
