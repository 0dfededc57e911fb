"""The gate: prove the structure in fp32, compare the stored weights, and then measure any loss of precision."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from isologit.formats.dtypes import FP16_MAX
from isologit.parity.diagnose import Evidence, Examination
from isologit.parity.kept_logits import keepsake
from isologit.parity.metrics import Metrics, gate, measure, noisy_arithmetic
from isologit.parity.probe import Probe, Row, Scenario, every_token, make_probe, text_rows
from isologit.parity.reference import Reference
from isologit.parity.render import figures
from isologit.parity.report import Check, Loss, Report
from isologit.parity.subject import Subject, differing_settings
from isologit.parity.suspects import describe_setting
from isologit.parity.weights import check_weights
from isologit.runtime.streaming import EXACT, Arithmetic

Truth = Mapping[Row, Tensor]
_LOGITS_AT_ONCE = 1 << 26


@dataclass(frozen=True)
class Options:
    text: str | None = None
    max_kl: float | None = None
    layers: bool = False  # measure each module's error even if all is well


def score(scenario: Scenario, played: Sequence[Tensor], truth: Truth) -> Metrics:
    """Compare each real token's logits with those of its own row, run alone and in one pass."""
    total = Metrics()
    for call, logits in zip(scenario.calls, played, strict=True):
        for (row, start, stop, left), actual in zip(call, logits, strict=True):
            start = stop - 1 if len(actual) == 1 else start  # all that a graph with --logits last gives
            real = actual[start - stop :] if left else actual[: stop - start]
            total += measure(truth[row][start:stop], real, row.tokens[start + 1 : stop + 1])
        if not logits.isfinite().all():  # not even under padding
            total += measure(logits[0, :1], logits[0, :1] / 0)
    return total


def reference_logits(reference: Reference, rows: Sequence[Row], arithmetic: Arithmetic = EXACT) -> Truth:
    return dict(
        zip(rows, reference.model.logits([(row.tokens, row.positions) for row in rows], arithmetic), strict=True)
    )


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
    run = _Run(report, reference, probe, options)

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


def held_out_meter(reference: Reference, tokenizer: Any) -> Callable[[Subject], float]:
    """A function that gives a subject's KL on the held-out text, for searches that try many."""
    config = reference.checkpoint.config
    rows = make_probe(tokenizer, config.vocab_size, config.context_length, rotary=False).held_out
    truth = reference_logits(reference, rows)
    return lambda subject: _score_rows(subject, truth).kl


def _score_rows(subject: Subject, truth: Truth) -> Metrics:
    scenarios = [every_token("", row, subject.all_logits) for row in truth]
    return sum(
        (score(s, played, truth) for s, played in zip(scenarios, subject.play(scenarios), strict=True)), Metrics()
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


class _Run:
    def __init__(self, report: Report, reference: Reference, probe: Probe, options: Options) -> None:
        self.report, self.reference, self.probe, self.options = report, reference, probe, options
        self.peaks: dict[str, float] = {}
        self.truth = self.exact(probe.rows)

    def exact(self, rows: Sequence[Row]) -> Truth:
        with self.reference.model.watching_peaks() as peaks:
            truth = reference_logits(self.reference, rows)
        self.peaks = {site: max(peak, self.peaks.get(site, 0.0)) for site, peak in peaks.items()}
        return truth

    def noise(self, truth: Truth, precision: str, activations: str) -> dict[Row, Metrics]:
        noisy = reference_logits(self.reference, list(truth), noisy_arithmetic(precision, activations))
        return {row: measure(logits, noisy[row]) for row, logits in truth.items()}

    def scenarios(self, subject: Subject, precision: str, prefix: str) -> Row | None:
        """Add a check for each way of feeding tokens, and return a row that fails."""
        probe, is_twin = self.probe, prefix.startswith("fp32")
        scenarios = probe.scenarios(subject.has_cache, subject.takes_left_padding, subject.takes_positions)
        if not subject.all_logits and precision != "fp32":  # a few tokens would give too rough a mean
            scenarios[0] = every_token(scenarios[0].name, probe.main, subject.all_logits)
        noise = self.noise(self.truth, precision, subject.activations)
        near = noise[probe.main] + noise[probe.second]
        results = [
            score(scenario, played, self.truth)
            for scenario, played in zip(scenarios, subject.play(scenarios), strict=True)
        ]
        if precision != "fp32":  # the twin has told the ways apart, and one mean over all of them is steadier
            checks = [
                gate(f"{prefix}all ways of feeding", sum(results, Metrics()), sum(noise.values(), Metrics()), precision)
            ]
        else:
            budget = None if is_twin else self.options.max_kl
            checks = [
                gate(
                    prefix + scenario.name,
                    found,
                    noise[probe.far] + near if probe.far in scenario.rows and probe.far else near,
                    "fp32",
                    budget,
                )
                for scenario, found in zip(scenarios, results, strict=True)
            ]
        self.report.checks += checks
        if not is_twin:
            limit = max(checks[0].max_error_limit or 0.0, 2 * results[0].max_error, 2 * near.max_error)
            self.report.probe = keepsake(probe.main, self.truth[probe.main], limit)
            if precision == "fp32" and subject.takes_positions and probe.far:
                self.report.probe["far"] = keepsake(probe.far, self.truth[probe.far], checks[1].max_error_limit or 0.0)
        return next((s.rows[0] for s, check in zip(scenarios, checks, strict=False) if not check.passed), None)

    def held_out(self, subject: Subject) -> None:
        rows = self.probe.held_out
        if subject.precision in ("fp16", "bf16") and self.options.max_kl is None:
            rows = rows[:1]  # its loss is tiny, and the CPU is slow in half precision
        check, found = self.windows(f"{subject.precision}: held-out text", rows, subject)
        self.report.checks.append(check)
        self.report.loss = Loss(
            subject.label or subject.precision, found.count, found.kl, found.top1, *found.perplexities
        )

    def windows(self, name: str, rows: list[Row], subject: Subject) -> tuple[Check, Metrics]:
        found, noise = Metrics(), Metrics()
        count = max(1, _LOGITS_AT_ONCE // (len(rows[0].tokens) * self.reference.checkpoint.config.vocab_size))
        for start in range(0, len(rows), count):
            group = rows[start : start + count]
            truth = self.exact(group)
            noise = sum(self.noise(truth, subject.precision, subject.activations).values(), noise)
            found += _score_rows(subject, truth)
        return gate(name, found, noise, subject.precision, self.options.max_kl), found

    def headroom(self, subject: Subject) -> None:
        """Judged from the fp32 run, because the CPU provider hides fp16 overflow."""
        report, peak = self.report, max(self.peaks.values())
        report.fp16_headroom = FP16_MAX / peak if peak else None
        if subject.activations == "fp16":
            site = next((site for site, value in self.peaks.items() if value > FP16_MAX), None)
            report.checks.append(Check("fp16 range", site is None, f"the largest activation is {peak:,.0f}"))
            if site:
                report.first_divergence = site
                report.diagnosis = f"{site} reaches {self.peaks[site]:,.0f}, beyond fp16's 65,504. Use bf16 instead."
