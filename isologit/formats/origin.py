"""Where a model came from, recorded so that the check can be repeated later.

A manifest may be a stranger's, so it never holds a path for us to follow. It names a local source by
a fingerprint, and the user's own cache remembers where that fingerprint was last seen.
"""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from isologit.errors import InputError
from isologit.formats.file_names import ADAPTER_CONFIG, CONFIG, MANIFEST, META_PARAMS
from isologit.formats.files import inside
from isologit.formats.hub import Location, Wanted, download, whole_model
from isologit.formats.manifest import hash_file

_SAMPLES, _SAMPLE_BYTES = 64, 4096
_MODEL_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".distcp")
_MODEL_CONFIGS = (CONFIG, ADAPTER_CONFIG, META_PARAMS, MANIFEST)


def describe(location: Location) -> dict[str, Any]:
    if location.repo:
        return {"hub": location.repo, "revision": location.revision}
    return {"local": location.name, "revision": _fingerprint(location.folder)}


def remember(location: Location) -> None:
    if not location.repo:
        _note(_fingerprint(location.folder), os.fsencode(location.folder.resolve()))


def find(record: Any, wanted: Wanted = whole_model) -> Location | None:
    """The recorded source, or None if it is a local one that has moved or changed."""
    match record:
        case {"hub": str(repo), "revision": str(revision)}:
            return download(repo, revision, wanted)
        case {"local": str(), "revision": str(fingerprint)} if re.fullmatch("[0-9a-f]{40}", fingerprint):
            with suppress(OSError):
                folder = Path(os.fsdecode((_cache() / fingerprint).read_bytes()))
                if _fingerprint(folder) == fingerprint:
                    return Location(folder)
    return None


def note_built_here(path: Path) -> None:
    """A .pt2 file is a program. Only those that this user made are loaded without asking."""
    _note(hash_file(path), b"")


def was_built_here(path: Path) -> bool:
    return (_cache() / hash_file(path)).exists()


def _note(key: str, content: bytes) -> None:
    with suppress(OSError):  # a read-only home costs only the convenience
        _cache().mkdir(parents=True, exist_ok=True)
        (_cache() / key).write_bytes(content)


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "isologit"


def _fingerprint(folder: Path) -> str:
    """A hash of samples from each model file: enough to tell one checkpoint from the next."""
    digest = hashlib.blake2b(digest_size=20)
    for path in sorted(folder.iterdir()):
        if path.is_file() and (path.suffix in _MODEL_SUFFIXES or path.name in _MODEL_CONFIGS):
            # A stray file that leads outside the folder, or cannot be read, is no part of the model.
            with suppress(InputError, PermissionError), inside(folder, path.name).open("rb") as file:
                size = path.stat().st_size
                digest.update(os.fsencode(f"{path.name}:{size}"))
                for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                    file.seek(offset)
                    digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
