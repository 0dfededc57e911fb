"""`verify` in CI: reports, repeating a check from the manifest, and other people's artifacts."""

import json
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
import tiny
import torch

import isologit
from isologit.testing import assert_parity

HOSTILE = "<img src=x onerror=alert(1)>\x1b[2J`*x*"


@pytest.fixture
def broken(made):
    tiny.edit_weights(
        shutil.copytree(made("gpt2", "native"), HOSTILE), lambda t: t["trf_blocks.1.ff.layers.0.bias"].zero_()
    )
    return HOSTILE


def test_every_report_carries_the_verdict_and_keeps_names_as_text(cli, broken, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    outcome = cli("verify", broken, "--json", "r.json", "--junit", "out/r.xml", "--html", "r.html")
    assert outcome.code == 1 and outcome.out.startswith("FAIL") and "\x1b" not in outcome.out

    report = json.loads(Path("r.json").read_text())
    assert (report["passed"], report["checked"], report["provider"]) == (False, "logits", "torch (cpu)")
    assert report["first_divergence"] == "trf_blocks.1.ff" and "all zeros" in report["diagnosis"]
    assert [layer["module"] for layer in report["layers"] if layer["error"] > 100 * layer["noise"]] == [
        "trf_blocks.1.ff"
    ]

    suite = ElementTree.parse("out/r.xml").find("testsuite")
    assert int(suite.get("failures")) == len(suite.findall("testcase/failure")) > 0

    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.feed(Path("r.html").read_text())
    assert tags.count("circle") == len(report["layers"]) and not {"img", "script", "link", "src", "href"} & set(tags)
    summary = Path("summary.md").read_text()
    assert "parity failed" in summary and "<img" not in summary


def test_a_report_does_not_overwrite_a_model(cli, made):
    cli("verify", made("gpt2", "native"), "--json", made("gpt2") / "config.json").refused("overwrite")


@pytest.mark.parametrize(
    ("kind", "options"),
    [("native", {}), ("onnx", {}), ("onnx", {"target": "cuda", "logits": "last"}), ("onnx", {"precision": "int8"})],
)
def test_the_manifest_alone_repeats_the_check(cli, made, monkeypatch, tmp_path, kind, options):
    shutil.copytree(made("llama", kind, **options), "moved")
    manifest = json.loads(Path("moved/isologit.json").read_text())
    assert {"torch", "transformers", "isologit"} <= manifest["versions"].keys() and str(
        tmp_path.parent
    ) not in json.dumps(manifest)
    assert "(transformers)" in isologit.verify("moved").reference

    monkeypatch.setenv("XDG_CACHE_HOME", "another machine")
    offline = isologit.verify("moved")
    assert (offline.passed, offline.checked, offline.reference) == (True, "logits", "its manifest")

    data = next(Path("moved").glob("model.*[sa]"))
    data.write_bytes(data.read_bytes()[:-1] + b"\x01")
    assert cli("verify", "moved").code == 1
    data.unlink()
    assert cli("verify", "moved").code == 1


def test_the_kept_probe_sees_what_hashes_cannot(made, monkeypatch):
    tiny.edit_manifest_config(shutil.copytree(made("llama", "native"), "native"), rope_theta=2e4)
    monkeypatch.setenv("XDG_CACHE_HOME", "another machine")
    assert [check.name for check in isologit.verify("native").checks if check.passed] == ["files"]


def test_an_unverified_artifact_without_its_source_cannot_pass(cli):
    isologit.hf_to_native(tiny.save("hf", seed=11), "native", verify=False)
    assert isologit.verify("native").passed
    tiny.save("hf", seed=12)
    cli("verify", "native").refused("--no-verify", "--against")


def test_own_text_and_budget(cli, made):
    Path("clean.txt").write_bytes(b"one line\nand another " * 20)
    Path("saved.txt").write_bytes(b"\xef\xbb\xbf" + b"one line\r\nand another " * 20)
    half = made("llama", "onnx", target="cuda")
    clean, saved = (isologit.verify(half, text=name).checks for name in ("clean.txt", "saved.txt"))
    assert clean == saved and "your text" in [check.name for check in clean]
    tight = cli("verify", half, "--max-kl", "1e-12")
    assert tight.code == 1 and "over its limit" in tight.out
    Path("empty.txt").write_text("\n")
    Path("long.txt").write_text("x" * 70_000)
    Path("latin.txt").write_bytes(b"caf\xe9")
    for name, word in (
        ("empty.txt", "empty"),
        ("long.txt", "65,536"),
        ("latin.txt", "UTF-8"),
        ("absent.txt", "absent.txt"),
    ):
        cli("verify", half, "--text", name).refused(word)


def test_a_hugging_face_folder(cli, made):
    assert cli("verify", shutil.copytree(made("llama"), "copy"), "--against", made("llama")).code == 0
    tiny.edit_json("copy/config.json", rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    assert "theta is 500000, and should be 10000" in isologit.verify("copy", made("llama")).diagnosis
    cli("verify", "copy").refused("--against")


def test_another_tokenizer_fails(made):
    path = Path(shutil.copytree(made("llama", "native"), "native")) / "tokenizer.json"
    content = json.loads(path.read_text())
    vocabulary = content["model"]["vocab"]
    vocabulary["a"], vocabulary["e"] = vocabulary["e"], vocabulary["a"]
    path.write_text(json.dumps(content))
    assert [check.name for check in isologit.verify("native", made("llama")).checks if not check.passed] == [
        "tokenizer"
    ]


def test_any_callable(made):
    model = tiny.upstream(made("llama"))
    assert assert_parity(model, made("llama")).checked == "logits"
    assert isologit.verify(lambda tokens: model(tokens).logits.numpy(), made("llama")).passed
    with pytest.raises(AssertionError, match="FAIL"):
        assert_parity(lambda tokens: model(tokens).logits * 1.001, made("llama"))
    report = isologit.verify(
        lambda tokens: model(tokens).logits.index_fill(-1, torch.tensor(7), torch.nan), made("llama")
    )
    assert not report.passed and json.dumps(report.to_json(), allow_nan=False)
    with pytest.raises(isologit.InputError, match="shape"):
        isologit.verify(lambda tokens: model(tokens).logits[:, -1], made("llama"))
    half = isologit.load(made("llama"), dtype="bf16")
    assert (
        isologit.verify(half, made("llama"), precision="bf16").passed
        and not isologit.verify(half, made("llama")).passed
    )


@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_the_genai_builders_export(precision):
    source = tiny.save("hf", hidden_size=96, intermediate_size=64, vocab_size=264)
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", source, "-o", "genai", "-c", "cache"]
    subprocess.run(
        [*builder, "-p", precision, "-e", "cpu", "--extra_options", "hf_token=false"], check=True, capture_output=True
    )
    assert isologit.verify("genai", source).passed
    assert not isologit.verify(
        "genai", tiny.save("other", hidden_size=96, intermediate_size=64, vocab_size=264, seed=1)
    ).passed


def test_a_fault_of_ours_exits_3(cli, made, monkeypatch):
    monkeypatch.setattr("isologit.commands.verify.judge", None)
    assert cli("verify", made("llama", "native")).code == 3


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_depth():
    script = (
        "import isologit; isologit.hf_to_native('hf', 'native', force=True); print(open('/proc/self/status').read())"
    )
    peaks = []
    for layers in (2, 10):  # 25 MB each
        tiny.save("hf", hidden_size=768, intermediate_size=2560, num_hidden_layers=layers, tokenizer=False)
        status = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
        peaks.append(int(status.split("VmHWM:")[1].split()[0]))
    assert peaks[1] - peaks[0] < 60_000
