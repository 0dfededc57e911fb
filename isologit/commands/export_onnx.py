"""`isologit export onnx`."""

import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from isologit.commands.publish import Written, output_path, publish
from isologit.convert.checkpoint import Checkpoint
from isologit.convert.source import open_checkpoint
from isologit.errors import InputError
from isologit.export.clients import write_client_configs
from isologit.export.float_graph import write_float_graph
from isologit.export.target import BITS, Target, choose_target, quantised_bytes
from isologit.formats.files import read_text
from isologit.formats.hub import Location, Source
from isologit.formats.manifest import Manifest

_MAX_CALIBRATION_BYTES = 16 << 20


def export_onnx(
    source: Source,
    out: Source | None = None,
    *,
    target: str = "cpu",
    precision: str | None = None,
    activations: str | None = None,
    logits: str = "all",
    layout: str = "standard",
    max_kl: float | None = None,
    calibration: Source | None = None,
    fast: bool = False,
    adapter: Source | None = None,
    revision: str | None = None,
    force: bool = False,
    verify: bool = True,
) -> Written:
    """Export a Hugging Face or native source. With `max_kl` and no float `precision`, the smallest mix within it."""
    chosen = choose_target(target, precision, activations, logits, layout, has_budget=max_kl is not None)
    if max_kl is not None:
        from isologit.commands.verify import check_budget

        check_budget(max_kl)
        if not verify:
            raise InputError("--max-kl is a promise that needs the check. Leave out --no-verify.")
    if (fast or calibration) and not chosen.quantised:
        raise InputError("--fast and --calibration go with --precision int4 or int8, or --max-kl. Leave them out.")
    if fast and calibration:
        raise InputError("--fast rounds without calibrating, so it has no use for --calibration. Leave one out.")
    text = None if calibration is None else _calibration_text(Path(calibration))
    checkpoint = open_checkpoint(source, revision, adapter)

    def write(folder: Path) -> Manifest:
        graph = folder / chosen.graph_file
        graph.parent.mkdir(exist_ok=True)
        options: dict[str, Any] = {"target": chosen.name, "graph": chosen.graph_file}
        options |= {key: getattr(chosen, key) for key in ("precision", "activations", "logits")}
        if chosen.quantised:
            options |= _write_quantised(folder, checkpoint, chosen, options, text, fast, max_kl)
        else:
            options["fused_attention"] = write_float_graph(graph, checkpoint, chosen)
        write_client_configs(folder, checkpoint, chosen, options["fused_attention"])
        return checkpoint.new_manifest("onnx", **options)

    path = output_path(out, checkpoint, f"-onnx-{chosen.name}-{chosen.precision}")
    return publish(
        checkpoint, path, write, _space_needed(checkpoint, chosen, max_kl), force=force, verify=verify, max_kl=max_kl
    )


def _calibration_text(path: Path) -> str:
    if path.is_file() and path.stat().st_size > _MAX_CALIBRATION_BYTES:
        raise InputError(
            f"{path} is over the limit of 16 MiB, and about 60 kB of it would be used. Give a sample of it."
        )
    return read_text(path).strip()


def _space_needed(checkpoint: Checkpoint, target: Target, max_kl: float | None) -> int:
    """Quantised matrices are spooled and then copied, and a search also keeps an 8-bit copy and tries larger mixes."""
    weights = sum(tensor.size for tensor in checkpoint.tensors.values())
    if target.quantised and not max_kl:
        return 2 * quantised_bytes(weights, checkpoint.tensors[checkpoint.head].size, BITS[target.precision])
    return weights * (4 if target.quantised else target.dtype.itemsize)


def _write_quantised(
    folder: Path,
    checkpoint: Checkpoint,
    target: Target,
    options: dict[str, Any],
    text: str | None,
    fast: bool,
    max_kl: float | None,
) -> dict[str, Any]:
    from isologit.export.quantise.plan import Quantiser, Recipe
    from isologit.runtime.tokenizer import encode, load_tokenizer

    calibrated = text is not None or not (fast or target.precision == "int8")
    tokenizer = load_tokenizer(checkpoint.side_files, checkpoint.architecture.name) if calibrated or max_kl else None
    if text is not None and tokenizer is None:
        raise InputError("--calibration needs a tokenizer, and the source has none. Leave it out.")
    rows = checkpoint.config.vocab_size
    ids = None if text is None else encode(tokenizer, text, rows)
    recipe = Recipe(calibrated, not fast, ids, min(rows, len(tokenizer)) if tokenizer else rows)
    recorded = {
        "rotated": recipe.rotated,
        "calibration": "your text" if ids else "self-sampled" if calibrated else None,
    }
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        quantiser = Quantiser(checkpoint, target, recipe, folder / target.graph_file, Path(scratch))
        if max_kl is None:
            quantiser.write_default()
        else:
            checkpoint.new_manifest("onnx", **options, **recorded).write(folder)
            quantiser.write_within(max_kl, _kl_meter(folder, checkpoint, tokenizer))
    counts = Counter(
        f"int{quantiser.bits[name]}" if name in quantiser.bits else target.activations for name in quantiser.matrices
    )
    return {**recorded, "fused_attention": quantiser.fused_attention, "matrices": dict(counts), "max_kl": max_kl}


def _kl_meter(folder: Path, source: Checkpoint, tokenizer: Any) -> Callable[[], float]:
    """Measures the graph on disk as the final check will, through the real runtime."""
    from isologit.parity.onnx_subject import OnnxSubject
    from isologit.parity.reference import open_reference
    from isologit.parity.trials import held_out_meter
    from isologit.runtime.artifact import open_artifact

    meter = held_out_meter(open_reference(source), tokenizer)
    return lambda: meter(OnnxSubject(open_artifact(Location(folder)), "cpu"))
