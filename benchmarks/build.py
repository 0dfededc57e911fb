"""Whole-process time and peak resident memory of the writing commands. The tools take turns."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import commands
from benchmarks.commands import Command, genai_builder, isologit
from benchmarks.models import model_folder

# A child inherits its parent's peak memory, so a small process in between does the measuring.
_METER = """import os, sys
_, status, use = os.wait4(os.spawnvp(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
print(status, use.ru_maxrss)"""
_LITGPT_NAMES = {"1B": "Llama-3.2-1B", "135M": "SmolLM2-135M-Instruct"}


def jobs(model: str, source: Path, out: Path) -> dict[str, dict[str, Command]]:
    """Job to tool to command. Every tool writes under `out`."""
    convert, export = isologit("convert", "hf-to-native", source, out), isologit("export", "onnx", source, out)
    link_and_convert = 'mkdir -p "$2" && ln -s "$1"/* "$2" && exec litgpt convert_to_litgpt "$2"'
    litgpt: Command = ["sh", "-c", link_and_convert, "-", source.resolve(), out / _LITGPT_NAMES.get(model, "")]
    return {
        "convert": {
            "isologit": [*convert, "--no-verify"],
            **({"litgpt": litgpt} if model in _LITGPT_NAMES and shutil.which("litgpt") else {}),
            "cp, flushed": ["sh", "-c", 'cp -rL "$1" "$2" && sync "$2"/*', "-", source, out],
        },
        "fp16": {
            "isologit": [*export, "--target", "cuda", "--no-verify"],
            "genai builder": genai_builder(source, out, "fp16", "cuda"),
        },
        "int4-fast": {
            "isologit": [*export, "--precision", "int4", "--fast", "--no-verify"],
            "genai builder": genai_builder(source, out, "int4", "cpu"),
        },
        "int4": {"isologit": [*export, "--precision", "int4"]},
        "verified-convert": {"isologit": convert},
        "verified-fp32": {"isologit": export, "optimum": commands.optimum(source, out)},
        "verified-fp16": {"isologit": [*export, "--target", "cuda"]},
        "help": {"isologit": isologit("--help")},
    }


def measure(command: Command, out: Path) -> tuple[float, float] | None:
    """Seconds and megabytes, or None if it is not installed or fails."""
    # A virtual machine hands idle memory back to its host, and getting it again is slow. Give each tool the same start.
    subprocess.run([sys.executable, "-S", "-c", "b'x' * (6 << 30)"], check=True)
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-S", "-c", _METER, *command], capture_output=True, text=True, env=commands.ENVIRONMENT
    )
    seconds, (status, kilobytes) = time.perf_counter() - start, done.stdout.split()[-2:]
    shutil.rmtree(out, ignore_errors=True)
    os.sync()
    return (seconds, int(kilobytes) * 1024 / 1e6) if status == "0" else None


def main() -> None:
    parser = commands.parser(__doc__, ["135M", "1B"])
    parser.add_argument(
        "--jobs", nargs="+", default=["convert", "fp16", "int4-fast", "help"], choices=jobs("", Path(), Path())
    )
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    options = parser.parse_args()
    for model in options.models:
        out = options.work / "out"
        table = jobs(model, model_folder(model, options.work), out)
        for job in options.jobs:
            tools = {name: command for name, command in table[job].items() if name == "isologit" or not options.alone}
            rounds = [{name: measure(command, out) for name, command in tools.items()} for _ in range(options.rounds)]
            medians = {}
            for name in tools:
                if not all(runs := [each[name] for each in rounds]):
                    print(f"{model:8} {job:17} {name:14} not installed, or failed")
                    continue
                times, peak = sorted(run[0] for run in runs), max(run[1] for run in runs)
                medians[name] = statistics.median(times)
                ratio = medians[name] / medians.get("isologit", float("nan"))
                print(
                    f"{model:8} {job:17} {name:14} {medians[name]:6.2f} s "
                    f"({times[0]:.2f}-{times[-1]:.2f}) {peak:6.0f} MB  {ratio:.2f}x ours",
                    flush=True,
                )


if __name__ == "__main__":
    main()
