import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

# Keep the Hub's cache, and give isologit a cache of its own.
os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "huggingface"))
_cache = tempfile.TemporaryDirectory()
os.environ["XDG_CACHE_HOME"] = _cache.name
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.pop("GITHUB_STEP_SUMMARY", None)
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

import tiny  # noqa: E402

import isologit  # noqa: E402
from isologit.cli.main import run  # noqa: E402


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    def refused(self, *words):
        """Exit 2, with one paragraph that has all these words."""
        assert self.code == 2, self.out + self.err
        message = self.err[self.err.index("Error:") :].strip()
        assert "\n" not in message and "Traceback" not in self.err
        for word in words:
            assert word in message


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        capsys.readouterr()
        try:
            code = run([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
        return Outcome(code, *capsys.readouterr())

    return call


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """Models that many tests read and none changes: made("llama"), made("llama", "native"), made("gpt2", "onnx")."""
    root, paths = tmp_path_factory.mktemp("made"), {}
    writers = {"native": isologit.hf_to_native, "onnx": isologit.export_onnx, "program": isologit.export_program}

    def get(family, kind="hf", **options):
        key = "-".join(map(str, (family, kind, *options.values())))
        if key not in paths:
            path = root / key
            paths[key] = tiny.save(path, family) if kind == "hf" else writers[kind](get(family), path, **options).path
        return paths[key]

    return get


@pytest.fixture(params=["llama", "gpt2"])
def family(request):
    return request.param
