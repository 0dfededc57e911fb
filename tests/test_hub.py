"""The Hub, as a stand-in server on this machine."""

import hashlib
import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlparse

import pytest
import tiny
from conftest import Outcome

TOKEN = "hf_SecretSecretSecret1234"
OLD, NEW = "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlparse(self.path).path
        is_api = path.startswith("/api/models/")
        _, repo, *rest = path.removeprefix("/api/models").strip("/").split("/", 4)
        revision = rest[1] if len(rest) > 1 else "main"
        commit = hub.main if revision == "main" else revision
        if repo == "absent":
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        if repo == "gated" and not is_api:
            return self.reply(403, {"X-Error-Code": "GatedRepo", "X-Error-Message": self.headers["Authorization"]})
        if commit not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if is_api:
            hub.main = hub.next_main or hub.main
            listing = {"id": f"org/{repo}", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.reply(200, {}, json.dumps(listing).encode())
        if (content := files.get(rest[2])) is None:
            return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        if self.command == "GET":
            hub.downloads.append(rest[2])
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        return self.reply(200, headers, content, cut=hub.cut and rest[2] == "model.safetensors")

    do_HEAD = do_GET

    def reply(self, status, headers, body=b"", cut=False):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:1000] if cut else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(made, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    unneeded = dict.fromkeys(
        ["pytorch_model.bin", "onnx/model.onnx", "original/consolidated.00.pth", "README.md"], b"x"
    )
    server.commits = {OLD: tiny.contents(made("llama")) | unneeded, NEW: tiny.contents(made("gpt2"))}
    server.main, server.next_main, server.cut, server.downloads = OLD, None, False, []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    settings = {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path / "home"),
        "HF_TOKEN": TOKEN,
    }
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")} | settings

    def run(*arguments, **more):
        done = subprocess.run(
            [*tiny.COMMAND, *arguments], capture_output=True, text=True, env=environment | more, timeout=120
        )
        assert TOKEN not in done.stdout + done.stderr
        return Outcome(done.returncode, done.stdout, done.stderr)

    server.run = run
    server.convert = lambda repo, *options, **more: run(
        "convert", "hf-to-native", repo, "out", "--force", "--no-verify", *options, **more
    )
    yield server
    server.shutdown()
    server.server_close()


def recorded():
    return json.loads(Path("out/isologit.json").read_text())


def test_only_the_needed_files_come_and_all_from_one_revision(hub, made):
    hub.next_main = NEW  # someone pushes while we download
    assert hub.convert("org/model").code == 0
    assert set(hub.downloads) == tiny.contents(made("llama")).keys()
    assert (recorded()["architecture"], recorded()["source"]["revision"]) == ("llama", OLD)
    assert hub.run("verify", "out", "--json", "report.json").code == 0
    assert TOKEN not in Path("report.json").read_text() + json.dumps(recorded())
    assert hub.convert("org/model", "--revision", NEW).code == 0 and recorded()["architecture"] == "gpt2"


def test_each_refusal_gives_the_cause_and_the_next_step(hub):
    hub.convert("org/gated").refused("is gated", "hf auth login")
    hub.convert("org/absent").refused("path 'org/absent' does not exist", "no repository", "spelling")
    hub.convert("org/model", "--revision", "v9").refused("no revision 'v9'", "branch, tag or commit")


def test_a_download_cut_short(hub):
    hub.cut = True
    hub.convert("org/model").refused("did not finish", "again")
    assert not Path("out").exists()
    hub.convert("org/model", HF_HUB_OFFLINE="1").refused("cache", "Connect")
    hub.cut = False
    assert hub.convert("org/model").code == 0


@pytest.mark.parametrize("how", ["unreachable", "HF_HUB_OFFLINE"])
def test_offline_with_and_without_a_cached_copy(hub, how):
    assert hub.convert("org/model").code == 0
    offline = {"HF_HUB_OFFLINE": "1"} if how == "HF_HUB_OFFLINE" else {}
    hub.shutdown()
    hub.server_close()
    assert hub.convert("org/model", **offline).code == 0 and recorded()["source"]["revision"] == OLD
    hub.convert("org/other", **offline).refused("cannot be reached", "not in the cache", "local folder")


@pytest.mark.parametrize(
    "path",
    ["./modle", "a/b/c", "/absent", "~/absent-folder", "weights.safetensors", "my model", "checkpoints/modle", ""],
)
def test_a_mistyped_path_is_reported_as_a_path(hub, path):
    Path("checkpoints").mkdir()
    outcome = hub.convert(path)
    outcome.refused("path", "does not exist")
    assert not hub.downloads
