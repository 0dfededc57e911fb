"""Our folders load unchanged in the real clients, and give transformers' greedy tokens."""

import json
import subprocess
from pathlib import Path

import onnxruntime_genai as genai
import pytest
import tiny
import torch
from tiny import TOKENS, assert_close

import isologit

HERE = Path(__file__).parent
OPTIMUM_PYTHON = HERE.parent / ".venv-optimum" / "bin" / "python"
ROWS, COUNT = [[5, 6, 7, 8, 9, 10], [40, 41]], 10
needs_optimum = pytest.mark.skipif(not OPTIMUM_PYTHON.exists(), reason="`make test` installs optimum")


def source_for(family):
    """optimum works a Llama's head_dim out from the width."""
    return tiny.save(family, family, vocab_size=tiny.END + 1, **({"hidden_size": 96} if family != "gpt2" else {}))


def expected(source):
    rows = [
        tiny.upstream(source).generate(torch.tensor([row]), max_new_tokens=COUNT)[0, len(row) :].tolist()
        for row in ROWS
    ]
    assert all(len(row) == COUNT for row in rows)
    return rows


def genai_greedy(folder, rows):
    model, width = genai.Model(str(folder)), max(map(len, rows))
    settings = genai.GeneratorParams(model)
    settings.set_search_options(max_length=width + COUNT, batch_size=len(rows))
    generator = genai.Generator(model, settings)
    generator.append_tokens([row + [tiny.END] * (width - len(row)) for row in rows])
    while not generator.is_done():
        generator.generate_next_token()
    return [generator.get_sequence(n)[width:].tolist() for n in range(len(rows))]


@pytest.mark.parametrize("options", [{}, {"logits": "last"}, {"target": "portable"}], ids=str)
@pytest.mark.parametrize("family", tiny.SHAPES)
def test_onnxruntime_genai(family, options):
    source = source_for(family)
    folder, wanted = isologit.export_onnx(source, "onnx", verify=False, **options).path, expected(source)
    assert genai_greedy(folder, ROWS[:1]) == wanted[:1]
    assert genai_greedy(folder, ROWS) == wanted


def in_transformers4(*jobs):
    script = HERE / "clients" / "with_transformers4.py"
    done = subprocess.run([OPTIMUM_PYTHON, script], input=json.dumps(jobs, default=str), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@needs_optimum
def test_optimum():
    sources = [source_for(family) for family in ("llama", "gpt2")]
    cases = [(source, target) for source in sources for target in ("cpu", "portable")]
    folders = [
        isologit.export_onnx(source, f"{source}-{target}", target=target, verify=False).path for source, target in cases
    ]
    assert in_transformers4(*(("greedy", folder, ROWS, COUNT) for folder in folders)) == [
        expected(source) for source, _ in cases
    ]


@needs_optimum
def test_transformers_4_reads_our_folders_as_5_does():
    scaled = {"rope_parameters": tiny.LLAMA3 | {"factor": 8.0, "rope_theta": 5e5}}
    sources = [tiny.save(family, family, **({} if family == "gpt2" else scaled)) for family in tiny.SHAPES]
    folders = [
        isologit.native_to_hf(isologit.hf_to_native(s, f"{s}-native", verify=False), f"{s}-back").path for s in sources
    ]
    for source, logits in zip(
        sources, in_transformers4(*(("logits", f, TOKENS.tolist()) for f in folders)), strict=True
    ):
        assert_close(logits, tiny.upstream_logits(source))


@needs_optimum
def test_optimums_own_export_is_judged():
    """transformers 4 reads a version 5 config as theta 10000, so the second export is silently wrong."""
    sources = [
        source_for("gpt2"),
        tiny.save("theta", hidden_size=96, rope_theta=5e5, tokenizer=False),
        source_for("llama"),
    ]
    for source in sources:
        for path in source.glob("tokenizer*"):
            path.unlink()
    in_transformers4(*(("export", source, f"{source}-optimum") for source in sources))
    assert [isologit.verify(f"{source}-optimum", source).passed for source in sources] == [True, False, True]


@pytest.mark.skipif(
    not (HERE / "clients" / "node_modules").exists(), reason="`make test` installs it where there is Node"
)
def test_transformers_js(family):
    source = source_for(family)

    def greedy(**options):
        folder = isologit.export_onnx(source, "js", layout="transformers.js", force=True, **options).path.resolve()
        done = subprocess.run(
            ["node", HERE / "clients" / "greedy.js", folder, json.dumps(ROWS), str(COUNT)],
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr[-2000:]
        return json.loads(done.stdout.splitlines()[-1])

    assert greedy() == expected(source)
    assert greedy(precision="int4", fast=True)[:1] == genai_greedy("js", ROWS[:1])
