"""A spreadsheet's way through the commands: label, sample, check, evaluate, train."""

import csv
import json

import openpyxl

from tests.conftest import cli
from tests.lessons import examples
from toolkit import Labeler, Source, Task, train_bundle


def test_from_a_csv_through_a_checked_workbook_to_a_trained_bundle(mlm, bundle, tmp_path):
    rows = list({row["text"]: row for row in examples(150)}.values())
    with (tmp_path / "in.csv").open("w", encoding="utf-16", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["Id", "Review"], *enumerate(row["text"] for row in rows)])
    assert cli("label", "in.csv", "--bundle", bundle, "--encoding", "utf-16", cwd=tmp_path).returncode == 0
    assert cli("sample", "in.labeled.csv", "-n", 30, "-o", "check.xlsx", cwd=tmp_path).returncode == 0

    book = openpyxl.load_workbook(tmp_path / "check.xlsx")
    header, *lines = book.active.iter_rows()
    label = [cell.value for cell in header].index("label")
    assert [cell.value for cell in header[:4]] == ["Review", "label", "pred_likely", "Id"]
    (choices,) = book.active.data_validations.dataValidation
    assert lines[0][label].coordinate in choices.sqref
    assert "every row" in choices.prompt
    for line in lines[:20]:
        line[label].value = rows[int(line[3].value)]["label"].title()
    book.save(tmp_path / "check.xlsx")

    stored, again = (
        json.loads(cli("evaluate", "check.xlsx", "--json", *model, cwd=tmp_path).stdout)
        for model in ([], ["--bundle", bundle])
    )
    assert 0 < stored["accuracy"] == again["accuracy"] < 1
    task = Task(model=mlm, labels=["negative", "positive"])
    training = train_bundle(task, Source(tmp_path / "check.xlsx"), tmp_path / "tuned", steps=2)
    assert training.examples == 20
    assert Labeler.from_bundle(training.bundle).labels == ["negative", "positive"]
