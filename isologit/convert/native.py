"""The native format: a manifest beside safetensors files with the reference modules' own names."""

from pathlib import Path
from typing import Any

from isologit.convert.architecture import Architecture
from isologit.convert.checkpoint import Checkpoint, map_tensors
from isologit.convert.hf import token_ids
from isologit.convert.registry import architecture_named
from isologit.convert.table import native_rows, tidy_names
from isologit.errors import InputError
from isologit.formats.file_names import MANIFEST
from isologit.formats.hub import Location
from isologit.formats.lazy import Tensors
from isologit.formats.manifest import Manifest
from isologit.formats.side_files import side_files
from isologit.models.config import Config
from isologit.models.settings import build


def manifest_model(manifest: Manifest, folder: Path) -> tuple[Architecture[Any], Config, dict[str, Any]]:
    """The architecture, its config and the special token ids."""
    try:
        architecture = architecture_named(manifest.architecture)
        return architecture, build(architecture.config_class, manifest.config), token_ids(manifest.tokens)
    except InputError as error:
        raise InputError(f"{folder / MANIFEST}: {error}") from None


def from_native_names(
    architecture: Architecture[Any], config: Config, stored: Tensors, where: object
) -> tuple[Config, Tensors]:
    stored = tidy_names(stored, where, {}, architecture.stale)
    return map_tensors(architecture, config, lambda config: native_rows(architecture.rows(config)), stored, where)


def read_native(location: Location, manifest: Manifest, stored: Tensors) -> Checkpoint:
    architecture, config, tokens = manifest_model(manifest, location.folder)
    config, tensors = from_native_names(architecture, config, stored, location.folder)
    return Checkpoint(
        architecture, config, tensors, location, manifest.kind, tokens, side_files(location.folder), manifest
    )
