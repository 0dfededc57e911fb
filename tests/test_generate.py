"""Generation through every runner."""

import json
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import tiny
import torch

import isologit
from isologit.runtime.lookup import Drafter
from isologit.runtime.sampling import Sampling
from isologit.runtime.tokenizer import stream_text

ARTIFACTS = [
    ("hf", {}),
    ("native", {}),
    ("onnx", {}),
    ("onnx", {"target": "portable"}),
    ("onnx", {"logits": "last"}),
    ("program", {}),
]
PROMPT = "one two three, one two three, one two"
NO_GPU = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")


def expected_text(source, generator, prompt, count):
    tokens = tiny.upstream_greedy(source, generator.encode(prompt), count)
    return generator.tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize(("kind", "options"), ARTIFACTS, ids=str)
def test_greedy_text_is_transformers(made, family, kind, options):
    generator, prompts = isologit.Generator(made(family, kind, **options)), [PROMPT, "a", "hello there"]
    expected = [expected_text(made(family), generator, prompt, 30) for prompt in prompts]
    assert ["".join(generator.stream(prompt, 30)) for prompt in prompts] == expected
    assert generator.batch(prompts, 30) == expected


def test_the_command_streams_to_standard_output(cli, made):
    outcome = cli("generate", made("llama", "onnx"), "hello", "--max-new-tokens", 9)
    assert (outcome.code, outcome.out) == (0, isologit.generate(made("llama"), "hello", 9) + "\n")


@pytest.mark.parametrize(("kind", "options"), [a for a in ARTIFACTS[1:] if "logits" not in a[1]], ids=str)
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.8, seed=3)], ids=["greedy", "sampled"])
@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_drafts_never_change_the_result(made, monkeypatch, family, kind, options, sampling):
    decoding, prompt = isologit.Generator(made(family, kind, **options)).decoding, [1, 2, 3]
    plain = list(decoding.one(prompt, 50, sampling, speculate=False))
    lengths = []

    def partly_right(self, room):
        draft = plain[len(self.tokens) - len(prompt) :][: min(room, 5)]
        lengths.append(len(draft))
        return [(token + (n == len(lengths) % 7)) % 256 for n, token in enumerate(draft)]

    monkeypatch.setattr(Drafter, "draft", partly_right)
    assert list(decoding.one(prompt, 50, sampling)) == plain
    assert len(lengths) < len(plain) / 2


def steps_and_waste(prompt, answer):
    drafter, done, steps, wasted = Drafter(prompt), 0, 0, 0
    while done < len(answer):
        draft = drafter.draft(len(answer) - done - 1)
        accepted = next((n for n, token in enumerate(draft) if token != answer[done + n]), len(draft))
        for token in answer[done : done + accepted + 1]:
            drafter.append(token)
        done, steps, wasted = done + accepted + 1, steps + 1, wasted + len(draft) - accepted
    return steps, wasted


def test_the_drafter_speeds_up_on_copies_and_backs_off_elsewhere():
    random = np.random.default_rng(0)
    text = random.integers(1000, size=200).tolist()
    assert steps_and_waste(text, text)[0] < 30
    assert steps_and_waste(random.integers(5, size=200).tolist(), random.integers(5, size=500).tolist())[1] < 30


def test_one_cache_buffer_is_updated_in_place(made):
    runner = isologit.Generator(made("llama", "onnx")).decoding.runner
    runner.reset(1, 16)
    buffer = runner.cache["past_key_values.1.key"]
    runner.feed(np.array([[1, 2, 3]]))
    runner.feed(np.array([[4]]))
    addresses = [value.data_ptr() for value in (*runner.fixed.values(), runner.logits)]
    runner.feed(np.array([[5]]))
    assert buffer.numpy().any((0, 1, 3)).tolist() == [True] * 5 + [False] * 11
    assert addresses == [value.data_ptr() for value in (*runner.fixed.values(), runner.logits)]


def test_it_stops_at_any_of_several_end_tokens(made):
    generator = isologit.Generator(made("llama", "onnx"))
    tokens = list(generator.decoding.one([1, 2, 3], 8, Sampling()))
    tiny.edit_json(
        shutil.copytree(made("llama", "onnx"), "onnx") + "/generation_config.json", eos_token_id=[tiny.END, tokens[3]]
    )
    assert list(isologit.Generator("onnx").decoding.one([1, 2, 3], 8, Sampling())) == tokens[: tokens.index(tokens[3])]


def test_spare_rows_are_never_sampled():
    tiny.edit_weights(tiny.save("hf"), lambda t: t["lm_head.weight"][tiny.END + 1 :].mul_(50))
    assert tiny.upstream_logits("hf").argmax(-1).max() > tiny.END
    decoding = isologit.Generator("hf").decoding
    for sampling in (Sampling(), Sampling(5.0, seed=0)):
        assert max(decoding.one([1], 100, sampling)) <= tiny.END


@pytest.mark.parametrize("kind", ["native", "onnx"])
def test_more_tokens_than_positions(cli, made, family, kind):
    cli("generate", made(family, kind), "x" * 129).refused("129 tokens", "128 positions")
    cli("generate", made(family, kind), "x" * 120, "--max-new-tokens", 10).refused("--max-new-tokens 9")
    assert cli("generate", made(family, kind), "x" * 120).code == 0


@NO_GPU
@pytest.mark.parametrize(("kind", "options"), [("native", {}), ("onnx", {"target": "cuda"}), ("program", {})], ids=str)
def test_cuda_is_never_quietly_the_cpu(cli, made, kind, options):
    artifact = made("llama", kind, **options)
    for command in (["generate", artifact, "hi"], ["verify", artifact], ["bench", artifact, "--prompt-tokens", 4]):
        cli(*command, "--device", "cuda").refused("CUDA was asked for", "--device cpu")


@NO_GPU
def test_a_provider_that_falls_back_is_an_error(cli, made, monkeypatch):
    monkeypatch.setattr("isologit.runtime.sessions.require_cuda", lambda: None)
    cli("generate", made("llama", "onnx", target="cuda"), "hi", "--device", "cuda").refused("CUDA")


def test_sampling_is_seeded(made):
    texts = [isologit.generate(made("gpt2", "onnx"), "hi", 20, temperature=1.0, seed=seed) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"temperature": 0}, [0, 1, 0, 0]),
    ],
)
def test_sampling_follows_its_distribution(options, weights):
    random, logits = np.random.default_rng(0), np.log(np.float32([0.1, 0.4, 0.2, 0.3]))
    counts = Counter(Sampling(**options).choose(logits, random) for _ in range(5000))
    assert [counts[n] / 5000 for n in range(4)] == pytest.approx([w / sum(weights) for w in weights], abs=0.025)


def test_bad_options_and_missing_parts(cli, made):
    for option, value in (
        ("--top-p", 0),
        ("--top-k", 0),
        ("--temperature", -1),
        ("--temperature", "nan"),
        ("--max-new-tokens", 0),
    ):
        cli("generate", made("gpt2"), "hi", option, value).refused(option[2:])
    cli("generate", tiny.save("bare", tokenizer=False), "hi").refused("no tokenizer")
    (tiny.save("plain") / "chat_template.jinja").unlink()
    cli("generate", "plain", "hi", "--chat").refused("chat template")


def test_chat_goes_through_the_template(made):
    native = made("llama", "native")
    assert isologit.generate(native, "hi", 9, chat=True) == isologit.generate(native, "[user] hi[assistant]", 9)


def test_streaming_never_splits_a_character(made):
    generator = isologit.Generator(made("gpt2"))
    assert list(stream_text(generator.tokenizer, generator.encode("é"), generator.encode("a€😀b"))) == [
        "a",
        "€",
        "😀",
        "b",
    ]


def test_bench(cli, made):
    arguments = [
        "bench",
        made("llama", "onnx"),
        made("llama", "native"),
        "--prompt-tokens",
        8,
        "--new-tokens",
        4,
        "--rounds",
        1,
    ]
    rows = json.loads(cli(*arguments, "--json").out)
    assert [row["provider"] for row in rows] == ["generate (cpu)", "CPUExecutionProvider", "torch (cpu)"]
    assert all(row["speedup"] == pytest.approx(row["tokens_per_s"] / rows[0]["tokens_per_s"]) for row in rows)
    assert cli(*arguments).out.splitlines()[1].startswith("transformers")
    cli("bench", made("llama", "onnx")).refused("128 positions")


def test_the_command_gives_the_same_text_without_importing_torch(made, family):
    folder = made(family, "onnx")
    command = [sys.executable, "-X", "importtime", "-m", "isologit", "generate", folder, "hi", "--chat"]
    done = subprocess.run(command, capture_output=True, check=True)
    assert done.stdout.decode() == isologit.generate(folder, "hi", chat=True) + "\n"
    assert b"torch._C" not in done.stderr and b"PyTorch" not in done.stderr
