"""The checks that compare logits."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from isologit.formats.dtypes import FP16_MAX
from isologit.parity.kept_logits import keepsake
from isologit.parity.metrics import Metrics, gate, measure, noisy_arithmetic
from isologit.parity.probe import Probe, Row, Scenario, every_token, make_probe
from isologit.parity.reference import Reference
from isologit.parity.report import Check, Loss, Report
from isologit.parity.subject import Subject
from isologit.runtime.streaming import EXACT, Arithmetic

Truth = Mapping[Row, Tensor]
_LOGITS_AT_ONCE = 1 << 26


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


class Trials:
    """Each method runs a subject beside the reference, and adds its checks to the report."""

    def __init__(self, report: Report, reference: Reference, probe: Probe, max_kl: float | None) -> None:
        self.report, self.reference, self.probe, self.max_kl = report, reference, probe, max_kl
        self.peaks: dict[str, float] = {}
        self.truth = self.exact(probe.rows)

    def exact(self, rows: Sequence[Row]) -> Truth:
        with self.reference.model.watching_peaks() as peaks:
            truth = reference_logits(self.reference, rows)
        self.peaks = {site: max(peak, self.peaks.get(site, 0.0)) for site, peak in peaks.items()}
        return truth

    def noise(self, truth: Truth, precision: str, subject: Subject) -> dict[Row, Metrics]:
        arithmetic = noisy_arithmetic(precision, subject.activations, subject.wide_head)
        noisy = reference_logits(self.reference, list(truth), arithmetic)
        return {row: measure(logits, noisy[row]) for row, logits in truth.items()}

    def scenarios(self, subject: Subject, precision: str, prefix: str) -> Row | None:
        """Add a check for each way of feeding tokens, and return a row that fails."""
        probe, is_twin = self.probe, prefix.startswith("fp32")
        scenarios = probe.scenarios(subject.has_cache, subject.takes_left_padding, subject.takes_positions)
        if not subject.all_logits and precision != "fp32":  # a few tokens would give too rough a mean
            scenarios[0] = every_token(scenarios[0].name, probe.main, subject.all_logits)
        noise = self.noise(self.truth, precision, subject)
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
            budget = None if is_twin else self.max_kl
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
        if subject.precision in ("fp16", "bf16") and self.max_kl is None:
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
            noise = sum(self.noise(truth, subject.precision, subject).values(), noise)
            found += _score_rows(subject, truth)
        return gate(name, found, noise, subject.precision, self.max_kl), found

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
