"""The command lines of isologit and its peers, and the shared options of the benchmarks."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

ENVIRONMENT = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
Command = list[str | Path]


def parser(description: str | None, models: list[str]) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--models", nargs="+", default=models)
    arguments.add_argument(
        "--work", type=Path, default=Path("checkpoints/benchmarks"), help="keeps models between runs"
    )
    arguments.add_argument("--rounds", type=int, default=3)
    return arguments


def isologit(*arguments: str | Path) -> Command:
    return [sys.executable, "-m", "isologit", *arguments]


def genai_builder(source: Path, out: Path, precision: str, provider: str, *options: str) -> Command:
    builder: Command = [
        sys.executable,
        "-m",
        "onnxruntime_genai.models.builder",
        "-i",
        source,
        "-o",
        out,
        "-c",
        out / "cache",
    ]
    return [*builder, "-p", precision, "-e", provider, "--extra_options", "hf_token=false", *options]


def optimum(source: Path, out: Path) -> Command:
    return ["optimum-cli", "export", "onnx", "-m", source, "--task", "text-generation-with-past", out]


def mobius(source: Path, out: Path) -> Command:
    return ["mobius", "build", "--config", source, "--dtype", "f32", "--ep", "cpu", "--runtime", "ort-genai", out]


def built(command: Command, out: Path) -> bool:
    """Run a command unless its output is there. A peer that is absent or refuses is reported and left out."""
    if not any(out.glob("model.*")) and shutil.which(command[0]):
        subprocess.run(command, capture_output=True, env=ENVIRONMENT, check=False)
    if not (found := any(out.glob("model.*"))):
        print(f"skipped: {out.name} (its tool is not installed, or refuses this model)")
    return found
