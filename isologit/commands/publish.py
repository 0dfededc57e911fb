"""The steps that every writing command shares: stage, write, verify, record, and only then appear."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from isologit.commands.lineage import judging_source, record_of
from isologit.convert.checkpoint import Checkpoint
from isologit.formats.hub import Source
from isologit.formats.manifest import Manifest, hash_files, library_versions, listed_files
from isologit.formats.output import staged
from isologit.formats.ranks import ALONE, Ranks
from isologit.formats.side_files import copy_side_files
from isologit.parity.report import ParityError, Report

Checker = Callable[[Path, Report], None]


@dataclass(frozen=True)
class Written:
    """What a writing command returns. It can be passed wherever a path is wanted."""

    path: Path
    report: Report
    arguments: dict[str, Any] = field(default_factory=dict)  # of the constructor, from `native_to_pth`

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def output_path(out: Source | None, source: Checkpoint, suffix: str) -> Path:
    if out is not None:
        return Path(out).expanduser()
    name = (
        source.location.file.stem
        if source.format not in ("hf", "native") and source.location.file
        else source.location.name
    )
    return Path("checkpoints") / f"{name.rpartition('/')[2].removesuffix('-native')}{suffix}"


def protected_paths(source: Checkpoint) -> list[Path]:
    paths = [source.location.file or source.location.folder, *(path.parent for path in source.side_files.values())]
    return [*paths, source.adapter.folder] if source.adapter else paths


def publish(
    source: Checkpoint,
    out: Path,
    write: Callable[[Path], Manifest],
    nbytes: int,
    *,
    force: bool,
    verify: bool,
    max_kl: float | None = None,
    checker: Checker | None = None,
    ranks: Ranks = ALONE,
) -> Written:
    """`write` runs on every rank, and the rest on the first. Without a `checker`, the source is the judge."""
    with ExitStack() as stack:

        def begin() -> Path:
            folder = stack.enter_context(staged(out, force=force, sources=protected_paths(source), nbytes=nbytes))
            copy_side_files(source.side_files, folder)
            return folder

        def finish() -> Report:
            report = Report(str(out))
            judge = judging_source(source) if verify and not checker else source
            manifest.source, manifest.versions = record_of(judge), library_versions()
            manifest.files = dict.fromkeys(listed_files(folder))
            if verify:
                from isologit.commands.verify import check_folder

                manifest.write(folder)
                checker(folder, report) if checker else check_folder(folder, judge, report, max_kl)
                if not report.passed:
                    raise ParityError(report)
                manifest.files, manifest.probe = hash_files(folder, list(manifest.files)), report.probe
            manifest.verification = {key: value for key, value in report.to_json().items() if key != "artifact"}
            manifest.write(folder)
            stack.close()
            return report

        folder = ranks.first(begin)
        manifest = ranks.each(lambda: write(folder))
        return Written(out, ranks.first(finish))
