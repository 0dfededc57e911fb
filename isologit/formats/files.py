"""Reading from a model's folder, which may be a stranger's."""

import json
import os
from pathlib import Path
from typing import Any

from isologit.errors import InputError, first_line
from isologit.terminal import size_text

MAX_JSON_BYTES = 16 << 20
_LFS_POINTER = b"version https://git-lfs"


def cached_repository(folder: Path) -> Path | None:
    """`models--OWNER--NAME`, if the folder is a snapshot in the Hub's cache."""
    home = folder.resolve()
    return home.parents[1] if home.parent.name == "snapshots" and home.parents[1].name.startswith("models--") else None


def inside(folder: Path, name: object) -> Path:
    """The path that a header or index names, if it lies inside the folder. The Hub cache's links count as inside."""
    if not isinstance(name, str) or not name.isprintable() or not name or len(name.encode()) > 255:
        raise InputError(f"{folder} names a file {name!r:.300}, which is not a file name. Get a clean copy of it.")
    path, allowed = folder / name, [folder.resolve()]
    if repository := cached_repository(folder):
        allowed += [repository / "blobs", repository.parent / "blobs"]
    if ".." in Path(name).parts or not any(Path(os.path.realpath(path)).is_relative_to(root) for root in allowed):
        raise InputError(f"{name!r} leads outside {folder}. If you trust it, copy the file itself into that folder.")
    return path


def member(folder: Path, name: object) -> Path:
    """A file inside the folder, which must be there."""
    path = inside(folder, name)
    if not path.is_file():
        raise InputError(f"{path} is missing. Copy or download the model again.")
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise InputError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in {folder}.")
    return path


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def read_json(folder: Path, name: str) -> dict[str, Any]:
    path = member(folder, name)
    if (size := path.stat().st_size) > MAX_JSON_BYTES:
        raise InputError(f"{path} is {size_text(size)}, over the limit of 16 MiB for JSON. Get a clean copy of it.")
    return parse_json(path.read_bytes(), str(path))


def parse_json(data: bytes, origin: str) -> dict[str, Any]:
    def unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if found.setdefault(key, value) is not value and found[key] != value:
                raise InputError(f"{origin} gives {key!r:.200} twice, with different values. Remove one.")
        return found

    try:
        parsed = json.loads(data, object_pairs_hook=unambiguous)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin} is not valid JSON: {first_line(error)}. Correct it or get a clean copy.") from None
    if not isinstance(parsed, dict):
        raise InputError(f"{origin} must hold a JSON object. Correct it or get a clean copy.")
    return parsed


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
