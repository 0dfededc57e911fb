"""A report as terminal text, JSON, JUnit XML or Markdown. Whatever came from a checkpoint stays text."""

import json
from html import escape
from xml.etree import ElementTree

from isologit.parity.report import Check, Report
from isologit.terminal import one_line, size_text


def headline(report: Report) -> str:
    if not report.checks:
        return one_line(f"NOT VERIFIED  {report.artifact}")
    verdict = "FAIL" if not report.passed else "PASS" if report.checked == "logits" else "PASS (no logits compared)"
    ran = f", run on {report.provider}" if report.provider else ""
    return one_line(f"{verdict}  {report.artifact} against {report.reference}{ran}")


def figures(check: Check) -> str:
    def with_limit(label: str, value: float | None, limit: float | None) -> str:
        return "" if value is None else f"{label} {value:.1e}" + ("" if limit is None else f" (limit {limit:.1e})")

    top1 = "" if check.top1 is None else f"top-1 {check.top1:.1%}"
    cells = with_limit("error", check.max_error, check.max_error_limit), with_limit("KL", check.kl, check.kl_limit)
    return one_line("  ".join(cell for cell in (*cells, top1, check.detail) if cell))


def remarks(report: Report) -> list[str]:
    lines = [report.diagnosis] if report.diagnosis else []
    if loss := report.loss:
        size = f"{size_text(report.size_bytes)}, " if report.size_bytes else ""
        lines.append(
            f"{loss.precision}: {size}KL {loss.kl:.2g}, top-1 {loss.top1:.1%}, perplexity "
            f"{loss.reference_perplexity:.2f} to {loss.perplexity:.2f} "
            f"({loss.perplexity / loss.reference_perplexity - 1:+.1%}) on {loss.tokens} held-out tokens"
        )
    if report.perplexity is not None:
        lines.append(f"Perplexity on plain English: {report.perplexity:.1f}")
    if report.fp16_headroom is not None:
        lines.append(f"fp16 headroom: {report.fp16_headroom:.3g}x")
    return [one_line(line) for line in (*lines, *report.notes)]


def _rows(report: Report) -> list[str]:
    width = max((len(check.name) for check in report.checks), default=0)
    return [f"  {'ok  ' if c.passed else 'FAIL'}  {c.name:{width}}  {figures(c)}".rstrip() for c in report.checks]


def as_text(report: Report) -> str:
    return "\n".join([headline(report), *_rows(report), *remarks(report)])


def as_json(report: Report) -> str:
    return json.dumps(report.to_json(), indent=2) + "\n"


def as_markdown(report: Report) -> str:
    """For a job summary. Nothing inside <pre> is Markdown."""
    return f"### isologit: parity {'passed' if report.passed else 'failed'}\n\n<pre>{escape(as_text(report))}</pre>\n\n"


def as_junit(report: Report) -> str:
    failures = sum(not check.passed for check in report.checks)
    suites = ElementTree.Element("testsuites")
    counts = {"tests": str(len(report.checks)), "failures": str(failures), "errors": "0"}
    suite = ElementTree.SubElement(suites, "testsuite", counts, name=one_line(f"isologit {report.artifact}"))
    for check in report.checks:
        case = ElementTree.SubElement(suite, "testcase", classname="isologit.parity", name=check.name)
        if not check.passed:
            ElementTree.SubElement(case, "failure", message=figures(check)).text = one_line(report.diagnosis or "")
    ElementTree.SubElement(suite, "system-out").text = as_text(report)
    return ElementTree.tostring(suites, encoding="unicode", xml_declaration=True) + "\n"
