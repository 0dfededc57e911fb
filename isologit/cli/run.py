"""The commands that read a model and write none."""

import json
import os
import sys
from dataclasses import asdict
from typing import Any

import click

import isologit
from isologit.cli import options
from isologit.terminal import one_line, printable

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.command()
@click.argument("artifact")
@click.option("--against", metavar="SOURCE", help="A model, or a file of saved logits.  [default: the recorded source]")
@options.revision
@options.adapter
@click.option("--text", metavar="FILE", help="Also compare on this text.")
@click.option("--max-kl", type=float, metavar="X", help="Your own budget for the KL divergence.")
@options.device
@options.trust
@click.option("--json", metavar="FILE", help="Write the report as JSON.")
@click.option("--junit", metavar="FILE", help="Write the report as JUnit XML.")
@click.option("--html", metavar="FILE", help="Write the report as one page, with a plot of error by layer.")
def verify(**given: Any) -> None:
    """Compare logits with the source's, and exit 1 on a mismatch."""
    report = isologit.verify(**given)
    options.show_report(report)
    sys.exit(0 if report.passed else 1)


@click.command()
@click.argument("artifact")
@click.argument("prompt")
@click.option("--max-new-tokens", type=int, metavar="N", help="[default: 64]")
@click.option("--chat", is_flag=True, help="Put the prompt through the model's chat template.")
@click.option("--temperature", type=float, metavar="T")
@click.option("--top-k", type=int, metavar="K")
@click.option("--top-p", type=float, metavar="P")
@click.option("--seed", type=int, metavar="N")
@click.option(
    "--no-speculate", "speculate", flag_value=False, default=True, help="Draft no tokens from the text so far."
)
@options.device
@options.trust
@click.pass_obj
def generate(owns_process: bool, /, artifact: str, device: str, trust: bool, **given: Any) -> None:
    """Stream a continuation. It is greedy unless you give a sampling option."""
    from isologit.formats.hub import locate
    from isologit.runtime.artifact import open_artifact

    opened = open_artifact(locate(artifact))
    if owns_process and (opened.kind, device) == ("onnx", "cpu"):
        _hide_torch()
    for piece in isologit.Generator(opened.location.file or opened.folder, device, trust=trust).stream(**given):
        click.echo(printable(piece) if sys.stdout.isatty() else piece, nl=False, color=True)
    click.echo()


def _hide_torch() -> None:
    """transformers imports torch if it can. ONNX Runtime needs only its tokenizer, which then loads 2 s sooner."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"


@click.command()
@click.argument("source")
@options.revision
@as_json
def inspect(as_json: bool, **given: Any) -> None:
    """Show a checkpoint's format, size and name mapping."""
    found = isologit.inspect(**given)
    click.echo(json.dumps(asdict(found), indent=2) if as_json else str(found))


@click.command()
@click.argument("artifacts", metavar="ARTIFACT...", nargs=-1, required=True)
@click.option("--baseline", metavar="SOURCE", help="The model for transformers.  [default: the recorded source]")
@click.option("--prompt-tokens", default=256, show_default=True)
@click.option("--new-tokens", default=64, show_default=True)
@click.option("--rounds", default=5, show_default=True)
@options.device
@options.trust
@as_json
def bench(artifacts: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Time the first token and decoding, beside transformers."""
    timings = isologit.bench(*artifacts, **given)
    if as_json:
        click.echo(json.dumps([asdict(timing) for timing in timings], indent=2))
        return
    rows = [("Artifact", "Runs on", "First token, ms", "Tokens/s", "Speed-up")]
    for t in timings:
        speedup = f"{t.speedup:.2f}x" if t.speedup else "-"
        rows.append((one_line(t.name), t.provider, f"{t.first_token_ms:.1f}", f"{t.tokens_per_s:.1f}", speedup))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<>>>", widths, strict=True)))
