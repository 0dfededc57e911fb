"""Output appears whole or not at all, and nothing else is touched."""

import os
import random
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import tiny
import torch

import isologit
from isologit.formats import output

WRITERS = {
    "hf-to-native": ["convert", "hf-to-native", "hf", "out"],
    "native-to-hf": ["convert", "native-to-hf", "native", "out"],
    "native-to-dcp": ["convert", "native-to-dcp", "native", "out"],
    "native-to-pth": ["convert", "native-to-pth", "native", "out.pth"],
    "import": ["convert", "import", "model.pth", "out", "--set", "n_heads=3"],
    "onnx": ["export", "onnx", "native", "out"],
    "int4": ["export", "onnx", "native", "out", "--precision", "int4", "--fast"],
    "program": ["export", "program", "native", "out"],
}
EACH_WRITER = pytest.mark.parametrize("command", WRITERS.values(), ids=WRITERS)


@pytest.fixture
def sources(made):
    shutil.copytree(made("gpt2"), "hf")
    shutil.copytree(made("gpt2", "native"), "native")
    torch.save(isologit.load("native").state_dict(), "model.pth")
    before = tiny.contents(".")
    yield
    assert {name: content for name, content in tiny.contents(".").items() if name in before} == before


def snapshot(path):
    return tiny.contents(path) if path.is_dir() else path.read_bytes()


def leftovers():
    return list(Path().glob(".*isologit*"))


@EACH_WRITER
def test_killed_at_random_moments(cli, sources, command):
    out, chance = Path(command[3]), random.Random(command[1])
    assert cli(*command).code == 0
    for stop in (signal.SIGINT, signal.SIGKILL):
        old, work = snapshot(out), Path(f".{out}.isologit-partial")
        process = subprocess.Popen(
            [*tiny.COMMAND, *command, "--force"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        while not (work / "new").exists() and process.poll() is None:
            time.sleep(0.001)
        time.sleep(chance.choice([0, 0.003, 0.03, 0.3, 1.5]))
        process.send_signal(stop)
        shown = process.communicate()[0].decode()
        assert process.returncode in (0, 130, -stop), shown
        if stop == signal.SIGINT and process.returncode == 130:
            assert not leftovers()
        survivor = out if out.exists() else work / "old"
        assert snapshot(survivor) == old or out.is_file() or isologit.verify(out).passed
    assert cli(*command, "--force").code == 0 and not leftovers()


@pytest.mark.parametrize("moment", range(1, 4))
def test_killed_between_the_renames(cli, made, moment):
    command = ["convert", "hf-to-native", str(made("gpt2")), "out", "--no-verify"]
    cli(*command)
    old = tiny.contents("out")
    script = f"""
import os, sys
from isologit.cli.main import run
rename, count = os.rename, [0]
def dying(a, b):
    rename(a, b)
    count[0] += 1
    if count[0] == {moment}: os._exit(9)
os.rename = dying
run(sys.argv[1:])
"""
    assert subprocess.run([tiny.COMMAND[0], "-c", script, *command, "--force"]).returncode == 9
    cli(*command).refused("already exists")
    assert tiny.contents("out") == old and not leftovers()


@EACH_WRITER
def test_the_disk_fills_up(cli, sources, command):
    """A limit on file size fails a write in the same place as a full disk, and needs no privileges."""
    cli(*command, "--no-verify")
    old = snapshot(Path(command[3]))
    full = subprocess.run(
        [*tiny.COMMAND, *command, "--force"],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000)),
    )
    assert full.returncode == 2 and "Free some space" in full.stderr and "Traceback" not in full.stderr, full.stderr
    assert snapshot(Path(command[3])) == old and not leftovers()


@EACH_WRITER
def test_free_space_is_checked_first(cli, sources, command, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    cli(*command).refused("needs", "1.0 kB free")


def test_the_old_output_outlives_a_failed_check_and_the_flush(made, monkeypatch):
    isologit.hf_to_native(made("gpt2"), "out")
    old, flushed, fsync = tiny.contents("out"), [], os.fsync
    with monkeypatch.context() as patch:
        patch.setattr("isologit.models.llama.RMSNorm.forward", lambda self, x: x)
        with pytest.raises(isologit.ParityError):
            isologit.hf_to_native(made("llama"), "out", force=True)
    assert tiny.contents("out") == old
    monkeypatch.setattr(os, "fsync", lambda file: flushed.append(tiny.contents("out") == old) or fsync(file))
    isologit.hf_to_native(made("llama"), "out", force=True)
    assert sum(flushed) > len(tiny.contents("out"))


def test_two_runs_do_not_mix(made):
    with output.staged(Path("out"), force=False, sources=[], nbytes=0) as folder:
        (folder / "first").touch()
        second = subprocess.run(
            [*tiny.COMMAND, "convert", "hf-to-native", made("gpt2"), "out"], capture_output=True, text=True
        )
    assert second.returncode == 2 and "Another run" in second.stderr
    assert list(tiny.contents("out")) == ["first"]


def test_force_removes_only_what_isologit_wrote(cli, sources):
    Path("thesis").mkdir()
    Path("thesis/chapter.tex").write_text("years of work")
    cli("convert", "hf-to-native", "hf", "thesis", "--force").refused("did not write", "chapter.tex")
    cli("convert", "hf-to-native", "hf", "model.pth", "--force").refused("not a folder")
    cli("export", "onnx", "native", "hf", "--force").refused("did not write")
    shutil.copytree("native", "out")
    Path("out/notes.md").write_text("mine")
    cli("convert", "hf-to-native", "hf", "out", "--force").refused("notes.md")
    assert Path("out/notes.md").exists() and Path("thesis/chapter.tex").exists()


@pytest.mark.parametrize("out", ["native", ".", "link", "hf/../native"])
def test_out_may_not_be_or_contain_the_source(cli, sources, out):
    Path("link").symlink_to("native")
    cli("export", "onnx", "native", out, "--force").refused("would replace the source")


def test_a_closed_pipe_is_not_taken_for_a_mismatch(made):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*tiny.COMMAND, "inspect", made("gpt2")], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")
