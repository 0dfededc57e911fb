"""The gate: prove the structure in fp32, compare the stored weights, and then measure any loss of precision."""

from dataclasses import dataclass
from typing import Any

from isologit.parity.diagnose import Evidence, Examination
from isologit.parity.probe import make_probe, text_rows
from isologit.parity.reference import Reference
from isologit.parity.render import figures
from isologit.parity.report import Check, Report
from isologit.parity.subject import Subject, differing_settings
from isologit.parity.suspects import describe_setting
from isologit.parity.trials import Trials
from isologit.parity.weights import check_weights


@dataclass(frozen=True)
class Options:
    text: str | None = None
    max_kl: float | None = None
    layers: bool = False  # measure each module's error even if all is well


def judge(report: Report, reference: Reference, subject: Subject, tokenizer: Any, options: Options) -> None:
    """Fill in the report."""
    config = reference.checkpoint.config
    subject.adopt(reference)
    report.reference, report.provider, report.checked = reference.name, subject.provider, "logits"
    report.notes += subject.notes
    report.size_bytes = subject.size_bytes
    if mismatch := _other_model(reference, subject):
        report.checked, report.diagnosis = "none", f"This is not the same model: {mismatch}"
        report.checks.append(Check("settings", False, mismatch))
        return
    context = min(config.context_length, (subject.config or config).context_length)
    probe = make_probe(tokenizer, config.vocab_size, context, bool(reference.rope_tables))
    own_rows = [] if options.text is None else text_rows(options.text, tokenizer, config.vocab_size, context)
    evidence = _inspect(report, reference, subject)
    run = Trials(report, reference, probe, options.max_kl)

    twin = subject.twin(reference)
    failing = twin and run.scenarios(twin, "fp32", "" if twin is subject else "fp32 twin: ")
    if twin is not subject:
        run.scenarios(subject, subject.precision, f"{subject.precision}: ")
        run.held_out(subject)
    if own_rows:
        report.checks.append(run.windows("your text", own_rows, subject)[0])
    run.headroom(subject)

    if options.layers or (not report.passed and not report.diagnosis):
        examination = Examination(reference, twin or subject, failing or probe.main)
        report.layers = examination.layers
        if not report.passed and not report.diagnosis:
            report.first_divergence, report.diagnosis = examination.diagnose(evidence)
            report.diagnosis = report.diagnosis or _without_a_module(report, bool(examination.layers))
    elif report.passed and subject.precision != "fp32" and twin is None:
        report.notes.append(
            f"Only the loss was measured: a fault smaller than {subject.precision}'s rounding would pass."
        )


def _other_model(reference: Reference, subject: Subject) -> str | None:
    ours, theirs = subject.config, reference.checkpoint.config
    if ours and type(ours) is not type(theirs):
        return f"the source is a {reference.checkpoint.architecture.name}"
    sizes = (key for key in ("vocab_size", "dim") if ours and getattr(ours, key) != getattr(theirs, key))
    return next((describe_setting(key, getattr(ours, key), getattr(theirs, key)) for key in sizes), None)


def _inspect(report: Report, reference: Reference, subject: Subject) -> Evidence:
    """The checks that run nothing."""
    evidence = Evidence(computed=subject.computed_weights or bool(reference.checkpoint.adapter))
    if settings := subject.settings():
        evidence.settings = differing_settings(settings, reference.model.settings())
        problems = "; ".join(describe_setting(key, *values) for key, values in evidence.settings.items())
        report.checks.append(Check("settings", not problems, problems))
    if (stored := subject.stored(reference)) is not None:
        evidence.stored, evidence.expected = stored, subject.expected(reference)
        check, evidence.differing = check_weights(stored, evidence.expected, evidence.computed)
        report.checks.append(check)
    report.checks += subject.static_checks()
    return evidence


def _without_a_module(report: Report, traced: bool) -> str | None:
    failed = [check for check in report.checks if not check.passed]
    if all(check.kl_limit is not None for check in failed):
        return f"The loss is over its limit ({figures(failed[-1])}). Use a higher precision."
    if traced and any(check.max_error is not None for check in failed):
        return f"Each module matches on one plain pass, so the fault lies between them or in: {failed[0].name}."
    return None
