"""Which source an output answers to, now and when it is verified again later."""

from typing import Any

from isologit.convert.checkpoint import Checkpoint
from isologit.convert.source import read_checkpoint
from isologit.errors import InputError
from isologit.formats import origin
from isologit.formats.manifest import Manifest, changed_files
from isologit.terminal import notice


def record_of(source: Checkpoint) -> dict[str, Any]:
    """For the manifest of something made from `source`. It also notes where a local source lies."""
    record = {"format": source.format, **origin.describe(source.location)}
    origin.remember(source.location)
    if source.adapter:
        record["adapter"] = origin.describe(source.adapter)
        origin.remember(source.adapter)
    return record


def recorded_source(manifest: Manifest) -> Checkpoint | None:
    """None, with a notice, if it cannot be had."""
    record = manifest.source
    if record.get("format") not in ("hf", "native", "dcp"):
        return None
    try:
        location = origin.find(record)
        if location and "adapter" in record:
            from isologit.convert.lora import adapter_files, merge_adapter

            if adapter := origin.find(record["adapter"], adapter_files):
                return merge_adapter(read_checkpoint(location), adapter)
        elif location:
            return read_checkpoint(location)
        notice(
            f"The source {record.get('local', record.get('hub'))!r} has moved or changed, or is not on this machine."
        )
    except InputError as error:
        notice(f"The source cannot be opened. {error}")
    return None


def judging_source(source: Checkpoint) -> Checkpoint:
    """A native folder that is an exact copy answers to its Hugging Face original, so that transformers judges."""
    manifest = source.manifest
    if not manifest or source.format == "hf":
        return source
    if manifest.options.get("exact_copy") and (original := recorded_source(manifest)):
        return original
    if changed := changed_files(source.location.folder, manifest):
        raise InputError(
            f"{changed[0]} in {source.location.folder} has changed since it was verified. "
            "Restore it or, if you meant that, take the folder in again with `isologit convert import`."
        )
    return source
