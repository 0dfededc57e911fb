"""`generate`, with its drafts, beside onnxruntime-genai on the builder's export at the same precision."""

from pathlib import Path

import isologit
from benchmarks import commands
from benchmarks.commands import built
from benchmarks.exports import recipes
from benchmarks.models import model_folder
from benchmarks.timing import genai_stream, race
from isologit.runtime.sampling import Sampling

_PASSAGE = (
    "The observatory was built on a ridge above the town in 1924, with money left by a local brewer. Its main "
    "telescope was used for forty years to measure the positions of faint stars, until street lighting made the sky "
    "too bright. The building is now run by volunteers, who open it to the public on the first Friday of each month."
)
_CODE = Path(__file__).with_name("timing.py").read_text(encoding="utf-8").partition("def genai_stream")[2][:520]
PROMPTS = {
    "edit": f"Fix the spelling in this text, and change nothing else:\n\n{_PASSAGE.replace('telescope', 'telescop')}",
    "edit code": f"Rename the variable `config` to `options` in this code:\n\n```python\ndef genai_stream{_CODE}\n```",
    "extract": f"{_PASSAGE}\n\nQuote the sentence about the main telescope, word for word.",
    "free story": "Write a short story about a lighthouse keeper who finds a letter.",
    "free answer": "Why is the sky blue?",
}


def main() -> None:
    options = commands.parser(__doc__, ["135M"]).parse_args()
    work = options.work / "135M-exports"
    known = {
        folder: command
        for group in recipes("135M", model_folder("135M", options.work), work)
        for folder, command in group.items()
    }
    for precision in ("fp32", "int4"):
        theirs, ours = work / f"genai {precision}", work / f"isologit {precision}"
        if not all(built(known[folder], folder) for folder in (theirs, ours)):
            continue
        generator, peer = isologit.Generator(ours), genai_stream(theirs)
        streams = {
            "genai": peer,
            "isologit --no-speculate": lambda prompt, count, loop=generator.decoding: loop.one(
                prompt, count, Sampling(), False
            ),
            "isologit": lambda prompt, count, loop=generator.decoding: loop.one(prompt, count, Sampling()),
        }
        for task, text in PROMPTS.items():
            prompt = generator.encode(text, chat=True)
            answer = list(generator.decoding.one(prompt, 128, Sampling()))
            triples = set(zip(prompt, prompt[1:], prompt[2:], strict=False))
            repeated = sum(triple in triples for triple in zip(answer, answer[1:], answer[2:], strict=False)) / len(
                answer
            )
            print(f"{precision}, {task}: {len(answer)} tokens, {repeated:.0%} of them repeating the prompt")
            race(streams, prompt, len(answer), options.rounds)


if __name__ == "__main__":
    main()
