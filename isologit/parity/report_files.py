"""The files that a report is written to."""

from collections.abc import Callable
from pathlib import Path

from isologit.errors import InputError
from isologit.formats.file_names import CONFIG, GENAI_CONFIG, MANIFEST
from isologit.formats.hub import Source
from isologit.formats.side_files import is_side_file
from isologit.parity.page import as_html
from isologit.parity.render import as_json, as_junit
from isologit.parity.report import Report

_MODEL_SUFFIXES = (".safetensors", ".index.json", ".onnx", ".onnx_data", ".bin", ".pt", ".pth", ".pt2", ".distcp")


class ReportFiles:
    def __init__(self, json: Source | None, junit: Source | None, html: Source | None) -> None:
        """Checked before the work, and so that a slip of the hand cannot overwrite part of a model."""
        self.renderers: dict[Path, Callable[[Report], str]] = {}
        for name, render in ((json, as_json), (junit, as_junit), (html, as_html)):
            if name is None:
                continue
            path = Path(name)
            if path.is_dir() or (path.exists() and _is_model_file(path.name)) or path in self.renderers:
                raise InputError(f"The report would overwrite {path}. Choose another name.")
            self.renderers[path] = render

    def write(self, report: Report) -> None:
        try:
            for path, render in self.renderers.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(render(report), encoding="utf-8")
        except OSError as error:
            raise InputError(f"Cannot write the report: {error}. Check the path and its permissions.") from None


def _is_model_file(name: str) -> bool:
    return name in (CONFIG, MANIFEST, GENAI_CONFIG) or is_side_file(name) or name.endswith(_MODEL_SUFFIXES)
