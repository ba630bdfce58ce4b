"""Fetching models, from a stand-in for the hub on this machine."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.conftest import SENTIMENT
from toolkit import Demonstrations, Task, export
from toolkit.backends.export import Bundle
from toolkit.task.spec import DEFAULT_MODEL
from toolkit_export import hub
from toolkit_export.cache import cached_export

FIRST, SECOND = "1" * 40, "2" * 40
FILES = {"config.json": b"{}", "tokenizer.json": b"{}", "model.safetensors": b"first", "pytorch_model.bin": b"unused"}
GATED = "Your request to access this model is awaiting a review."
LOCATE = """
import sys
from toolkit.errors import ToolkitError
from toolkit_export import hub, source
hub.TIMEOUT_SECONDS = float(sys.argv[3])
try:
    print(source.locate(sys.argv[1], encoder=sys.argv[2] == "True"))
except ToolkitError as error:
    print(error)
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        server.answering.wait()
        repository, revision, name = re.match(
            r"(?:/api/models)?/([^/]+/[^/]+)/(?:revision|resolve)/([^/?]+)/?([^?]*)", self.path
        ).groups()
        commit = server.branches.get(revision, revision)
        files = server.commits.get(commit)
        if repository == "owner/absent":
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif files is None:
            self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif not name:
            listing = {"id": repository, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            self.reply(200, json.dumps(listing).encode(), {})
        elif repository == "owner/gated":
            self.reply(403, b"", {"X-Error-Code": "GatedRepo", "X-Error-Message": GATED})
        elif name == server.failing:
            self.reply(400, b"", {})
        else:
            self.reply(200, files[name], {"X-Repo-Commit": commit, "ETag": hashlib.sha256(files[name]).hexdigest()})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder = folder
        self.requests = []
        self.failing = None
        self.answering = threading.Event()
        self.answering.set()
        self.branches = {"main": FIRST, "v2": SECOND}
        self.commits = {FIRST: dict(FILES), SECOND: FILES | {"model.safetensors": b"second"}}

    def locate(self, model, encoder=False, timeout=60):
        """The model's folder or the error. The hub's client reads its settings on import, so it needs a new process."""
        self.requests.clear()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HOME": str(self.folder)}
        command = [sys.executable, "-c", LOCATE, model, str(encoder), str(timeout)]
        return subprocess.check_output(command, env=environment, text=True, timeout=120).strip()

    def weights(self, model):
        return Path(self.locate(model), "model.safetensors").read_bytes()


@pytest.fixture
def server(tmp_path):
    with Hub(tmp_path) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.answering.set()
        running.shutdown()


def test_a_cached_model_costs_no_request_and_does_not_follow_the_hub(server):
    assert server.weights("owner/model") == b"first"
    assert not any("pytorch_model.bin" in request for request in server.requests)
    server.branches["main"] = SECOND
    for name in ("owner/model", f"owner/model@{FIRST}"):
        assert server.weights(name) == b"first"
        assert server.requests == []


def test_a_causal_model_that_was_cached_without_its_chat_template_gets_it(server):
    causal = {"config.json": b'{"architectures": ["LlamaForCausalLM"]}', "chat_template.jinja": b"turns"}
    server.commits[FIRST] = FILES | causal
    snapshot = server.folder / "hub" / "models--owner--model" / "snapshots" / FIRST
    snapshot.mkdir(parents=True)
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        (snapshot / name).write_bytes(server.commits[FIRST][name])
    assert Path(server.locate(f"owner/model@{FIRST}"), "chat_template.jinja").read_bytes() == b"turns"


@pytest.mark.parametrize("revision", ["v2", SECOND])
def test_a_revision_can_be_named(server, revision):
    assert server.weights(f"owner/model@{revision}") == b"second"
    assert Path(server.locate(f"owner/model@{revision}")).name == SECOND
    assert server.requests == []


def test_default_models_are_fetched_at_their_pins(server):
    assert {DEFAULT_MODEL, Demonstrations("").encoder, "google-t5/t5-base"} <= hub.PINNED_REVISIONS.keys()
    server.commits[hub.PINNED_REVISIONS[DEFAULT_MODEL]] = FILES | {"model.safetensors": b"pinned"}
    assert server.weights(DEFAULT_MODEL) == b"pinned"
    assert server.weights(f"{DEFAULT_MODEL}@main") == b"first"


def test_an_interrupted_download_is_finished(server):
    shards = {"model-1.safetensors": b"1", "model-2.safetensors": b"2"}
    index = json.dumps({"weight_map": dict(enumerate(shards))}).encode()
    server.commits[FIRST] = {"config.json": b"{}", "vocab.txt": b"a", **shards, "model.safetensors.index.json": index}
    server.failing = "model-2.safetensors"
    assert "could not be fetched" in server.locate("owner/model")
    server.failing = None
    assert Path(server.locate("owner/model"), "model-2.safetensors").read_bytes() == b"2"


def test_an_encoder_that_another_library_cached_gets_its_pooling(server, tmp_path, monkeypatch):
    server.locate("owner/model")
    monkeypatch.setenv("TOOLKIT_CACHE", str(tmp_path / "new"))
    server.commits[FIRST]["1_Pooling/config.json"] = b"{}"
    assert Path(server.locate("owner/model", encoder=True), "1_Pooling/config.json").is_file()
    server.locate("owner/model", encoder=True)
    assert server.requests == []


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("owner/gated", f"is gated.*{GATED}\nAccept its terms or ask for access at https://huggingface.co/owner/gated"),
        ("owner/absent", "Check the name. A private model needs"),
        ("owner/model@v3", "has no revision 'v3'"),
        ("owner/model@", "nothing after its @"),
    ],
)
def test_a_refusal_gives_the_reason_and_the_remedy(server, model, message):
    assert re.search(message, server.locate(model))


def test_a_hub_that_does_not_answer_is_given_up(server):
    server.answering.clear()
    assert re.search("timed out.*connection", server.locate("owner/model", timeout=0.1), re.DOTALL)


def test_exports_and_bundles_record_the_commit(mlm, tmp_path, monkeypatch):
    repository = tmp_path / "models--owner--model"
    (repository / "snapshots").mkdir(parents=True)
    (repository / "snapshots" / FIRST).symlink_to(mlm)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(FIRST)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.delattr(hub, "_download")
    assert cached_export("owner/model").revision == FIRST
    assert cached_export(mlm).revision is None
    assert Bundle.open(export(Task(model="owner/model", **SENTIMENT), tmp_path / "bundle")).export.revision == FIRST
