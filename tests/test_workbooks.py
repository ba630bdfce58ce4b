"""xlsx in and out. What is written is judged by calamine and openpyxl."""

import datetime
import zipfile

import openpyxl
import pytest
import xlsxwriter
from python_calamine import CalamineWorkbook

from tests.corpora import extended, fields_in
from toolkit import ToolkitError
from toolkit.corpus.writing import write_rows


def workbook(path, *rows, **options):
    """A cell is a value, or a number with its format, or a formula with its saved value."""
    with xlsxwriter.Workbook(path, options) as book:
        sheet = book.add_worksheet()
        for row, cells in enumerate(rows):
            for column, cell in enumerate(cells):
                if not isinstance(cell, tuple):
                    sheet.write(row, column, cell)
                elif isinstance(cell[0], str):
                    sheet.write_formula(row, column, cell[0], None, cell[1])
                else:
                    sheet.write(row, column, cell[0], book.add_format({"num_format": cell[1]}))
    return path


def rewrite(path, *replacements):
    """Replace text in the names and contents of a workbook's parts."""
    with zipfile.ZipFile(path) as archive:
        parts = [(name, archive.read(name).decode()) for name in archive.namelist()]
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts:
            for old, new in replacements:
                name, content = name.replace(old, new), content.replace(old, new)
            archive.writestr(name, content)
    return path


def values_in(path):
    return CalamineWorkbook.from_path(path).get_sheet_by_index(0).to_python()


@pytest.mark.parametrize("inline", [False, True])
def test_text_that_looks_like_an_escape_is_unchanged(tmp_path, inline):
    texts = ["First_x0020_Name", "img_x1080_final", "x005F_", "_x005F_", "a\rb", " ", "end"]
    corpus = workbook(tmp_path / "in.xlsx", ["text"], *([text] for text in texts), constant_memory=inline)
    assert [row["text"] for row in fields_in(corpus)] == texts
    assert [cells[0] for cells in values_in(extended(corpus))[1:]] == texts


@pytest.mark.parametrize(
    ("number", "code", "expected"),
    [
        (1.25, "hh:mm", 1.25),
        (0.25, "hh:mm", datetime.time(6)),
        (1.25, "[h]:mm", datetime.timedelta(hours=30)),
        (20240304, "yyyy-mm-dd", 20240304),
        (-1, "yyyy-mm-dd", -1),
        (60, "yyyy-mm-dd", 60),
        (45355, 14, datetime.date(2024, 3, 4)),
        (2958465, "dd.mm.yyyy", datetime.date(9999, 12, 31)),
        (45355.500000001, "yyyy-mm-dd", datetime.datetime(2024, 3, 4, 12)),
        (7, '000 "days"', 7),
    ],
)
def test_a_number_is_copied_with_its_format_and_is_a_time_only_if_it_can_be(tmp_path, number, code, expected):
    corpus = workbook(tmp_path / "in.xlsx", ["text", "value"], ["ok", (number, code)])
    assert fields_in(corpus)[0]["value"] == expected
    output = extended(corpus)
    assert f"<v>{number}</v>" in zipfile.Path(output, "xl/worksheets/sheet1.xml").read_text()
    before, after = (openpyxl.load_workbook(path).active["B2"].number_format for path in (corpus, output))
    assert after == before


def test_text_that_xlsxwriter_would_change_is_written_exactly(tmp_path):
    texts = ["_x0020_x0020_", "_x0041\r", "<r>_x0020_</r>", "<r>a\rb</r>", "First_x0020_Name", " a & b "]
    write_rows(path := tmp_path / "in.xlsx", [{"text": text} for text in texts])
    assert [cells[0] for cells in values_in(path)[1:]] == texts
    assert [cell.value for cell in openpyxl.load_workbook(path).active["A"][1:]] == texts
    assert [row["text"] for row in fields_in(path)] == texts


def test_control_characters_are_written_as_escapes(tmp_path):
    write_rows(path := tmp_path / "in.xlsx", [{"text": "a\x1bb_\x00"}])
    assert fields_in(path) == [{"text": "a\x1bb_\x00"}]


def test_scores_and_plain_numbers_are_shown_in_full(tmp_path):
    output = extended(workbook(tmp_path / "in.xlsx", ["text", "price"], ["ok", 2.75]))
    assert [cell.number_format for cell in openpyxl.load_workbook(output).active[2]] == ["General"] * 4


def test_dates_that_count_from_1904(tmp_path):
    corpus = workbook(tmp_path / "in.xlsx", ["text", "day"], ["ok", (43893, 14)], date_1904=True)
    assert fields_in(corpus)[0]["day"] == values_in(extended(corpus))[1][1] == datetime.date(2024, 3, 4)


def test_a_formula_gives_its_saved_value_or_else_its_text(tmp_path):
    corpus = workbook(tmp_path / "in.xlsx", ["text"], [("=TRIM(A1)", "It was good")], [("=1+1", 2)], ["=) love it"])
    assert [row["text"] for row in fields_in(corpus)] == ["It was good", 2, "=) love it"]
    assert [cells[0] for cells in values_in(extended(corpus))[1:]] == ["It was good", 2, "=) love it"]


@pytest.mark.parametrize(
    "replacements",
    [
        [("xl/styles.xml", "styles.xml"), ('Target="styles.xml"', 'Target="/styles.xml"')],
        [("workbook.xml", "book.xml"), ("sharedStrings.xml", "texts.xml")],
        [("<t>good</t>", "<r><t>go</t></r>\n<r><rPr><b/></rPr><t>od</t></r><rPh><t>guide</t></rPh>")],
        [(' r="A2"', ""), (' r="B2"', ""), (' r="2"', "")],
    ],
)
def test_a_workbook_as_other_programs_lay_it_out(tmp_path, replacements):
    corpus = rewrite(workbook(tmp_path / "in.xlsx", ["id", "text"], [(7, "000"), "good"]), *replacements)
    cells = openpyxl.load_workbook(extended(corpus)).active[2]
    assert [cell.value for cell in cells] == [7, "good", "good", 0.5]
    assert cells[0].number_format == "000"


def test_an_empty_row_keeps_its_place_and_a_header_can_be_named(tmp_path):
    corpus = workbook(tmp_path / "in.xlsx", ["March"], [], ["id", "body"], [1, "good"], [], [3, "bad"], [])
    with pytest.raises(ToolkitError, match="line 1 or line 3.*--header-line"):
        fields_in(corpus)
    assert [cells[1] for cells in values_in(extended(corpus, header_line=3))] == ["body", "good", "", "bad"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("good", "x" * (5 << 20), "a cell is over the limit"),
        ('r="A2"', 'r="ZZZ2"', "limits of a row"),
        ('<row r="2"', '<row r="2000000"', "more rows"),
        ("<sst ", "<!DOCTYPE sst><sst ", "document type"),
        ("<v>1</v>", "<v>9</v>", "cannot be read as xlsx"),
        ("</sheetData>", "", "cannot be read as xlsx"),
    ],
    ids=range(6),
)
def test_a_damaged_or_oversized_sheet_is_refused(tmp_path, old, new, message):
    with pytest.raises(ToolkitError, match=message):
        fields_in(rewrite(workbook(tmp_path / "in.xlsx", ["text"], ["good"]), (old, new)))
