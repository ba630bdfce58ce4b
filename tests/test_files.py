"""Labelling from file to file."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.conftest import read_output, texts, write_corpus
from toolkit import Labeler, ToolkitError
from toolkit.corpus import jsonl
from toolkit.corpus.inputs import Row

CLEAN = b'{"text": "good film", "id": 1}\n{"text": "bad film", "id": 2}\n'


@pytest.fixture(scope="module")
def labeler(bundle):
    return Labeler.from_bundle(bundle)


@pytest.fixture
def run(labeler, tmp_path):
    def label(content, **options):
        (tmp_path / "in.jsonl").write_bytes(content)
        labeler.label_file(tmp_path / "in.jsonl", overwrite=True, **options)
        return (tmp_path / "in.labeled.jsonl").read_bytes()

    return label


def rows(output):
    return [json.loads(line) for line in output.decode().split("\n")[:-1]]


def test_rows_gain_three_fields(run, labeler):
    first = rows(run(CLEAN))[0]
    p = next(labeler.label(["good film"]))
    assert first == {
        "text": "good film",
        "id": 1,
        "pred_label": p.label,
        "pred_score": p.score,
        "pred_scores": p.scores,
    }


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + CLEAN,
        CLEAN.replace(b"\n", b"\r\n"),
        CLEAN.rstrip(),
        b"[\n" + CLEAN.replace(b"}\n{", b"},\n{") + b"]",
        CLEAN.replace(b"{", b"{\n  "),
        b"\n" + CLEAN.replace(b"\n", b" \n\t\n"),
        CLEAN.replace(b'{"text": "bad', b'\xef\xbb\xbf{"text": "bad'),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_files_result(run, content):
    assert run(content) == run(CLEAN)


def test_own_fields_come_back_byte_for_byte(run):
    line = '{"n": 123456789012345678901234567890, "x": 1.10, "y": NaN, "é": "\\u00e9", "text": "ok", "z": {"a": []}}'
    assert run(line.encode()).startswith(line[:-1].encode() + b", ")


def test_unicode_line_separators_and_lone_surrogates_are_labelled(run):
    content = '{"text": "one\u2028two\u2029three\u0085four"}\n{"text": "nice \\ud83d day"}\n'.encode()
    for keep in (None, ["text"]):
        found = rows(run(content, keep=keep))
        assert [row["text"] for row in found] == ["one\u2028two\u2029three\u0085four", "nice \ud83d day"]
        assert all(row["pred_label"] for row in found)


def test_bad_rows_keep_their_place_and_their_content(run):
    bad = [b'{"text": "caf', b'{"text": "caf\xe9"}', b"[1]", b"[" * 100_000, b"{}", b'{"text": null}', b'{"text": [1]}']
    found = rows(run(b"\n" + b"\n".join(bad) + b"\n" + CLEAN))
    causes = [
        "not valid JSON",
        "not UTF-8",
        "not a JSON object",
        "nests too deeply",
        "no field 'text'",
        "no text",
        "list",
    ]
    for line, (row, cause) in enumerate(zip(found, causes, strict=False), 2):
        assert row["pred_label"] is None
        assert row["pred_error"].startswith(f"line {line}: ")
        assert cause in row["pred_error"]
    assert [row["pred_raw"] for row in found[:3]] == ['{"text": "caf', '{"text": "caf\\xe9"}', "[1]"]
    assert found[len(bad) :] == rows(run(CLEAN))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"title": "ok", "body": "ok"}\n', "no field 'text'; it has 'title', 'body'.*--text-field"),
        (b"text,id\nok,1\n", "line 1: .*must be a JSON object.*--format"),
        (b'[\n{"text": "a"},\n{"text": "b"}\n{"text": "c"}\n]\n', "line 4: .*a comma"),
        (b'[\n{"text": "a"},\n{"text": "b', "line 3: .*not valid JSON"),
        (CLEAN.decode().encode("utf-16"), "line 1: .*in UTF-8"),
        (CLEAN * 2000 + b'{"text": "ok", "pred_score": 1}\n', "line 4001: the field 'pred_score' exists.*--prefix"),
    ],
    ids=range(6),
)
def test_a_file_that_cannot_work_is_refused_before_any_output(run, tmp_path, content, message):
    with pytest.raises(ToolkitError, match=message):
        run(content)
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]


def test_prefix_keep_and_text_field(run):
    content = b'{"body": "ok", "id": 7, "pred_label": "old"}\n'
    assert list(rows(run(content, text_field="body", prefix="new"))[0])[2:4] == ["pred_label", "new_label"]
    assert list(rows(run(content, text_field="body", keep=["id"]))[0]) == [
        "id",
        "pred_label",
        "pred_score",
        "pred_scores",
    ]
    with pytest.raises(ToolkitError, match="Did you mean 'body'"):
        run(content, text_field="body", keep=["bodyy"])


def test_an_empty_file_gives_an_empty_output(run):
    assert run(b"") == b""


def test_a_limit_takes_the_same_random_sample_each_time_in_input_order(labeler, tmp_path):
    corpus = write_corpus(tmp_path / "in.jsonl", texts(20_000))
    for name in "ab":
        labeler.label_file(corpus, tmp_path / name, limit=200)
    ids = [row["id"] for row in read_output(tmp_path / "a")]
    assert ids == sorted(set(ids))
    assert len(ids) == 200
    assert 70 < sum(at < 10_000 for at in ids) < 130
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_nothing_is_overwritten_unasked(labeler, tmp_path):
    corpus, output = write_corpus(tmp_path / "in.jsonl", ["ok"]), tmp_path / "out.jsonl"
    output.write_text("mine")
    with pytest.raises(ToolkitError, match="already exists. Add --overwrite"):
        labeler.label_file(corpus, output)
    assert output.read_text() == "mine"
    (tmp_path / "link.jsonl").symlink_to(corpus)
    with pytest.raises(ToolkitError, match="The output is the input"):
        labeler.label_file(corpus, tmp_path / "link.jsonl", overwrite=True)


@given(st.dictionaries(st.text(), st.text() | st.integers() | st.none()), st.booleans(), st.text())
def test_any_row_survives_reading_and_writing(fields, ascii_only, label):
    row = jsonl.parse(Row(1, json.dumps(fields, ensure_ascii=ascii_only).encode()))
    for keep in (None, list(fields)):
        line = jsonl.extend_all([row], [{"pred_label": label}], keep)
        assert line.count(b"\n") == 1
        assert json.loads(line) == fields | {"pred_label": label}


def test_kept_fields_are_exact_and_may_be_rare(run):
    rare = b'{"text": "ok", "n": 1234567890.123456789012, "big": 1e999}\n'
    assert b'{"n":1234567890.123456789012,"big":1e999, ' in run(CLEAN * 2000 + rare, keep=["n", "big"])
