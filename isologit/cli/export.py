"""`isologit export ...`"""

from typing import Any

import click

import isologit
from isologit.cli import options

_FLOATS = ["fp32", "fp16", "bf16"]


@click.group()
def export() -> None:
    """Export a model for a runtime."""


@export.command()
@click.argument("source")
@click.option("--target", type=click.Choice(["cpu", "cuda", "portable"]), default="cpu", show_default=True)
@click.option("--precision", type=click.Choice([*_FLOATS, "int8", "int4"]), help="[default: fp16 for cuda, else fp32]")
@click.option("--activations", type=click.Choice(_FLOATS[1:]), help="For int8 and int4 on cuda.  [default: fp16]")
@click.option(
    "--logits", type=click.Choice(["all", "last"]), default="all", show_default=True, help="Which tokens get logits."
)
@click.option("--layout", type=click.Choice(["standard", "transformers.js"]), default="standard", show_default=True)
@click.option("--max-kl", type=float, metavar="X", help="Write the smallest export whose KL is within X.")
@click.option("--calibration", metavar="FILE", help="Calibrate on this text, not on the model's own.")
@click.option("--fast", is_flag=True, help="Round without calibrating.")
@options.adapter
@options.revision
@options.writes
def onnx(**given: Any) -> None:
    """Write an ONNX folder from a Hugging Face or native source."""
    options.show_written(isologit.export_onnx(**given))


@export.command()
@click.argument("source")
@click.option("--precision", type=click.Choice(_FLOATS), default="fp32", show_default=True)
@click.option("--compile", is_flag=True, help="Also build an AOTInductor package for this machine.")
@options.adapter
@options.revision
@options.writes
def program(**given: Any) -> None:
    """Write a torch.export archive with a static KV cache."""
    options.show_written(isologit.export_program(**given))
