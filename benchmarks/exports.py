"""Size, fidelity and speed of our exports and the peers', each precision in one and the same loop."""

import json
from pathlib import Path

import isologit
from benchmarks import commands
from benchmarks.commands import Command, built, genai_builder
from benchmarks.models import REAL, model_folder
from benchmarks.timing import Stream, genai_stream, race
from isologit.runtime.sampling import Sampling


def recipes(model: str, source: Path, work: Path) -> list[dict[Path, Command]]:
    """Groups that race each other. The first of each is the peer to beat."""

    def ours(name: str, *options: str) -> dict[Path, Command]:
        return {
            work / f"isologit {name}": commands.isologit("export", "onnx", source, work / f"isologit {name}", *options)
        }

    def genai(name: str, precision: str, *options: str) -> dict[Path, Command]:
        return {work / f"genai {name}": genai_builder(source, work / f"genai {name}", precision, "cpu", *options)}

    others = {
        work / f"{tool.__name__} fp32": tool(source, work / f"{tool.__name__} fp32")
        for tool in (commands.mobius, commands.optimum)
    }
    int8, int4 = (ours(name, "--precision", name) for name in ("int8", "int4"))
    fast = ours("int4 --fast", "--precision", "int4", "--fast")
    if "gpt2" in model:  # the builder refuses it
        return [others | ours("fp32") | int8 | int4 | fast]
    if model not in REAL:  # calibrating random weights shows nothing
        return [genai("fp32", "fp32") | ours("fp32"), genai("int4", "int4") | fast]
    return [
        genai("fp32", "fp32") | others | ours("fp32"),
        genai("int8", "int8") | int8,
        genai("int4", "int4") | int4 | ours("int4 --logits last", "--precision", "int4", "--logits", "last") | fast,
        genai("k_quant_mixed", "int4", "algo_config=k_quant_mixed") | ours("--max-kl 0.05", "--max-kl", "0.05"),
    ]


def our_stream(folder: Path, speculate: bool = False) -> Stream:
    from isologit.formats.hub import locate
    from isologit.runtime.artifact import open_artifact, open_runner
    from isologit.runtime.decoding import Decoding

    artifact = open_artifact(locate(folder))
    decoding = Decoding(open_runner(artifact, "cpu"), artifact.context_length)
    return lambda prompt, count: decoding.one(prompt, count, Sampling(), speculate)


def main() -> None:
    parser = commands.parser(__doc__, ["135M", "gpt2"])
    parser.add_argument(
        "--text",
        type=Path,
        help="also measure the quantised exports' KL on this text, and save the points for the plot",
    )
    options = parser.parse_args()
    for model in options.models:
        source, work, points = model_folder(model, options.work), options.work / f"{model}-exports", {}
        for group in recipes(model, source, work):
            folders = [folder for folder, command in group.items() if built(command, folder)]
            for folder in folders if options.text and model in REAL else ():
                if "last" not in folder.name and "fp32" not in folder.name:
                    report = isologit.verify(folder, source, text=options.text)
                    check = next(check for check in report.checks if check.name == "your text")
                    points[folder.name] = (report.size_bytes / 1e6, check.kl)
                    print(
                        f"{model} {folder.name:30} {report.size_bytes / 1e6:6.1f} MB  "
                        f"KL {check.kl:.2g}  top-1 {check.top1:.1%}",
                        flush=True,
                    )
            # The peers' GPT-2 exports do not run in genai, so there all run in our loop.
            loop = our_stream if "gpt2" in model else genai_stream
            entrants = [folder for folder in folders if loop is our_stream or (folder / "genai_config.json").exists()]
            print(f"{model}, in {'genai' if loop is genai_stream else 'isologit'}'s loop:")
            race({folder.name: loop(folder) for folder in entrants}, list(range(100, 356)), 64, options.rounds)
        if points:
            (work / "points.json").write_text(json.dumps(points))


if __name__ == "__main__":
    main()
