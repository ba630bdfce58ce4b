import json
import subprocess
import sys

import pytest

import toolkit
from tests import tiny
from tests.conftest import cli, command, read_output, texts, write_corpus

TASK = 'model = "model"\ntemplate = "{text} It was {label}."\n[labels]\nnegative = "terrible"\npositive = "great"\n'


@pytest.fixture
def corpus(tmp_path):
    return write_corpus(tmp_path / "in.jsonl", texts(600))


def test_bare_export_and_label_from_a_new_model(corpus, tmp_path):
    tiny.save(tmp_path / "model", "bert", note="not in the cache")
    (tmp_path / "task.toml").write_text(TASK)
    assert "Exporting" in cli("export", cwd=tmp_path).stderr
    result = cli("label", "in.jsonl", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "")
    for expected in ("600/600 rows", "rows/s", "negative", "device     cpu", "tiers      int8"):
        assert expected in result.stderr
    assert len(read_output(tmp_path / "in.labeled.jsonl")) == 600
    assert "already exists" in cli("label", "in.jsonl", cwd=tmp_path).stderr

    (tmp_path / "task.toml").write_text("# A comment changes nothing.\n" + TASK)
    assert cli("label", "in.jsonl", "-o", "-", cwd=tmp_path).returncode == 0
    (tmp_path / "task.toml").write_text(TASK.replace("great", "good"))
    assert "task.toml has changed since bundle" in cli("label", "in.jsonl", "-o", "-", cwd=tmp_path).stderr
    assert cli("label", "in.jsonl", "-o", "-", "--bundle", "bundle", cwd=tmp_path).returncode == 0
    assert "Exporting" not in cli("export", cwd=tmp_path).stderr


def test_labels_with_commas_through_a_pipe(nli, tmp_path):
    (tmp_path / "labels.txt").write_text("Food, drink\nTravel\n")
    outputs = [
        cli("label", "-", "--model", nli, "-q", *labels, input='{"text": "ok"}\n')
        for labels in (["--label", "Food, drink", "--label", "Travel"], ["--labels", f"@{tmp_path / 'labels.txt'}"])
    ]
    assert list(json.loads(outputs[0].stdout)["pred_scores"]) == ["Food, drink", "Travel"]
    assert outputs[0].stdout == outputs[1].stdout
    assert "rows" not in outputs[0].stderr


def test_rows_with_errors_give_status_3(bundle):
    result = cli("label", "-", "--bundle", bundle, "-q", input='{"text": "ok"}\n{"text": ""}\n')
    assert result.returncode == 3
    assert "the first is line 2: 'text' holds no text" in result.stderr
    assert len(result.stdout.splitlines()) == 2


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("in.jsonl", 2, "Say what to run"),
        ("in.jsonl --bundle BUNDLE --labels a,b", 2, "cannot be combined with --labels"),
        ("in.jsonl --bundle BUNDLE --device tpu", 2, "Unknown device"),
        ("in.jsonl --bundle BUNDLE --min-score 90", 2, "--min-score"),
        ("in.jsonl --labels ,", 2, "holds no names"),
        ("gone.jsonl --labels a,b", 1, "gone.jsonl does not exist"),
        ("in.jsonl --labels a,b -o gone/out.jsonl", 1, "The folder gone does not exist"),
        ("in.jsonl --labels a,b -o out.csv", 2, "own format, JSON Lines or Parquet"),
        ("in.jsonl --labels a,b --encoding klingon", 2, "Unknown encoding"),
        ("in.jsonl --bundle .", 1, "not a bundle"),
        ("in.jsonl --task .", 1, "give a bundle with --bundle"),
        ("in.jsonl --labels a,b --model .", 1, "not a transformers checkpoint"),
        ("in.jsonl --bundle BUNDLE -o /dev/full", 1, "No space left"),
    ],
)
def test_faults_end_in_a_message(bundle, corpus, arguments, status, message):
    result = cli("label", *arguments.replace("BUNDLE", str(bundle)).split(), cwd=corpus.parent)
    assert result.returncode == status
    assert message in result.stderr


def test_a_closed_pipe_ends_quietly(bundle, tmp_path):
    corpus = write_corpus(tmp_path / "in.jsonl", texts(5000))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command("label", corpus, "--bundle", bundle, "-o", "-", "-q"), **pipes) as run:
        assert json.loads(run.stdout.readline())["id"] == 0
        run.stdout.close()
        assert run.stderr.read() == b""


def test_bench(bundle, corpus):
    figures = json.loads(cli("bench", corpus, "--bundle", bundle, "--json", "--limit", 400).stdout)
    assert (figures["rows"], figures["corpus_rows"]) == (400, 600)
    assert figures["agreement"] >= 0.995
    assert set(figures["tiers"]) == {"int8", "fp32"}
    assert "--exact" in cli("bench", corpus, "--bundle", bundle).stdout


WATCHED = """
import os, sys
def refuse(event, arguments):
    assert not event.startswith(("socket.connect", "socket.getaddrinfo", "socket.sendto", "subprocess")), event
    if event == "import":
        assert {names}.isdisjoint([arguments[0], arguments[0].partition(".")[0]]), arguments[0]
        assert arguments[0] != "onnxruntime" or os.environ["ORT_DISABLE_TELEMETRY"] == "1"
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
sys.addaudithook(refuse)
from toolkit.cli import main
main()
"""


def test_what_is_never_imported_or_opened(bundle, corpus):
    heavy = {"torch", "transformers", "optimum", "onnx", "huggingface_hub", "toolkit_export"}
    heavy |= {"pyarrow", "openpyxl", "xlsxwriter", "ray", "toolkit.evaluation", "toolkit.train"}
    for names, arguments in ((heavy, ["label", corpus, "--bundle", bundle]), ({"numpy", "tokenizers"}, ["--help"])):
        subprocess.run([sys.executable, "-c", WATCHED.format(names=names), *arguments], check=True)


def test_every_public_name_can_be_imported():
    assert {"Labeler", "ToolkitError", "train_bundle"} <= set(toolkit.__all__)
    assert [getattr(toolkit, name).__name__ for name in toolkit.__all__] == toolkit.__all__
