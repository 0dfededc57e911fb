"""Parity as one line of a test."""

from typing import Any

from isologit.commands.verify import verify
from isologit.formats.hub import Source
from isologit.parity.report import Report


def assert_parity(artifact: Any, against: Source | None = None, **options: Any) -> Report:
    """Fail with the whole report unless logits were compared and match. The options are those of `verify`."""
    __tracebackhide__ = True  # pytest then points at the caller's line
    report = verify(artifact, against, **options)
    if not report.passed or report.checked != "logits":
        raise AssertionError(str(report))
    return report
