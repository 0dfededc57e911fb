"""The manual's examples, run page by page with small models in place of the published ones."""

import re
import shlex
from pathlib import Path

import pytest
import tiny
import torch
from llms_from_scratch.ch04 import GPTModel

from isologit.export.quantise import own_text

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(<!-- not run: .*? -->\n)?^```(\w*)\n((?s:.*?))^```", re.MULTILINE)


def examples(page):
    found = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [
        (language, code) for skipped, language, code in found if not skipped and language in ("sh", "python", "yaml")
    ]


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(cli, made, monkeypatch, page):
    monkeypatch.setattr(own_text, "ROWS", 16)
    sizes = {"vocab_size": 261, "context_length": 32, "emb_dim": 96, "n_heads": 12, "n_layers": 1}
    model = tiny.randomise(GPTModel(sizes | {"drop_rate": 0.1, "qkv_bias": False}))
    torch.save(model.state_dict(), "model.pth")
    Path("sample.txt").write_text("Some text of the kind that the model will see. " * 40)
    names = {"model": model, "input_ids": tiny.TOKENS}
    for language, code in examples(page):
        code = code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(made("llama")))
        code = code.replace("openai-community/gpt2", str(made("gpt2")))
        if language == "python":
            before = set(names)
            exec(code, names)
            for name in names.keys() - before:
                if name.startswith("test_"):
                    names[name]()
            continue
        for line in re.findall(r"run: (isologit .*)", code) if language == "yaml" else code.splitlines():
            program, *arguments = shlex.split(line, comments=True)
            outcome = cli(*arguments)
            assert (program, outcome.code) == ("isologit", 0), line + outcome.out + outcome.err


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]
