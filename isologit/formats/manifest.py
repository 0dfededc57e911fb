"""`isologit.json`: what an output is, where it came from, and how it was checked."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, fields
from importlib import metadata
from pathlib import Path
from typing import Any, get_origin

from isologit.errors import InputError
from isologit.formats.file_names import MANIFEST
from isologit.formats.files import inside, member, read_json, write_json

FORMAT_VERSION = 1
KINDS = ("native", "hf", "dcp", "onnx", "program")
_LIBRARIES = ("isologit", "torch", "transformers", "onnx", "onnxruntime", "onnxruntime-gpu", "peft")


@dataclass
class Manifest:
    kind: str
    architecture: str
    config: dict[str, Any]
    tokens: dict[str, Any] = field(default_factory=dict)
    source: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, Any] = field(default_factory=dict)
    verification: dict[str, Any] = field(default_factory=dict)
    files: dict[str, Any] = field(default_factory=dict)  # name to SHA-256; null under --no-verify
    probe: dict[str, Any] = field(default_factory=dict)

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, **asdict(self)})


def has_manifest(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def read_manifest(folder: Path) -> Manifest:
    content = read_json(folder, MANIFEST)
    version = content.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{folder} has format version {version}, and this isologit reads up to {FORMAT_VERSION}: upgrade isologit."
        )
    wrong = [f.name for f in fields(Manifest) if not isinstance(content.get(f.name), get_origin(f.type) or str)]
    if version != FORMAT_VERSION or wrong or content["kind"] not in KINDS:
        key = "format_version" if version != FORMAT_VERSION else wrong[0] if wrong else "kind"
        raise InputError(f"{folder / MANIFEST} has no valid {key!r}. Restore it, or convert the model again.")
    return Manifest(**{f.name: content[f.name] for f in fields(Manifest)})


def listed_files(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if not path.is_dir() and path != folder / MANIFEST)
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_files(folder: Path, names: list[str]) -> dict[str, str]:
    with ThreadPoolExecutor(4) as pool:
        return dict(zip(names, pool.map(hash_file, [member(folder, name) for name in names]), strict=True))


def library_versions() -> dict[str, str]:
    return {name: found.version for name in _LIBRARIES for found in metadata.distributions(name=name)}


def changed_files(folder: Path, manifest: Manifest) -> list[str]:
    """Those that are gone, or no longer have their recorded hash."""
    recorded = {name: digest for name, digest in manifest.files.items() if digest}
    found = hash_files(folder, [name for name in recorded if inside(folder, name).exists()])
    return [name for name, digest in recorded.items() if found.get(name) != digest]
