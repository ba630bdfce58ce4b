"""What a notebook shows: results as HTML, progress, and the example notebook itself."""

import ast
import json
import sys
from html.parser import HTMLParser

import pytest

import toolkit
from tests.conftest import TEXTS, write_corpus
from tests.manual import ROOT
from toolkit import Labeler, Task, reporting

MARKUP = "<script>alert(1)</script> & <b>"


class Cell(HTMLParser):
    def __init__(self, result):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(result._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, text):
        self.text += text


def test_results_show_as_tables_and_text_stays_text(mlm, tmp_path):
    task = Task(model=mlm, template="{text} It was {label}.", labels={MARKUP: "terrible", f"not {MARKUP}": "great"})
    labeler = Labeler.from_task(task, threads=1)
    rows = [{"text": f"{text} {MARKUP}", "label": MARKUP} for text in TEXTS]
    results = [
        labeler.label(rows),
        next(labeler.label(rows)),
        labeler.label_file(write_corpus(tmp_path / "<b>.jsonl", rows)),
        toolkit.evaluate(rows, labeler),
        toolkit.diagnose(rows, task, vary=["position"], threads=1),
    ]
    for cell in map(Cell, results):
        assert MARKUP in cell.text
        assert "table" in cell.tags and not {"script", "b", "html", "body"} & set(cell.tags)
    assert "svg" in cell.tags


def test_showing_predictions_uses_none_up(bundle):
    labeler = Labeler.from_bundle(bundle, threads=1)
    rows = ["", *(f"row {number}" for number in range(24))]
    predictions = labeler.label(iter(rows))
    for text in (Cell(predictions).text, Cell(predictions).text):
        assert "holds no text" in text and "row 18" in text and "row 19" not in text
    assert list(predictions) == list(labeler.label(rows))


def test_only_long_calls_in_a_notebook_draw_a_bar(bundle, monkeypatch, capsys):
    labeler = Labeler.from_bundle(bundle, threads=1)
    monkeypatch.setattr(reporting, "_QUIET_SECONDS", 0)
    list(labeler.label(TEXTS))
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    list(labeler.label(TEXTS, progress=False))
    assert capsys.readouterr().err == ""
    list(labeler.label(TEXTS))
    assert "4/4 rows" in capsys.readouterr().err
    monkeypatch.setattr(reporting, "_QUIET_SECONDS", 3600)
    list(labeler.label(TEXTS))
    assert capsys.readouterr().err == ""


@pytest.mark.usefixtures("default_stand_ins")
def test_the_tutorial_runs(tmp_path, monkeypatch):
    notebook = json.loads((ROOT / "examples/tutorial.ipynb").read_text(encoding="utf-8"))
    with (ROOT / "examples/requests.jsonl").open("rb") as corpus:
        (tmp_path / "requests.jsonl").write_bytes(b"".join(corpus.readlines()[:40]))
    monkeypatch.chdir(tmp_path)
    names = {}
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            *statements, last = ast.parse("".join(cell["source"])).body
            exec(compile(ast.Module(statements, []), cell["id"], "exec"), names)
            shown = eval(ast.unparse(last), names)
            assert getattr(shown, "_repr_html_", shown.__repr__)()
    assert set(names["labelled"]["pred_label"]) <= set(names["labels"])
