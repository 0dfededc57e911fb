"""Options and output that several commands share."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from isologit.terminal import one_line

if TYPE_CHECKING:
    from isologit.commands.publish import Written
    from isologit.parity.report import Report

revision = click.option("--revision", help="A branch, tag or commit of a Hub source.")
adapter = click.option("--adapter", metavar="DIR", help="Merge this PEFT LoRA adapter (a folder or Hub id).")
dtype = click.option("--dtype", metavar="fp32|fp16|bf16", help="Cast the weights.  [default: as stored]")
device = click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", show_default=True)
trust = click.option(
    "--trust", is_flag=True, help="Run a .pt2 program that was not exported here. It can run any code."
)


def writes(function: Callable[..., Any]) -> Callable[..., Any]:
    """The last argument and options of every command that writes a model."""
    function = click.option("--no-verify", "verify", flag_value=False, default=True, help="Skip the parity check.")(
        function
    )
    function = click.option("--force", is_flag=True, help="Replace an earlier output at OUT.")(function)
    return click.argument("out", required=False)(function)


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1


def is_first_rank() -> bool:
    return not under_torchrun() or os.environ.get("RANK") == "0"


def show_report(report: "Report") -> None:
    from isologit.parity.render import as_markdown

    if is_first_rank():
        click.echo(str(report))
        if report.checks and (summary := os.environ.get("GITHUB_STEP_SUMMARY")):
            with Path(summary).open("a", encoding="utf-8") as file:
                file.write(as_markdown(report))


def show_written(written: "Written") -> None:
    show_report(written.report)
    if is_first_rank():
        click.echo(one_line(f"Wrote {written.path}"))
