"""Input, output and bundles at URLs. Every server is on loopback, and gs:// is a filesystem in memory."""

import importlib.metadata
import importlib.util
import io
import itertools
import json
import logging
import os
import random
import re
import shutil
import socket
import tomllib
import traceback
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from bench.kills import make_corpus
from tests import servers
from tests.conftest import SENTIMENT, cli, texts, write_corpus
from tests.interruptions import set_shard_tokens, stopping_after
from tests.manual import text_of
from tests.servers import KEY_ID, SECRET_KEY
from toolkit import Labeler, Source, Task, ToolkitError, export
from toolkit.cli import app
from toolkit.corpus import scan
from toolkit.corpus.writing import write_rows
from toolkit.distillation import costs
from toolkit.errors import UsageError
from toolkit.pipeline import agreement, checkpoint, executors
from toolkit.remote import path as remote_path
from toolkit.remote import retries
from toolkit.remote.reader import RangeReader
from toolkit.storage import as_path, atomic_file

ROWS = texts(300, longest=8)
PASSWORD, SIGNATURE, HUB_TOKEN = "pass/word#42", "signature-1234", "hf_test_token_5678"
_bucket_numbers = itertools.count()


@pytest.fixture(scope="module", autouse=True)
def proxy():
    """Stands before the S3 server. All that a client reads from the environment is set before any client exists."""
    with servers.moto_server() as s3, servers.Proxy(s3) as proxy, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in servers.s3_environment(proxy.url).items():
            patch.setenv(name, value)
        for scheme in list(fsspec.config.conf):
            patch.delitem(fsspec.config.conf, scheme)
        remote_path.filesystem.cache_clear()
        proxy.client = servers.s3_client(s3)
        yield proxy
    remote_path.filesystem.cache_clear()


@pytest.fixture(autouse=True)
def _only_loopback(monkeypatch):
    """Fail the test before a client looks up or connects to any other host."""

    def guard(original, host_of):
        def guarded(*arguments, **options):
            if (host := host_of(*arguments, **options)) != "127.0.0.1":
                pytest.fail(f"A client tried to reach {host}.")
            return original(*arguments, **options)

        return guarded

    monkeypatch.setattr(socket, "getaddrinfo", guard(socket.getaddrinfo, lambda host, *_, **__: host))
    monkeypatch.setattr(socket.socket, "connect", guard(socket.socket.connect, lambda _, address: address[0]))


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch, proxy):
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(retries, "_gave_up_at", {})
    proxy.fault_for = lambda request: None
    proxy.log.clear()


@pytest.fixture(scope="module")
def labeler(bundle):
    return Labeler.from_bundle(bundle, threads=1)


class Store:
    """A place at `url`, whose files the test reads and writes without the package."""

    def __init__(self, url, read, write):
        self.url, self.files, self.write = url, read, write

    def upload(self, folder):
        for name, content in files_in(folder).items():
            self.write(name, content)


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def s3(proxy):
    client, name = proxy.client, f"bucket-{next(_bucket_numbers)}"
    client.create_bucket(Bucket=name)
    return Store(
        f"s3://{name}",
        lambda prefix="": servers.objects(client, name, prefix),
        lambda key, content: client.put_object(Bucket=name, Key=key, Body=content),
    )


@pytest.fixture
def gs(monkeypatch):
    memory = MemoryFileSystem(skip_instance_cache=True)
    memory.store, memory.pseudo_dirs = {}, ["", "/bucket"]
    monkeypatch.setattr(remote_path, "filesystem", {"gs": memory}.get)
    monkeypatch.setattr("toolkit.remote.require_modules", lambda *_: None)
    return Store(
        "gs://bucket",
        lambda: {name.removeprefix("/bucket/"): memory.cat_file(name) for name in memory.store},
        lambda name, content: memory.pipe_file(f"/bucket/{name}", content),
    )


@pytest.fixture
def hf(monkeypatch):
    from huggingface_hub import constants

    with servers.Hub() as hub:
        monkeypatch.setenv("HF_TOKEN", HUB_TOKEN)
        downloads = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", downloads)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setitem(remote_path._DRIVER_OPTIONS, "hf", {"endpoint": hub.url})
        remote_path.filesystem.cache_clear()
        store = Store("hf://datasets/me/data", lambda: dict(hub.files), hub.files.__setitem__)
        store.server = hub
        yield store
    remote_path.filesystem.cache_clear()


@pytest.fixture
def web():
    with servers.WebServer() as server:
        store = Store(server.url, None, lambda name, content: server.files.update({f"/{name}": content}))
        store.server = server
        yield store


def labelled_locally(labeler, folder, kind, store, rows=ROWS):
    """Put a corpus in the store. Return its name, its output's, and all the files that a local run leaves."""
    corpus, name = make_corpus(folder, kind, rows)
    store.upload(folder)
    labeler.label_file(corpus, folder / name)
    return corpus.name, name, files_in(folder)


def every_nth(step, faults=servers.FAULTS):
    numbers, kinds = itertools.count(1), itertools.cycle(faults)
    return lambda request: None if next(numbers) % step else next(kinds)


@pytest.mark.parametrize(("scheme", "kind"), [("s3", "xlsx"), ("gs", "folder"), ("hf", "folder")])
def test_a_store_gets_the_bytes_of_a_local_run(labeler, tmp_path, request, scheme, kind):
    store = request.getfixturevalue(scheme)
    corpus, output, expected = labelled_locally(labeler, tmp_path, kind, store)
    summary = labeler.label_file(f"{store.url}/{corpus}", f"{store.url}/{output}")
    assert (summary.output, summary.tally.rows) == (f"{store.url}/{output}", len(ROWS))
    assert store.files() == expected
    with pytest.raises(ToolkitError, match=f"{store.url}/{output}.* already exists"):
        labeler.label_file(f"{store.url}/{corpus}", f"{store.url}/{output}")


@pytest.mark.parametrize("scheme", ["s3", "gs", "hf"])
def test_patterns_match_as_on_a_disk(tmp_path, request, scheme):
    store = request.getfixturevalue(scheme)
    for name in ("a.jsonl", "b.jsonl", ".c.jsonl", "x[1].jsonl", "d/e.jsonl", "d/f/g.jsonl", "d/o.parts/0.jsonl"):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        write_corpus(tmp_path / "in" / name, [name])
    store.upload(tmp_path)
    for pattern in ("in", "in/*.jsonl", "in/**/*.jsonl", "in/*/*.jsonl", "in/x[1].jsonl", "in/d/"):
        local, remote = ([row.fields for row in Source(f"{root}/{pattern}").rows()] for root in (tmp_path, store.url))
        assert local and remote == local


def test_default_outputs_go_beside_a_bucket_s_input_and_never_to_the_hub(labeler, s3, hf, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for store in (s3, hf):
        store.write("in.jsonl", b'{"text": "ok"}\n')
        labeler.label_file(f"{store.url}/in.jsonl")
    assert list(hf.files()) == ["in.jsonl"]
    assert s3.files()["in.labeled.jsonl"] == Path("in.labeled.jsonl").read_bytes()


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "csv", "parquet"])
def test_the_input_is_downloaded_at_most_twice(labeler, web, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(scan, "SPLIT_BYTES", 500_000)
    chance, corpus = random.Random(0), tmp_path / f"in.{kind}"
    write_rows(corpus, [{"text": "ok", "other": chance.randbytes(2000).hex()} for _ in range(500)])
    web.upload(tmp_path)
    labeler.label_file(f"{web.url}/{corpus.name}", tmp_path / f"out.{kind}")
    peeks = 300_000 if kind == "parquet" else 70_000  # at a file's start, a split's last line, or Parquet's footer
    assert corpus.stat().st_size <= web.server.bytes_sent(f"/{corpus.name}") <= 2 * corpus.stat().st_size + peeks


def test_server_errors_and_dropped_connections_change_nothing(labeler, s3, proxy, tmp_path):
    corpus, output, expected = labelled_locally(labeler, tmp_path, "folder", s3)
    proxy.fault_for = every_nth(7)
    labeler.label_file(f"{s3.url}/{corpus}", f"{s3.url}/{output}")
    assert s3.files() == expected


def refusing_from(pattern):
    """As after a kill, nothing reaches the store from the first request whose method and path match."""
    has_matched = False

    def fault_for(request):
        nonlocal has_matched
        has_matched = has_matched or re.fullmatch(pattern, f"{request.method} {request.path}")
        return "403" if has_matched else None

    return fault_for


@pytest.mark.parametrize(
    ("kind", "moment"),
    [
        ("jsonl", "PUT .*part"),
        ("jsonl", "PUT .*/run/out.jsonl"),
        ("jsonl", "DELETE .*/output/out.jsonl"),
        ("jsonl", "DELETE .*checkpoint"),
        ("folder", "PUT .*/run/out/below/c.jsonl"),
        ("folder", "DELETE .*/_INCOMPLETE"),
    ],
)
def test_a_stopped_run_resumes_and_never_looks_whole(labeler, s3, proxy, tmp_path, kind, moment):
    corpus, name = make_corpus(tmp_path, kind, ROWS[:9])
    (tmp_path / "whole").mkdir()
    labeler.label_file(corpus, tmp_path / "whole" / name)
    expected, output = files_in(tmp_path / "whole"), f"{s3.url}/run/{name}"
    proxy.fault_for = refusing_from(moment)
    with pytest.raises(ToolkitError, match="denied"):
        labeler.label_file(corpus, output)
    proxy.fault_for = lambda request: None
    if kind == "folder":
        with pytest.raises(ToolkitError, match="is incomplete"):
            Source(output)
    else:
        assert s3.files("run/").get(name) in (None, expected[name])
    labeler.label_file(corpus, output)
    assert s3.files("run/") == expected


def test_a_resumed_run_keeps_its_rows_and_refuses_a_changed_input(labeler, s3, tmp_path, monkeypatch):
    set_shard_tokens(monkeypatch, 2000)
    corpus, output, expected = labelled_locally(labeler, tmp_path, "jsonl", s3)
    urls = f"{s3.url}/{corpus}", f"{s3.url}/{output}"
    with stopping_after(100):
        labeler.label_file(*urls)
    stored = b"".join(s3.files().values())
    assert output not in s3.files() and KEY_ID.encode() not in stored and SECRET_KEY.encode() not in stored
    s3.write(corpus, expected[corpus].replace(b'"id":1,', b'"id":7,'))
    with pytest.raises(ToolkitError, match="the input changed since"):
        labeler.label_file(*urls)
    s3.write(corpus, expected[corpus])
    monkeypatch.setenv("TOOLKIT_CACHE", str(tmp_path / "another machine"))
    assert 100 <= labeler.label_file(*urls).resumed_at < len(ROWS)
    assert s3.files() == expected


def test_a_lasting_outage_ends_the_run_with_its_rows_kept(labeler, s3, proxy, tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "RETRY_SECONDS", 0.2)
    monkeypatch.setattr(checkpoint, "_SAVE_SECONDS", 0)
    corpus, output, expected = labelled_locally(labeler, tmp_path, "jsonl", s3)
    proxy.fault_for = lambda request: "503" if request.method == "PUT" and "/output/" in request.path else None
    with pytest.raises(ToolkitError, match="cannot be reached.*run the same command"):
        labeler.label_file(f"{s3.url}/{corpus}", f"{s3.url}/{output}")
    proxy.fault_for = lambda request: None
    assert labeler.label_file(f"{s3.url}/{corpus}", f"{s3.url}/{output}").resumed_at == len(ROWS)
    assert s3.files() == expected


def test_a_large_upload_survives_faults_and_leaves_no_unfinished_one(s3, proxy, monkeypatch):
    monkeypatch.setattr(remote_path, "UPLOAD_PART_BYTES", 5 << 20)
    bucket, content = s3.url.removeprefix("s3://"), random.Random(0).randbytes(10 << 20)
    for key in ("large", "large-of-another-run"):
        proxy.client.create_multipart_upload(Bucket=bucket, Key=key)
    faults = iter(["dropped answer", None, "500"])
    proxy.fault_for = lambda request: next(faults, None)
    with atomic_file(as_path(f"{s3.url}/large")) as staged:
        staged.write_bytes(content)
    assert any("partNumber=2" in request.target for request, _ in proxy.log)
    assert s3.files() == {"large": content}
    unfinished = proxy.client.list_multipart_uploads(Bucket=bucket)["Uploads"]
    assert [upload["Key"] for upload in unfinished] == ["large-of-another-run"]


def test_worker_processes_read_and_write_the_store_themselves(labeler, bundle, s3, tmp_path, monkeypatch):
    monkeypatch.setattr(executors, "PROCESSES_FROM_BYTES", 0)
    set_shard_tokens(monkeypatch, 2000)
    corpus, output, expected = labelled_locally(labeler, tmp_path, "parquet", s3)
    for name, content in files_in(bundle).items():
        s3.write(f"bundle/{name}", content)
    summary = Labeler.from_bundle(f"{s3.url}/bundle", threads=2).label_file(f"{s3.url}/{corpus}", f"{s3.url}/{output}")
    assert summary.device.endswith("in 2 processes")
    assert s3.files(output) == {"": expected[output]}


def test_a_student_waits_in_the_store_for_the_resumed_run(bundle, gs, tmp_path, monkeypatch):
    monkeypatch.setattr(costs, "_weights", lambda export: 1e9)
    set_shard_tokens(monkeypatch, 1000)
    labeler = Labeler.from_bundle(bundle, threads=1, agreement=0.6, student="linear")
    corpus, output, expected = labelled_locally(labeler, tmp_path, "jsonl", gs, texts(3000, longest=6))
    with stopping_after(100):
        labeler.label_file(f"{gs.url}/{corpus}", f"{gs.url}/{output}")
    monkeypatch.setenv("TOOLKIT_CACHE", str(tmp_path / "another machine"))
    monkeypatch.setattr(agreement, "Certifier", None)
    assert labeler.label_file(f"{gs.url}/{corpus}", f"{gs.url}/{output}").tally.tiers["student"]
    assert gs.files() == expected


@pytest.mark.parametrize("scheme", ["s3", "gs", "hf"])
def test_a_bundle_is_exported_to_a_store_and_downloaded_once(labeler, mlm, tmp_path, request, monkeypatch, scheme):
    store = request.getfixturevalue(scheme)
    export(Task(model=mlm, **SENTIMENT), f"{store.url}/bundle")
    monkeypatch.setenv("TOOLKIT_CACHE", str(tmp_path))
    assert list(Labeler.from_bundle(f"{store.url}/bundle").label(ROWS[:3])) == list(labeler.label(ROWS[:3]))
    store.write("bundle/task.json", b"{}")
    Labeler.from_bundle(f"{store.url}/bundle")
    shutil.rmtree(tmp_path / "downloads")
    with pytest.raises(ToolkitError, match=f"{store.url}/bundle/task.json is damaged"):
        Labeler.from_bundle(f"{store.url}/bundle")


def test_an_interrupted_export_is_no_bundle_and_can_be_repeated(mlm, s3, proxy):
    task = Task(model=mlm, **SENTIMENT)
    proxy.fault_for = refusing_from("PUT .*/task.json")
    with pytest.raises(ToolkitError, match="denied"):
        export(task, f"{s3.url}/bundle")
    proxy.fault_for = lambda request: None
    with pytest.raises(ToolkitError, match="is not a bundle"):
        Labeler.from_bundle(f"{s3.url}/bundle")
    export(task, f"{s3.url}/bundle")
    assert Labeler.from_bundle(f"{s3.url}/bundle").labels == ["negative", "positive"]


def test_each_commit_to_the_hub_is_whole_or_marked(labeler, hf, tmp_path):
    corpus, output, expected = labelled_locally(labeler, tmp_path, "folder", hf, ROWS[:9])
    labeler.label_file(tmp_path / corpus, f"{hf.url}/{output}")
    *earlier, last = hf.server.commits
    assert len(earlier) == 4 and all(f"{output}/_INCOMPLETE" in files for files in earlier)
    assert last == expected


@pytest.mark.parametrize(("has_ranges", "has_etags"), [(True, True), (False, True), (False, False)])
@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_faulty_web_server_gives_the_bytes_of_a_local_run(labeler, web, tmp_path, kind, has_ranges, has_etags):
    corpus, output, expected = labelled_locally(labeler, tmp_path, kind, web)
    web.server.has_ranges, web.server.has_etags = has_ranges, has_etags
    faults = itertools.cycle([*servers.FAULTS, None])
    web.server.fault_for = lambda request: next(faults)
    labeler.label_file(f"{web.url}/{corpus}", tmp_path / output, overwrite=True)
    assert (tmp_path / output).read_bytes() == expected[output]


def test_a_web_file_that_changes_is_noticed(web):
    web.write("in.jsonl", b'{"text": "one"}\n')
    source = Source(f"{web.url}/in.jsonl")
    web.write("in.jsonl", b'{"text": "two"}\n')
    with pytest.raises(ToolkitError, match="changed while"):
        list(source.rows())
    with pytest.raises(ToolkitError, match="changed while"):
        source.check_unchanged()


def with_credentials(url):
    return url.replace("://", "://reader:pass%2Fword%2342@") + f"?expires=1&signature={SIGNATURE}"


def test_a_url_s_credentials_are_sent_and_never_stored(bundle, web, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "toolkit")
    set_shard_tokens(monkeypatch, 2000)
    web.write("in.jsonl", write_corpus(tmp_path / "in", [{"other": 1}, *ROWS]).read_bytes())
    web.upload(bundle)
    monkeypatch.setenv("TOOLKIT_CACHE", str(tmp_path / "cache"))
    labeler = Labeler.from_bundle(with_credentials(f"{web.url}/"), threads=1)
    with stopping_after(100):
        labeler.label_file(with_credentials(f"{web.url}/in.jsonl"), tmp_path / "out.jsonl")
    assert all(SIGNATURE in request.target and request.headers["Authorization"] for request, _ in web.server.log)
    kept = repr(files_in(tmp_path))
    summary = labeler.label_file(f"{web.url}/in.jsonl?signature=renewed", tmp_path / "out.jsonl")
    assert summary.resumed_at >= 100
    assert not re.search(f"{SIGNATURE}|pass%2Fword|{PASSWORD}|renewed", f"{kept} {summary} {caplog.text}")


def test_a_password_does_not_follow_a_redirect(web):
    with servers.WebServer() as other:
        other.files["/in.jsonl"] = b'{"text": "ok"}\n'
        web.write("in.jsonl", f"{other.url}/in.jsonl")
        assert len(list(Source(with_credentials(f"{web.url}/in.jsonl")).rows())) == 1
    assert other.log and not any(request.headers["Authorization"] for request, _ in other.log)


@pytest.mark.parametrize(("fault", "words"), [("403", "is denied"), ("400", "cannot be used"), ("500", "retrying")])
@pytest.mark.parametrize("scheme", ["s3", "web", "hf"])
def test_a_failure_names_its_url_and_no_credentials(proxy, request, monkeypatch, caplog, scheme, fault, words):
    monkeypatch.setattr(retries, "RETRY_SECONDS", 0.05)
    monkeypatch.setattr(retries, "_SILENT_SECONDS", 0)
    store = request.getfixturevalue(scheme)
    getattr(store, "server", proxy).fault_for = lambda request: fault
    url = f"{store.url}/in.jsonl"
    with pytest.raises(ToolkitError, match=words) as raised:
        as_path(with_credentials(url) if scheme == "web" else url).read_bytes()
    shown = "".join(traceback.format_exception(raised.value)) + caplog.text
    assert url in shown
    assert not [secret for secret in (KEY_ID, SECRET_KEY, HUB_TOKEN, SIGNATURE, "pass%2F") if secret in shown]


def test_a_refusal_from_google_s_driver_is_not_retried():
    def forbidden():
        raise OSError("Forbidden: b/bucket/o\nThe caller has no access.")

    with pytest.raises(ToolkitError, match="Access to gs://bucket/in.csv is denied"):
        retries.with_retries(forbidden, "gs://bucket/in.csv")


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("s3://key:secret@bucket/in.csv", "cannot hold credentials"),
        ("s3://key:se/cret@bucket/in.csv", "cannot hold credentials"),
        ("s3://bucket/in.csv?token=secret", "cannot hold credentials"),
        ("ftp://me:secret@127.0.0.1/in.csv", "kind of URL"),
        ("https://me:se/cret@127.0.0.1/in.csv", "not a valid URL"),
        ("s3://", "names no bucket"),
        ("file://folder/in.csv", "names another host"),
    ],
)
def test_a_malformed_url_is_refused_without_its_secret(url, words):
    with pytest.raises(UsageError, match=words) as raised:
        as_path(url)
    assert "cret" not in str(raised.value)


@pytest.mark.parametrize(("scheme", "package"), [("s3", "s3fs"), ("gs", "gcsfs"), ("hf", "huggingface-hub")])
def test_a_missing_driver_gives_its_install_command(monkeypatch, scheme, package):
    extras = tomllib.loads(text_of("pyproject.toml"))["project"]["optional-dependencies"]
    listed = [f"{requirement}; extra == '{extra}'" for extra in extras for requirement in extras[extra]]
    monkeypatch.setattr(importlib.metadata, "requires", lambda _: listed)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ToolkitError, match=f'{scheme}:// needs .* Run `pip install "{package}'):
        Source(f"{scheme}://bucket/in.jsonl")


def test_wrong_places_are_refused_before_any_work(labeler, s3, hf, web, tmp_path):
    s3.write("in/a.jsonl", b'{"text": "ok"}\n')
    corpus = f"{s3.url}/in/a.jsonl"
    for arguments, words in [
        ((f"{s3.url}/absent.jsonl",), "does not exist"),
        ((f"{web.url}/absent.jsonl",), "does not exist"),
        ((f"{s3.url}/*.csv",), "No file matches"),
        (([corpus, tmp_path],), "different places"),
        ((corpus, corpus), "The output is the input"),
        ((f"{s3.url}/in", f"{s3.url}/in/out"), "lies in the input"),
        ((corpus, "s3://absent/out.jsonl"), "The bucket s3://absent does not exist"),
        ((corpus, "hf://datasets/me/absent/out.jsonl"), "The repository of .* does not exist"),
        ((corpus, f"{web.url}/out.jsonl"), "cannot be written"),
    ]:
        with pytest.raises(ToolkitError, match=words):
            labeler.label_file(*arguments)
    assert list(s3.files()) == ["in/a.jsonl"]


def test_the_command_takes_urls(bundle, s3, tmp_path):
    corpus = write_corpus(tmp_path / "my rows.jsonl", ROWS[:5])
    done = cli("label", corpus.as_uri(), "--bundle", bundle.as_uri(), "-o", f"{s3.url}/out.jsonl")
    assert done.returncode == 0 and f"{s3.url}/out.jsonl" in done.stderr
    assert [json.loads(line)["text"] for line in s3.files()["out.jsonl"].splitlines()] == ROWS[:5]
    assert CliRunner().invoke(app, ["sample", f"{s3.url}/out.jsonl"], catch_exceptions=False).exit_code == 0
    assert sorted(s3.files()) == ["out.jsonl", "out.sample.jsonl"]


@given(st.lists(st.tuples(st.integers(0, 120), st.integers(0, 120), st.booleans())))
def test_a_range_reader_reads_what_a_file_does(reads):
    content = bytes(range(100))
    raw = RangeReader(lambda start, stop: content[start:stop], len(content))
    file = io.BufferedReader(raw, 8)
    for start, size, is_announced in reads:
        if is_announced:
            raw.announce([range(start, start + size // 2)])
        file.seek(start)
        assert file.read(size) == content[start : start + size]
