"""Open whatever the user named as a checkpoint."""

from dataclasses import replace

from isologit.convert.checkpoint import Checkpoint
from isologit.convert.hf import read_hf
from isologit.convert.native import read_native
from isologit.errors import InputError
from isologit.formats.file_names import ADAPTER_CONFIG, CONFIG, MANIFEST
from isologit.formats.hub import Location, Source, locate
from isologit.formats.manifest import has_manifest, read_manifest
from isologit.formats.shards import read_weights, weight_files


def open_checkpoint(source: Source, revision: str | None = None, adapter: Source | None = None) -> Checkpoint:
    checkpoint = read_checkpoint(locate(source, revision))
    if adapter is None:
        return checkpoint
    from isologit.convert.lora import adapter_files, merge_adapter

    return merge_adapter(checkpoint, locate(adapter, wanted=adapter_files))


def read_checkpoint(location: Location) -> Checkpoint:
    folder = location.folder
    manifest = read_manifest(folder) if has_manifest(folder) else None
    if manifest and manifest.kind == "dcp":
        from isologit.formats.dcp import read_dcp

        return read_native(location, manifest, read_dcp(folder))
    if manifest and manifest.kind not in ("native", "hf"):
        raise InputError(f"{folder} is an export ({manifest.kind}). Name the checkpoint that it was made from.")
    if not manifest and not (folder / CONFIG).exists():
        step = (
            "It is a LoRA adapter: name its base model, and give this folder as --adapter."
            if (folder / ADAPTER_CONFIG).exists()
            else "For a checkpoint from training code, use `isologit convert import`."
        )
        raise InputError(f"{folder} has neither {CONFIG} nor {MANIFEST}. {step}")
    if location.file and location.file.name not in (CONFIG, MANIFEST, *(used := weight_files(folder))):
        raise InputError(
            f"You named {location.file}, but its folder's weights are in {used[0]}. "
            f"Name the folder, or move the file into a folder of its own with {CONFIG}."
        )
    if manifest and manifest.kind == "native":
        return read_native(location, manifest, read_weights(folder))
    return replace(read_hf(location), manifest=manifest)
