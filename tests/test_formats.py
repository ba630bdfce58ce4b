"""Every format in and out, as people save it."""

import csv
import datetime
import gzip
import io
import json
import tempfile
import zipfile
from decimal import Decimal
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.conftest import cli, read_output, texts, write_corpus
from tests.corpora import fields_in, saved
from toolkit import Labeler, ToolkitError, sample
from toolkit.corpus import arrays, scan
from toolkit.corpus.scan import sample_rows
from toolkit.corpus.source import Source
from toolkit.corpus.writing import Column, write_rows

ROWS = [
    {"id": "007", "text": 'Arrived late,\nbox "crushed"'},
    {"id": "NA", "text": "Très bien; it's good"},
    {"id": "1.10", "text": "bad film"},
]
NAMES = ["jsonl", "json", "csv", "tsv", "parquet", "xlsx", "jsonl.gz", "csv.zst", "JSON.GZ"]


@pytest.fixture(scope="module")
def labeler(bundle):
    return Labeler.from_bundle(bundle)


def table(rows=ROWS, **dialect):
    writer = csv.writer(text := io.StringIO(), **dialect)
    writer.writerows([list(rows[0]), *(row.values() for row in rows)])
    return text.getvalue()


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize("name", NAMES)
def test_every_format_comes_back_as_itself_or_as_jsonl_or_parquet(labeler, tmp_path, name):
    write_rows(corpus := tmp_path / f"in.{name}", ROWS)
    answers = [(p.label, p.score, p.scores) for p in labeler.label(ROWS)]
    for output, keep in ((None, None), ("a.jsonl.zst", None), ("a.parquet", None), (f"kept.{name}", ["id"])):
        summary = labeler.label_file(corpus, output and tmp_path / output, keep=keep)
        assert Path(summary.output).name == (output or f"in.labeled.{name}")
        for row, own, answer in zip(fields_in(summary.output), ROWS, answers, strict=True):
            scores = json.loads(row["pred_scores"]) if isinstance(row["pred_scores"], str) else row["pred_scores"]
            assert (row["pred_label"], float(row["pred_score"]), scores) == answer
            assert {k: v for k, v in row.items() if not k.startswith("pred_")} == {k: own[k] for k in keep or own}
    assert len(list(tmp_path.iterdir())) == 5


@pytest.mark.parametrize("name", NAMES)
def test_samples_are_the_same_in_every_format(labeler, tmp_path, monkeypatch, name):
    rows = [{"id": str(at), "text": text} for at, text in enumerate(texts(1500, longest=3))]
    write_rows(corpus := tmp_path / f"in.{name}", rows)
    expected = [row.fields for row in sample_rows(Source(write_corpus(tmp_path / "plain.jsonl", rows)), 20)]
    monkeypatch.setattr(scan, "SAMPLE_BYTES", 200)
    assert [row.fields for row in sample_rows(Source(corpus), 20)] == expected
    found = fields_in(labeler.label_file(corpus, limit=20).output)
    assert [row["id"] for row in found] == sorted((row["id"] for row in expected), key=int)
    assert [row["pred_label"] for row in found] == [p.label for p in labeler.label(found)]


@pytest.mark.parametrize("name", NAMES)
def test_no_rows_give_a_valid_file_without_rows(labeler, tmp_path, name):
    write_rows(corpus := tmp_path / f"in.{name}", [])
    for output in (None, tmp_path / "out.parquet"):
        assert fields_in(labeler.label_file(corpus, output).output) == []


@pytest.mark.parametrize(
    "content",
    [
        *(table(delimiter=mark) for mark in ",;\t|"),
        table(lineterminator="\n").rstrip(),
        table(quoting=csv.QUOTE_ALL),
        table(delimiter=";", quotechar="'"),
        "\ufeff" + table(),
        "sep=;\r\n" + table(delimiter=";"),
        "Reviews of March,\r\n,\r\n" + table() + ",\r\n\r\n",
        "\r\n" + table().replace("\r\n", ",,\r\n"),
    ],
)
def test_a_table_as_people_save_it(tmp_path, content):
    assert fields_in(saved(tmp_path / "in.csv", content)) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "reading", "expected"),
    [
        ("a.csv", "text\nlate, but good\nbad, slow\n", {}, ["late, but good", "bad, slow"]),
        ("a.csv", 'id, text\n1, "late, but good"\n', {}, ["late, but good"]),
        ("a.csv", "kind,body\ntext,good film\nimage,bad film\n", {}, ["good film", "bad film"]),
        ("a.tsv", 'id\ttext\n1\t"No" he said\n2\t"Yes\n', {}, ['"No" he said', '"Yes']),
        ("a.tsv", 'id\ttext\n1\t"No"\n', {"quote": "none"}, ['"No"']),
        ("a.csv", "pos;'good; yes'\nneg;bad\n", {"no_header": True}, ["good; yes", "bad"]),
        ("a.dat", "id:text\n1:good\n", {"delimiter": ":"}, ["good"]),
        ("a.csv", "text\ncafé\n".encode("cp1252"), {"encoding": "cp1252"}, ["café"]),
        ("a.txt", "id\ttext\r\n1\tcafé\r\n".encode("utf-16"), {"encoding": "utf-16"}, ["café"]),
        ("a.jsonl", '{"text": "café"}\r\n'.encode("utf-16"), {"encoding": "utf-16"}, ["café"]),
        ("a.txt", '\ufeff "one", \u2028two\r\n\n[three]', {}, [' "one", \u2028two', "[three]"]),
        ("a.txt", '{"text": "good"}\n', {}, ["good"]),
        ("a.txt", "Text, he said\n", {}, ["Text, he said"]),
        ("a.csv", "Order,,Review\nid,day,text\n1,2,good\n", {"header_line": 2}, ["good"]),
        ("a.txt", '{"text": "good"}\n', {"format": "txt"}, ['{"text": "good"}']),
        ("a.json", '["good", "bad"]', {}, ["good", "bad"]),
    ],
)
def test_what_the_options_and_the_files_start_settle(tmp_path, name, content, reading, expected):
    assert [[*row.values()][-1] for row in fields_in(saved(tmp_path / name, content), **reading)] == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text\nok\ncafé\n".encode("cp1252"), "line 3: this is not UTF-8.*--encoding"),
        ("a.csv", 'id,text\n1,ok\n2,"never closed\n3,ok\n', "line 3: a cell opens with.*--quote none"),
        ("a.csv", "a,b;c\nd,e;f\n", "not clear what separates.*--delimiter"),
        ("a.csv", "title,body\ngood film,very good film\n", "it has 'title', 'body'.*--text-field"),
        ("a.csv", "The film was good\nThe film was bad\n", "--no-header"),
        ("a.csv", "refund please\nwhere is my order\n", "--no-header"),
        ("a.json", '{"data": [{"text": "good film"}]}', "--rows-field"),
        ("a.csv", "pos,good film\nneg,bad film\npos,fine film\n", "--no-header"),
        ("a.jsonl", '{"id": "abc", "post": {"body": "good film"}}', "it has 'id', 'post'"),
        ("a.csv", "id,url\n1,http://example.org\n", "it has 'id', 'url'"),
        ("a.csv", "text,pred_label\nok,x\n", "line 2: the field 'pred_label' exists"),
        ("a.csv.gz", gzip.compress(table().encode())[:-12], "cannot be decompressed"),
        ("a.csv.gz", "text\nok\n", "cannot be decompressed"),
        ("a.jsonl.zst", "text\nok\n", "cannot be decompressed"),
        ("a.parquet", "text\nok\n", "cannot be read as Parquet"),
        ("a.xlsx", "text\nok\n", "cannot be read as xlsx"),
        ("a.xls", "", "Use .xlsx or .csv"),
    ],
    ids=range(17),
)
def test_what_is_ambiguous_or_damaged_is_refused_with_its_cause(labeler, tmp_path, name, content, message):
    with pytest.raises(ToolkitError, match=message):
        labeler.label_file(saved(tmp_path / name, content))
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("header", ["id,TEXT ,when,mood", "id,Review Text,when,mood"])
def test_the_text_field_is_found_where_it_is_plain(labeler, tmp_path, header):
    corpus = saved(tmp_path / "in.csv", f"{header}\nab-1,a good film,2024-03-01 10:00,happy\n")
    (row,) = read_output(Path(labeler.label_file(corpus, tmp_path / "out.jsonl").output))
    assert row["pred_scores"] == next(labeler.label(["a good film"])).scores


def test_a_csv_keeps_its_form_and_its_odd_rows(labeler, tmp_path):
    corpus = saved(tmp_path / "in.csv", "\ufeff;text;x;x\n0;=good;a;b\n1;bad\n2;one;cell;too;many\n")
    assert labeler.label_file(corpus).tally.errors == 1
    content = (tmp_path / "in.labeled.csv").read_bytes().decode()
    assert content.startswith("\ufeff;text;x;x;pred_label;pred_score;pred_scores;pred_error;pred_raw\n0;=good;a;b;")
    short, long = list(csv.reader(io.StringIO(content), delimiter=";"))[2:]
    assert short[:4] == ["1", "bad", "", ""]
    assert long[-2].startswith("line 4: the row has 5 cells")
    assert json.loads(long[-1]) == ["2", "one", "cell", "too", "many"]


def test_json_values_come_back_as_they_were_written(labeler, tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "BLOCK_BYTES", 3)
    value = '{"n": 123456789012345678901234567890,\n  "x": [1.10, NaN, true], "text": "ok \\u00e9"}'
    labeler.label_file(saved(tmp_path / "in.json", f"[{value}, {value}]"))
    assert (tmp_path / "in.labeled.json").read_text().count(value.replace("\n  ", "")[:-1]) == 2
    labeler.label_file(write_corpus(tmp_path / "lines.json", ["ok"]))
    assert len(read_output(tmp_path / "lines.labeled.json")) == 1


def test_parquet_columns_keep_their_types(labeler, tmp_path):
    moment = pa.timestamp("ns", "UTC")
    own = pa.table(
        {
            "text": pa.array(["good", None]).dictionary_encode(),
            "when": pa.array([1_700_000_000_123_456_789, None], moment),
            "price": pa.array([Decimal("1.10"), None]),
            "id": pa.array([2**64 - 1, 0], pa.uint64()),
            "blob": [b"\xff", None],
            "nested": pa.array([[{"at": 1}], []], pa.list_(pa.struct({"at": moment}))),
            "pairs": pa.array([[("a", 1)], None], pa.map_(pa.string(), pa.duration("ns"))),
        }
    )
    pq.write_table(own, corpus := tmp_path / "in.parquet", row_group_size=1)
    found = pq.read_table(labeler.label_file(corpus).output)
    assert found.select(own.column_names).equals(pq.read_table(corpus))
    assert found["pred_error"].to_pylist() == [None, "line 2: 'text' holds no text"]
    labeler.label_file(corpus, tmp_path / "out.jsonl")
    assert b'.123456789Z","price":1.10,"id":18446744073709551615,' in (tmp_path / "out.jsonl").read_bytes()


def test_parquet_from_json_has_a_type_for_all_values_or_else_text(labeler, tmp_path):
    first = {"text": "ok", "n": 1, "big": 2**60 + 1, "mixed": 1, "meta": {"a": [1]}, "empty": {}, "odd": "\ud83d"}
    last = {"text": "ok", "n": 0.5, "big": 0.5, "mixed": "x", "meta": {"b": True}, "late": True}
    corpus = write_corpus(tmp_path / "in.jsonl", [first] * 12_000 + [last])
    found = pq.read_table(labeler.label_file(corpus, tmp_path / "out.parquet").output).to_pylist()
    assert [*found[0].values()][1:8] == [1, str(2**60 + 1), "1", {"a": [1], "b": None}, "{}", "\\ud83d", None]
    assert [*found[-1].values()][1:8] == [0.5, "0.5", "x", {"a": None, "b": True}, None, None, True]


def test_a_workbook_keeps_its_values_and_text_stays_text(labeler, tmp_path):
    day = datetime.datetime(2024, 3, 1)
    rows = [["Reviews"], [], [None, "Text", "day", "zip", "ok"], [None, "=good", day, 7, True, "a note"], []]
    book = openpyxl.load_workbook(corpus := workbook(tmp_path / "in.xlsx", data=rows))
    book["data"]["B4"].data_type, book["data"]["D4"].number_format = "s", "000"
    book.save(corpus)
    sheet = openpyxl.load_workbook(labeler.label_file(corpus).output).active
    assert [cell.value for cell in sheet[2]][:6] == rows[3]
    assert (sheet["B2"].data_type, sheet["D2"].number_format, sheet["G1"].value) == ("s", "000", "pred_label")
    assert pq.read_table(labeler.label_file(corpus, tmp_path / "a.parquet").output)["day"].to_pylist() == [day]


def test_one_of_several_sheets_is_chosen(tmp_path):
    corpus = workbook(tmp_path / "in.xlsx", notes=[["About"]], data=[["text"], ["ok"]])
    assert fields_in(corpus) == [{"text": "ok"}]
    workbook(corpus, march=[["text"], ["bad"]], april=[["text"], ["ok"]])
    with pytest.raises(ToolkitError, match="sheets 'march', 'april'.*--sheet"):
        fields_in(corpus)
    assert fields_in(corpus, sheet="april") == [{"text": "ok"}]


def test_rows_for_a_person(tmp_path):
    rows, labels = [{"text": "=1+1", "id": 2**60, "label": None, "x": 0.1 + 0.2, "sign": "-1"}], ["Food, drink", "=x"]
    write_rows(path := tmp_path / "check.xlsx", rows, columns={"label": Column(20, labels)})
    book = openpyxl.load_workbook(path)
    (rule,) = book.active.data_validations.dataValidation
    assert (str(rule.sqref), rule.formula1) == ("A2", "choices1!$A$1:$A$2")
    assert [name for (name,) in book["choices1"].values] == labels
    assert all(b"<f>" not in zipfile.Path(path, f"xl/worksheets/sheet{at}.xml").read_bytes() for at in (1, 2))
    assert fields_in(path) == [rows[0] | {"id": str(2**60)}]
    with pytest.raises(ToolkitError, match="already exists"):
        write_rows(path, rows)
    write_rows(path := tmp_path / "check.csv", rows)
    assert [fields_in(path)[0][name] for name in ("text", "sign")] == ["'=1+1", "-1"]


@pytest.fixture
def folder(tmp_path):
    saved(tmp_path / "data/a.csv", table())
    saved(tmp_path / "data/2024/b.jsonl.gz", gzip.compress(b'{"text": "good"}\n{"text": ""}\n'))
    saved(tmp_path / "data/2024/c.txt", "bad\n")
    for name in ("_SUCCESS", ".hidden.csv", "logo.png", "2024/empty.jsonl"):
        saved(tmp_path / "data" / name, "")
    return tmp_path / "data"


def counts(folder):
    return {path.relative_to(folder).as_posix(): len(fields_in(path)) for path in folder.rglob("*.*")}


def test_many_files_give_a_mirrored_folder(labeler, folder, tmp_path):
    assert "b.jsonl.gz, line 2" in labeler.label_file(folder).tally.first_error
    mirror = {"a.csv": 3, "2024/b.jsonl.gz": 2, "2024/c.jsonl": 1, "2024/empty.jsonl": 0}
    assert counts(tmp_path / "data.labeled") == mirror
    mine = saved(tmp_path / "data.labeled/mine.txt", "mine")
    with pytest.raises(ToolkitError, match="already exists"):
        labeler.label_file(folder)
    labeler.label_file(folder, overwrite=True)
    assert mine.exists()
    labeler.label_file([folder / "**/*.txt", folder / "a.csv"], output_format="parquet")
    assert counts(folder / "labeled") == {"a.parquet": 3, "2024/c.parquet": 1}
    assert labeler.label_file(folder / "2024", tmp_path / "all.jsonl").tally.rows == 3
    assert sorted(path.name for path in tmp_path.iterdir()) == ["all.jsonl", "data", "data.labeled"]


@pytest.mark.parametrize("pattern", ["**", "**/*", "**/*.*", "*"])
def test_a_pattern_passes_over_its_own_earlier_output(labeler, tmp_path, pattern):
    for name in ("a.txt", "b.csv", "2024/c.csv"):
        saved(tmp_path / name, "text\ngood\n" if name.endswith("csv") else "bad\n")
    labeler.label_file(tmp_path / pattern)
    with pytest.raises(ToolkitError, match="already exists"):
        labeler.label_file(tmp_path / pattern)
    assert labeler.label_file(tmp_path / pattern, overwrite=True).tally.rows == 3
    assert counts(tmp_path / "labeled") == {"a.jsonl": 1, "b.csv": 1, "2024/c.csv": 1}
    (tmp_path / "b.csv").unlink()
    assert labeler.label_file(tmp_path / pattern, overwrite=True).tally.rows == 2


def test_a_labeled_folder_of_ones_own_is_never_passed_over(labeler, tmp_path):
    for name in ("a.txt", "labeled/b.txt"):
        saved(tmp_path / name, "good\n")
    with pytest.raises(ToolkitError, match="lies in the input"):
        labeler.label_file(tmp_path / "**")
    assert [labeler.label_file(tmp_path / "**/*.*", overwrite=True).tally.rows for _ in range(2)] == [2, 2]


def test_many_files_never_replace_an_input_or_each_other(labeler, folder):
    saved(folder / "a.txt", "ok")
    for corpus, output, options, message in [
        (folder, folder / "out", {}, "lies in the input"),
        (folder / "*.csv", folder, {}, "The output is the input"),
        (folder, None, {"output_format": "jsonl"}, "would both give"),
        (folder, folder.with_name("all.parquet"), {}, "--output-format parquet"),
        (folder / "*.tsv", None, {}, "No file matches"),
    ]:
        with pytest.raises(ToolkitError, match=message):
            labeler.label_file(corpus, output, overwrite=True, **options)


def test_the_reading_options_reach_a_pipe(bundle):
    result = cli("label", "-", "--bundle", bundle, "--delimiter", "tab", "--no-header", input="1\tgood film\n")
    assert json.loads(result.stdout)["column2"] == "good film"


ANY_TEXT = st.text(st.characters(codec="utf-8") | st.sampled_from("\"',;|\t\r\n =_<&")).filter(str.strip)


@pytest.mark.parametrize("name", NAMES[:7])
@settings(max_examples=25)
@given(st.lists(ANY_TEXT, min_size=1, max_size=8))
@example(["_x000D_", "a\rb", "<r>x</r>", "\x00\x1b\uffff", " a ", "[MASK] {text} <s>", "http://a", "{=1}", "text"])
def test_any_text_survives_reading_rendering_and_writing(labeler, name, values):
    rows = [{"id": str(at), "text": text} for at, text in enumerate(values)]
    with tempfile.TemporaryDirectory() as folder:
        corpus = Path(folder) / f"in.{name}"
        if name in ("csv", "tsv"):
            saved(corpus, table(rows, delimiter="," if name == "csv" else "\t"))
        else:
            write_rows(corpus, rows)
        found = fields_in(labeler.label_file(corpus).output)
    assert [row["text"] for row in found] == values
    assert [float(row["pred_score"]) for row in found] == [p.score for p in labeler.label(values)]


def test_a_csv_sample_reads_back_as_it_was(tmp_path):
    rows = [{"text": text, "sample_stratum": "1"} for text in ("@bob hi", "-", "'=x", "'tis", "-1.5")]
    write_rows(tmp_path / "check.csv", rows)
    assert "'@bob" in (tmp_path / "check.csv").read_text()
    assert fields_in(tmp_path / "check.csv") == rows


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "Review ID\ttext\n1\tgood film\n", {"Review ID": "1", "text": "good film"}),
        ("a.csv", "review\ngood, fine film\nbad, slow film\nok, I guess\n", {"review": "good, fine film"}),
        ("a.csv", "id,type,body,\n1,text,good film,\n2,text,bad,\n", {"id": "1", "type": "text", "body": "good film"}),
    ],
)
def test_a_header_is_not_mistaken_for_a_title_or_a_text(tmp_path, name, content, expected):
    assert fields_in(saved(tmp_path / name, content))[0] == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "id\treview\n1\tgood film\n", "--format tsv"),
        ("a.csv", "name,answer\nAnn Lee,good\nBo Li,bad\n", "--text-field"),
        ("a.csv", "hotel,review_text,review_scores\nThe Old Inn,a good long stay,5\n", "--text-field"),
        ("a.json", '{"text":{"0":"good","1":"bad"}}', "records"),
    ],
)
def test_what_is_not_plain_is_refused(labeler, tmp_path, name, content, message):
    with pytest.raises(ToolkitError, match=message):
        labeler.label_file(saved(tmp_path / name, content))


def test_a_text_that_was_saved_as_a_formula_stays_text(tmp_path):
    workbook(tmp_path / "a.xlsx", only=[["text"], ["=) love it"], ["fine"]])
    assert fields_in(tmp_path / "a.xlsx") == [{"text": "=) love it"}, {"text": "fine"}]


def test_a_folders_readme_is_no_row_and_its_sample_goes_elsewhere(labeler, tmp_path):
    saved(tmp_path / "d" / "a.csv", "id,review\n1,a very good film\n")
    saved(tmp_path / "d" / "README.txt", "About these files\n")
    tally = labeler.label_file(tmp_path / "d").tally
    assert (tally.rows, tally.errors) == (1, 0)
    with pytest.raises(ToolkitError, match="is the input"):
        sample(tmp_path / "d.labeled", 1, tmp_path / "d.labeled" / "a.csv", overwrite=True)
