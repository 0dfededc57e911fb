"""`isologit convert ...`"""

from typing import Any

import click

import isologit
from isologit.cli import options


@click.group()
def convert() -> None:
    """Move weights between formats."""


@convert.command("hf-to-native")
@click.argument("source")
@options.dtype
@options.adapter
@options.revision
@options.writes
def hf_to_native(**given: Any) -> None:
    """Convert a Hub id or a Hugging Face folder."""
    options.show_written(isologit.hf_to_native(**given, distributed=options.under_torchrun()))


@convert.command("native-to-hf")
@click.argument("native")
@options.dtype
@options.writes
def native_to_hf(**given: Any) -> None:
    """Write a folder for transformers 4 and 5."""
    options.show_written(isologit.native_to_hf(**given, distributed=options.under_torchrun()))


@convert.command("native-to-pth")
@click.argument("native")
@options.writes
def native_to_pth(**given: Any) -> None:
    """Write a state dict for LLMs-from-scratch or ezpz."""
    written = isologit.native_to_pth(**given)
    options.show_written(written)
    keywords = ", ".join(f"{key}={value!r}" for key, value in written.arguments.items())
    call = f"GPTModel({written.arguments})" if "emb_dim" in written.arguments else f"Transformer(ModelArgs({keywords}))"
    click.echo(f"Load it into: {call}")


@convert.command("native-to-dcp")
@click.argument("native")
@options.writes
def native_to_dcp(**given: Any) -> None:
    """Write a torch distributed checkpoint."""
    if options.is_first_rank():
        options.show_written(isologit.native_to_dcp(**given))


def _settings(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    settings: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = (part.strip() for part in pair.partition("="))
        if not (key and equals and value) or settings.setdefault(key, value) != value:
            raise click.BadParameter(f"{pair!r}: give each setting once, as KEY=VALUE.")
    return settings


@convert.command("import")
@click.argument("source")
@click.option(
    "--set", "settings", metavar="KEY=VALUE", multiple=True, callback=_settings, help="A setting that is not stored."
)
@click.option("--tokenizer", metavar="SOURCE", help="Attach the tokenizer of this Hub id or folder.")
@click.option("--against", metavar="FILE", help="A safetensors file of input_ids and logits from your training code.")
@options.writes
def import_checkpoint(**given: Any) -> None:
    """Take in a checkpoint from training code.

    Recognises LLMs-from-scratch, ezpz, Meta, torchtitan and nanoGPT.
    """
    options.show_written(isologit.import_checkpoint(**given, distributed=options.under_torchrun()))
