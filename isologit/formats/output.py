"""Outputs appear whole or not at all: they are built beside their place, flushed, and renamed into it."""

import errno
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from isologit.errors import InputError
from isologit.formats.manifest import has_manifest, listed_files, read_manifest
from isologit.terminal import size_text

_DESKTOP_LITTER = {".DS_Store", "Thumbs.db"}


@contextmanager
def staged(out: Path, *, force: bool, sources: Sequence[Path], nbytes: int, file: str | None = None) -> Iterator[Path]:
    """Yield an empty folder, which becomes `out` if the body succeeds. With `file`, only that member does."""
    out = out.expanduser().resolve()
    work = out.parent / f".{out.name}.isologit-partial"
    new, old = work / "new", work / "old"
    for source in (source.resolve() for source in sources):
        if source.is_relative_to(out) or (file and out.exists() and out.parent == source):
            raise InputError(f"The output {out} would replace the source {source}, or part of it. Choose another.")
    try:
        with _exclusive(work, out):
            try:
                _clear(work, out)
                _check_replaceable(out, force, bool(file))
                _check_space(work, nbytes)
                new.mkdir()
                yield new
                for path in [*new.rglob("*"), new]:
                    _flush(path)
                _check_replaceable(out, force, bool(file))  # minutes may have passed
                if out.exists():
                    out.rename(old)
                (new / file if file else new).rename(out)
                _flush(out.parent)
            finally:
                _clear(work, out)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        step = "Free some space, or write to another disk" if full else "Check the path and its permissions"
        raise InputError(f"Cannot write {out}: {error}. {step}.") from None


@contextmanager
def _exclusive(work: Path, out: Path) -> Iterator[None]:
    if work.is_symlink():
        raise InputError(f"{work} is a symbolic link, where isologit keeps its unfinished work. Remove it.")
    work.mkdir(parents=True, exist_ok=True)
    lock = FileLock(work / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another run is writing {out}. Wait for it, or choose another output.") from None
    try:
        yield
    finally:
        with suppress(OSError):
            (work / "lock").unlink()
        lock.release()
        with suppress(OSError):
            work.rmdir()


def _clear(work: Path, out: Path) -> None:
    """Remove leftovers. If a run stopped between its two renames, the old output goes back first."""
    if (work / "old").exists() and not out.exists():
        (work / "old").rename(out)
    with suppress(FileNotFoundError):
        (work / "old").rename(work / "discarded")  # so that a half-deleted output is never restored
    for path in work.iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif path.name != "lock":
            path.unlink()


def _check_replaceable(out: Path, force: bool, is_file: bool) -> None:
    if not out.exists():
        return
    if not force:
        raise InputError(f"{out} already exists. Add --force to replace it, or choose another output.")
    if out.is_file() != is_file:
        raise InputError(f"{out} is not a {'file' if is_file else 'folder'}, so --force leaves it. Choose another.")
    ours = read_manifest(out).files if has_manifest(out) else {}
    if others := [name for name in listed_files(out) if name not in ours and Path(name).name not in _DESKTOP_LITTER]:
        raise InputError(
            f"{out} holds files that isologit did not write, such as {others[0]!r}, so --force leaves it. "
            "Move them away, or choose another output."
        )


def _check_space(folder: Path, nbytes: int) -> None:
    if (free := shutil.disk_usage(folder).free) < nbytes:
        raise InputError(
            f"The output needs {size_text(nbytes)}, and {folder.parent} has {size_text(free)} free. "
            "Free some space, or write to another disk."
        )


def _flush(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
