"""`isologit convert`: between Hugging Face, native and training formats."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from isologit.commands.lineage import judging_source
from isologit.commands.publish import Written, output_path, protected_paths, publish
from isologit.convert.checkpoint import Checkpoint
from isologit.convert.hf import for_transformers, hf_config, hf_tensors
from isologit.convert.source import open_checkpoint, read_checkpoint
from isologit.errors import InputError
from isologit.formats.dtypes import parse_dtype
from isologit.formats.file_names import CONFIG
from isologit.formats.files import write_json
from isologit.formats.hub import Source, locate, tokenizer_only
from isologit.formats.manifest import Manifest
from isologit.formats.output import staged
from isologit.formats.ranks import ALONE, Ranks
from isologit.formats.shards import total_bytes, write_weights
from isologit.formats.side_files import has_tokenizer, side_files
from isologit.parity.report import ParityError, Report


def hf_to_native(
    source: Source,
    out: Source | None = None,
    *,
    dtype: object = None,
    adapter: Source | None = None,
    revision: str | None = None,
    force: bool = False,
    verify: bool = True,
    distributed: bool = False,
) -> Written:
    """Convert a Hub id or folder. With `distributed`, every rank of a torchrun job calls this and writes a share."""
    ranks = Ranks.join() if distributed else ALONE
    checkpoint = open_checkpoint(source, revision, adapter)
    if checkpoint.format != "hf":
        raise InputError(
            f"{checkpoint.location.folder} is not a Hugging Face model: it is {checkpoint.format}. Use it as it is."
        )
    stored = read_checkpoint(checkpoint.location).dtype if adapter else None  # merged matrices are fp32 until now
    cast = checkpoint.cast(parse_dtype(dtype) if dtype else stored)
    exact = not adapter and all(
        t.dtype == cast.dtype or t.dtype.itemsize < cast.dtype.itemsize for t in checkpoint.tensors.values()
    )

    def write(folder: Path) -> Manifest:
        write_weights(folder, cast.tensors, ranks)
        return cast.new_manifest("native", exact_copy=exact or (not adapter and not dtype))

    path = output_path(out, checkpoint, "-native")
    return publish(checkpoint, path, write, total_bytes(cast.tensors), force=force, verify=verify, ranks=ranks)


def native_to_hf(
    native: Source,
    out: Source | None = None,
    *,
    dtype: object = None,
    force: bool = False,
    verify: bool = True,
    distributed: bool = False,
) -> Written:
    """Write a folder that transformers 4 and 5 both load."""
    ranks = Ranks.join() if distributed else ALONE
    checkpoint = open_checkpoint(native)
    converted = for_transformers(checkpoint).cast(parse_dtype(dtype) if dtype else None)
    tensors = hf_tensors(converted)

    def write(folder: Path) -> Manifest:
        write_weights(folder, tensors, ranks)
        if ranks.index == 0:
            write_json(folder / CONFIG, hf_config(converted, converted.dtype))
        return converted.new_manifest("hf")

    return publish(
        checkpoint,
        output_path(out, checkpoint, "-hf"),
        write,
        total_bytes(tensors),
        force=force,
        verify=verify,
        ranks=ranks,
    )


def native_to_dcp(native: Source, out: Source | None = None, *, force: bool = False, verify: bool = True) -> Written:
    """Write a distributed checkpoint of the reference module's state dict, which loads at any world size."""
    from isologit.formats.dcp import write_dcp
    from isologit.formats.mapped import mapped_tensors

    checkpoint = open_checkpoint(native)

    def write(folder: Path) -> Manifest:
        write_dcp(folder, mapped_tensors(checkpoint.with_head()))
        return checkpoint.new_manifest("dcp")

    return publish(
        checkpoint,
        output_path(out, checkpoint, "-dcp"),
        write,
        total_bytes(checkpoint.with_head()),
        force=force,
        verify=verify,
    )


def native_to_pth(native: Source, out: Source | None = None, *, force: bool = False, verify: bool = True) -> Written:
    """Write a state dict for the book's `GPTModel` or ezpz's `Transformer`. The result has their `arguments`."""
    from isologit.convert.training.read import read_training_checkpoint
    from isologit.convert.training.write import constructor_arguments, state_dict
    from isologit.formats.pickles import write_state_dict

    checkpoint = open_checkpoint(native)
    arguments, path = constructor_arguments(checkpoint), output_path(out, checkpoint, ".pth")
    if path.suffix not in (".pth", ".pt"):
        raise InputError(f"The output {path} is a file, and must end in .pth or .pt. Rename it.")
    report, nbytes = Report(str(path)), total_bytes(checkpoint.with_head())
    with staged(path, force=force, sources=protected_paths(checkpoint), nbytes=nbytes, file=path.name) as folder:
        write_state_dict(folder / path.name, state_dict(checkpoint))
        if verify:
            from isologit.commands.verify import check_checkpoint

            settings = {key: value for key, value in arguments.items() if key in ("n_heads", "norm_eps", "rope_theta")}
            if scaling := getattr(checkpoint.config, "rope_scaling", None):  # it travels in freqs_cis
                settings["rope_scaling"] = scaling
            written = read_training_checkpoint(locate(folder / path.name), settings)
            check_checkpoint(replace(written, side_files=checkpoint.side_files), judging_source(checkpoint), report)
            if not report.passed:
                raise ParityError(report)
    return Written(path, report, arguments)


def import_checkpoint(
    source: Source,
    out: Source | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    tokenizer: Source | None = None,
    against: Source | None = None,
    force: bool = False,
    verify: bool = True,
    distributed: bool = False,
) -> Written:
    """Take in a checkpoint from training code. `against` is a file of saved logits, or a model that it should equal."""
    from isologit.convert.training.read import read_training_checkpoint

    ranks = Ranks.join() if distributed else ALONE
    if against and not verify:
        raise InputError("--against asks for a check, and --no-verify for none. Leave one out.")
    checkpoint = read_training_checkpoint(locate(Path(source)), settings or {})
    if tokenizer:
        checkpoint = _with_tokenizer(checkpoint, tokenizer)

    def write(folder: Path) -> Manifest:
        write_weights(folder, checkpoint.tensors, ranks)
        return checkpoint.new_manifest("native")

    def check(folder: Path, report: Report) -> None:
        from isologit.commands.verify import check_import

        check_import(folder, checkpoint, against, report)

    path = output_path(out, checkpoint, "-native")
    return publish(
        checkpoint, path, write, total_bytes(checkpoint.tensors), force=force, verify=verify, checker=check, ranks=ranks
    )


def _with_tokenizer(checkpoint: Checkpoint, source: Source) -> Checkpoint:
    from isologit.runtime.tokenizer import load_tokenizer

    folder = locate(source, wanted=tokenizer_only).folder
    if not has_tokenizer(folder):
        raise InputError(
            f"{source} has no tokenizer.json, tokenizer.model or vocab.json. Name a folder or Hub id that has."
        )
    files = side_files(folder)
    tokenizer = load_tokenizer(files, checkpoint.architecture.name)
    if len(tokenizer) > checkpoint.config.vocab_size:
        raise InputError(
            f"The tokenizer has {len(tokenizer)} tokens, and the model only {checkpoint.config.vocab_size} rows. "
            "Name the tokenizer that it was trained with."
        )
    ids = {key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    return replace(checkpoint, side_files=files, tokens={key: value for key, value in ids.items() if value is not None})
