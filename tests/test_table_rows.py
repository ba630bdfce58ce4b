"""No row of a table or a folder is lost, merged or repeated, and each refusal names the option that reads the file."""

import csv

import pytest

from tests.corpora import extended, fields_in, saved
from toolkit import ToolkitError, UsageError
from toolkit.cli.options import ReadFlags
from toolkit.cli.train import with_sources
from toolkit.corpus.source import Source
from toolkit.corpus.writing import write_rows

STRAY = 'id,text\n1,"He said\n2,bad\n3,the end"\n4,good\n'
STRAY_TEXTS = ['"He said', "bad", 'the end"', "good"]


def last_cells(path, **reading):
    return [[*row.values()][-1] for row in fields_in(path, **reading)]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", 'text\ngood\n""\nbad\n', ["good", "", "bad"]),
        ("a.csv", '\ntext\n\ngood\n \n""\n""\nbad\n""\n\n', ["good", "", "", "bad"]),
        ("a.csv", "id,text\n1,good\n,\n3,bad\n,\n,\n", ["good", "", "bad"]),
        ("a.csv", "id,,type,body\n1,,text,good\n2,,image,bad\n3,,text,fine\n", ["good", "bad", "fine"]),
        ("a.csv", "review\nIt was good\ntext\nIt was bad\n", ["It was good", "text", "It was bad"]),
        ("a.csv", ",review\n0,text\n1,bad\n", ["text", "bad"]),
        ("a.csv", ",0\n0,good film\n1,bad\n", ["good film", "bad"]),
        ("a.csv", "id,2023,Review Text\n1,5,good\n", ["good"]),
        ("a.csv", 'id,text\n1,"Hello\nThanks, Bob"\n', ["Hello\nThanks, Bob"]),
        ("a.csv", 'id,text\n1,"a\nb"\n2,"costs\n1,000"\n', ["a\nb", "costs\n1,000"]),
        ("a.csv", 'id,text\n1,"' + 'a,""b"",\n' * 20_000 + '"\n', ['a,"b",\n' * 20_000]),
        ("a.txt", "[{citation}] good\nbad\n", ["[{citation}] good", "bad"]),
    ],
    ids=range(12),
)
def test_every_row_is_read(tmp_path, name, content, expected):
    assert last_cells(saved(tmp_path / name, content)) == expected


@pytest.mark.parametrize(
    ("name", "content", "option", "value", "expected"),
    [
        ("a.csv", STRAY, "quote", "none", STRAY_TEXTS),
        ("a.csv", STRAY, "quote", '"', ["He said\n2,bad\n3,the end", "good"]),
        ("a.tsv", STRAY.replace(",", "\t"), "quote", "none", STRAY_TEXTS),
        ("a.csv", STRAY.replace("\n", "\n" + "0,ok\n" * 20_000, 1), "quote", "none", ["ok"] * 20_000 + STRAY_TEXTS),
        ("a.csv", 'id,text\n1,"a \\"b\\", c"\n2,C:\\docs\n', "quote", "backslash", ['a "b", c', "C:\\docs"]),
        ("a.tsv", 'id\ttext\n1\t"a \\"b\\" c"\n', "quote", "backslash", ['a "b" c']),
        ("a.csv", "1,refund\n2,thanks\n", "no_header", True, ["refund", "thanks"]),
        ("a.csv", "refund,billing\nthanks,other\ntwice,billing\n", "no_header", True, ["billing", "other", "billing"]),
        ("a.csv", "March\nid,review\n1,good\n", "header_line", 2, ["good"]),
        ("a.csv", "Exported:,today\n\nid,day,text\n1,2,good\n", "header_line", 3, ["good"]),
        ("a.csv", "# made by us, today\nid,text\n1,good\n", "header_line", 2, ["good"]),
        ("a.csv", "Order,,Review\nid,day,text\n1,2,good\n", "header_line", 2, ["good"]),
        ("a.csv", "review\ngood,fine\nbad,slow\n", "header_line", 1, ["good,fine", "bad,slow"]),
        ("a.txt", '[{"so" he said\nbad\n', "format", "txt", ['[{"so" he said', "bad"]),
        ("a.xlsx", "text\ngood\n", "format", "csv", ["good"]),
        ("a.parquet", "text\ngood\n", "format", "csv", ["good"]),
    ],
    ids=range(16),
)
def test_a_refusal_names_the_option_that_reads_the_file(tmp_path, name, content, option, value, expected):
    path = saved(tmp_path / name, content)
    with pytest.raises(ToolkitError, match="--" + option.replace("_", "-")):
        fields_in(path)
    assert last_cells(path, **{option: value}) == expected


@pytest.mark.parametrize(
    ("heading", "is_doubtful"),
    [
        ("refund please", True),
        ("Great!", True),
        ("请给我退款吧", True),
        ("thanks", True),
        ("Hello", True),
        ("review_body", False),
        ("Review", False),
        ("Kommentar", False),
        ("col1", False),
        ("评论", False),
    ],
)
def test_a_heading_that_could_be_a_text_is_noted(tmp_path, heading, is_doubtful):
    source = Source(saved(tmp_path / "a.csv", f"{heading}\nwhere is my order\n"))
    assert len(list(source.rows())) == 1
    assert (heading in source.files[0].doubtful_headings) == is_doubtful


@pytest.mark.parametrize("reading", [{"header_line": 2}, {"header_line": 9}, {"header_line": 1, "no_header": True}])
def test_a_header_line_that_cannot_be_is_refused(tmp_path, reading):
    with pytest.raises(ToolkitError, match="--header-line"):
        fields_in(saved(tmp_path / "a.csv", "March\n\ntext\ngood\n"), **reading)


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("a.csv", "sheet", "Sheet1"),
        ("a.csv", "rows_field", "data"),
        ("a.jsonl", "delimiter", ";"),
        ("a.jsonl", "no_header", True),
        ("a.xlsx", "quote", "none"),
        ("a.parquet", "header_line", 2),
        ("a.parquet", "encoding", "cp1252"),
    ],
)
def test_an_option_that_the_format_has_no_use_for_is_refused(tmp_path, name, option, value):
    write_rows(path := tmp_path / name, [{"text": "good"}])
    with pytest.raises(UsageError, match=f"--{option.replace('_', '-')} is for .* is read as {path.suffix[1:]}"):
        Source(path, **{option: value})


def test_an_option_may_be_for_only_some_of_the_files(tmp_path):
    table = saved(tmp_path / "a.csv", "id;text\n1;good\n")
    lines = saved(tmp_path / "b.jsonl", '{"text": "bad"}\n')
    assert last_cells(tmp_path, delimiter=";") == ["good", "bad"]
    files = {"examples": table, "unlabeled": lines}
    assert with_sources(files, ReadFlags(delimiter=";")).keys() == files.keys()
    with pytest.raises(UsageError, match="--sheet is for xlsx"):
        with_sources(files, ReadFlags(sheet="Sheet1"))


def test_a_hive_export(tmp_path):
    path = saved(tmp_path / "000000_0", "1\x01good, fine\n2\x01bad\n")
    assert last_cells(path, delimiter="\\x01", no_header=True) == ["good, fine", "bad"]


@pytest.mark.parametrize("row", ["," * 1_000_000, '"a\n",' * 100_000], ids=["one line", "many lines"])
def test_a_row_past_the_limit_on_columns_is_refused(tmp_path, row):
    with pytest.raises(ToolkitError, match="line 2: there are more columns than the limit of 16,384"):
        fields_in(saved(tmp_path / "a.csv", f"id,text\n1,{row}\n"))


def test_the_rows_of_an_api_response(tmp_path):
    page = '{"meta": {"n": [2]}, "data": {"items": [{"text": "good"}, "bad"], "next": null}}\n'
    path = saved(tmp_path / "a.json", page * 2)
    assert last_cells(path, rows_field="data.items") == ["good", "bad"] * 2
    with pytest.raises(ToolkitError, match="no key 'rows'.*--rows-field"):
        fields_in(path, rows_field="data.rows")


@pytest.mark.parametrize("label", ["=2+2", "@risk", "-", "'=x", "+ve"])
def test_what_a_run_adds_to_csv_stays_text_and_reads_back(tmp_path, label):
    output = extended(saved(tmp_path / "in.csv", "text,note\n=1,'=2\n"), label=label, prefix="=p")
    assert list(csv.reader(output.read_text().splitlines())) == [
        ["text", "note", "'=p_label", "'=p_score"],
        ["=1", "'=2", f"'{label}", "0.5"],
    ]
    assert fields_in(output) == [{"text": "=1", "note": "'=2", "=p_label": label, "=p_score": "0.5"}]


@pytest.mark.parametrize("stratum", ["sample_stratum", "SAMPLE_STRATUM"])
def test_a_check_files_headings_read_back(tmp_path, stratum):
    rows = [{"@who": "=1", "text": "-", stratum: "1"}]
    write_rows(path := tmp_path / "check.csv", rows)
    assert path.read_text("utf-8-sig").startswith("'@who")
    assert fields_in(path) == rows


@pytest.mark.parametrize("pattern", ["", "*", "**", "**/*.txt"])
def test_links_and_loops_give_each_file_once(tmp_path, pattern):
    real = saved(tmp_path / "data/real/a.txt", "good\n")
    outside = saved(tmp_path / "outside/b.txt", "bad\n")
    links = {"alias": real.parent, "b.txt": real, "real/up": "..", "real/here": ".", "top": "..", "z": outside.parent}
    for name, target in links.items():
        if (name, pattern) != ("top", "*"):  # That pattern would name the link itself.
            (tmp_path / "data" / name).symlink_to(target)
    assert {file.path for file in Source(tmp_path / "data" / pattern).files} == {real, tmp_path / "data/z/b.txt"}


def test_skipped_data_files_are_named_and_a_named_one_is_read(tmp_path, caplog):
    skipped = ["_b.jsonl", ".c.csv", "d.tmp", "000000_0", "_old/e.jsonl"]
    for name in ["a.jsonl", "_SUCCESS", *skipped]:
        saved(tmp_path / name, '{"text": "good"}\n')
    assert len(fields_in(tmp_path)) == 1
    assert all(name.partition("/")[0] in caplog.text for name in skipped)
    assert "_SUCCESS" not in caplog.text
    assert len(fields_in([tmp_path / "a.jsonl", tmp_path / "d.tmp", tmp_path / "_b.jsonl"])) == 3
