"""Convert and export language models, and prove that their logits did not change."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when ONNX Runtime is first imported

if TYPE_CHECKING:
    from isologit.commands.bench import bench as bench
    from isologit.commands.convert import hf_to_native as hf_to_native
    from isologit.commands.convert import import_checkpoint as import_checkpoint
    from isologit.commands.convert import native_to_dcp as native_to_dcp
    from isologit.commands.convert import native_to_hf as native_to_hf
    from isologit.commands.convert import native_to_pth as native_to_pth
    from isologit.commands.export_onnx import export_onnx as export_onnx
    from isologit.commands.export_program import export_program as export_program
    from isologit.commands.generate import Generator as Generator
    from isologit.commands.generate import generate as generate
    from isologit.commands.inspect import inspect as inspect
    from isologit.commands.load import load as load
    from isologit.commands.verify import verify as verify
    from isologit.errors import InputError as InputError
    from isologit.errors import IsologitError as IsologitError
    from isologit.models.attention import KVCache as KVCache
    from isologit.parity.report import ParityError as ParityError
    from isologit.parity.report import Report as Report

# Imported on first use: torch alone takes over a second, and a plain conversion does without it.
_HOMES = {
    "commands.bench": ["bench"],
    "commands.convert": ["hf_to_native", "import_checkpoint", "native_to_dcp", "native_to_hf", "native_to_pth"],
    "commands.export_onnx": ["export_onnx"],
    "commands.export_program": ["export_program"],
    "commands.generate": ["Generator", "generate"],
    "commands.inspect": ["inspect"],
    "commands.load": ["load"],
    "commands.verify": ["verify"],
    "errors": ["InputError", "IsologitError"],
    "models.attention": ["KVCache"],
    "parity.report": ["ParityError", "Report"],
}
_PUBLIC = {name: home for home, names in _HOMES.items() for name in names}


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'isologit' has no attribute {name!r}")
    return getattr(import_module(f"isologit.{_PUBLIC[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_PUBLIC)
