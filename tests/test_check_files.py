"""Check files as people fill them in and spreadsheets save them."""

import csv
import json
import random

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import stats
from typer.testing import CliRunner

from tests.conftest import read_output, write_corpus
from tests.predictions import as_cells, noisy, row
from toolkit import ToolkitError, UsageError, evaluate, sample
from toolkit.cli import app
from toolkit.task.answers import NONE_OF_THESE


@pytest.fixture
def checked(tmp_path):
    """A filled check file of 60 rows, out of 1,250."""
    rows = [fields | {"truth": fields["label"], "label": None} for fields in noisy(1250)]
    drawn = read_output(sample(write_corpus(tmp_path / "out.jsonl", rows), 60).output)
    return [fields | {"label": fields["truth"]} for fields in drawn]


def accuracy_of(rows, **options):
    estimate = evaluate(rows, **options).figures["accuracy"]
    return estimate.value, estimate.low, estimate.high


def write_table(path, rows, delimiter=","):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=delimiter).writerows([list(rows[0]), *(fields.values() for fields in rows)])
    return path


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


SAVED = {
    "upper case": lambda fields: {key.upper(): value for key, value in fields.items()},
    "titles": lambda fields: {key.replace("_", " ").title(): value for key, value in fields.items()},
    "columns reversed": lambda fields: dict(reversed(fields.items())),
    "decimal commas": lambda fields: fields | {"pred_score": fields["pred_score"].replace(".", ",")},
    "percent": lambda fields: fields | {"pred_score": f"{float(fields['pred_score']):.0%}"},
    "points read as thousands": lambda fields: fields | {"pred_score": "87.040.942"},
    "thousands": lambda fields: fields | {"sample_corpus_rows": "1.250"},
    "narrow spaces": lambda fields: fields | {"sample_corpus_rows": "1\u202f250"},
    "floats": lambda fields: fields | {"sample_stratum": fields["sample_stratum"] + ",00"},
    "pandas": lambda fields: fields | {"pred_scores": str(json.loads(fields["pred_scores"]))},
    "no order, as in 0.3.0": lambda fields: {key: value for key, value in fields.items() if key != "sample_order"},
}


@pytest.mark.parametrize("how", SAVED)
def test_a_saved_and_sorted_table_gives_the_same_figures(how, checked, tmp_path):
    rows = [SAVED[how](fields) for fields in sorted(as_cells(checked), key=lambda fields: fields["pred_score"])]
    found = json.loads(run("evaluate", write_table(tmp_path / "check.csv", rows, ";"), "--json"))
    expected = evaluate(checked).to_dict()
    assert found["corpus_rows"] == 1250
    assert found["intervals"]["accuracy"] == pytest.approx(expected["intervals"]["accuracy"])
    assert found["calibration_error"] == pytest.approx(expected["calibration_error"])


def test_labels_that_a_spreadsheet_turned_into_truth_values():
    rows = [row("WAHR", {"true": 0.9, "false": 0.1}, pred_label="WAHR"), row(0, {"true": 0.6, "false": 0.4})]
    assert evaluate(rows).confusion.counts == [[1, 0], [1, 0]]


def test_predictions_under_another_prefix_are_not_replaced_by_a_default_task(tmp_path):
    corpus = write_corpus(tmp_path / "in.jsonl", [{"label": "a", "mood_label": "a", "mood_score": 0.9}])
    with pytest.raises(UsageError, match="add --prefix mood"):
        run("evaluate", corpus)


def test_a_row_that_no_label_fits_is_a_mistake():
    rows = [row("a", {"a": 0.9, "b": 0.1})] * 3 + [row("None of these", {"a": 0.7, "b": 0.3})]
    result = evaluate(rows)
    assert (result.accuracy, result.classes["a"].figures["precision"].value) == (0.75, 0.75)
    assert (result.confusion.gold[-1], result.confusion.counts[-1]) == (NONE_OF_THESE, [1, 0])
    assert result.confidence.reached.min_score == 0.8
    assert evaluate([row(NONE_OF_THESE, {"a": 0.2, "b": 0.1, "other": 0.8})]).accuracy == 1


def test_skipped_rows_widen_the_intervals_however_the_file_is_sorted(checked):
    too_long = [at % 5 == 1 for at in range(60)]

    def filled(answer):
        return [fields | {"label": answer(fields)} if skip else fields for fields, skip in zip(checked, too_long)]  # noqa: B905

    skipped = filled(lambda _: "")
    _, low, high = found = accuracy_of(skipped)
    assert low == pytest.approx(accuracy_of(filled(lambda _: NONE_OF_THESE))[1])
    assert high == pytest.approx(accuracy_of(filled(lambda fields: fields["pred_label"]))[2])
    assert accuracy_of(sorted(skipped, key=lambda fields: not fields["label"])) == pytest.approx(found)
    assert accuracy_of(list(map(SAVED["no order, as in 0.3.0"], skipped))) == pytest.approx(found)

    result, worst = evaluate(skipped), evaluate(filled(lambda _: NONE_OF_THESE))
    assert (result.rows, result.skipped, result.left_out.no_gold) == (48, 12, 12)
    assert "12 rows were skipped" in str(result)
    assert result.confidence.curve[0].precision.low <= low + 0.01
    for name, part in result.classes.items():
        assert part.figures["precision"].low <= worst.classes[name].figures["precision"].low + 1e-12

    deleted = evaluate([fields for fields in skipped if fields["label"]])
    assert (deleted.skipped, deleted.accuracy) == (12, pytest.approx(result.accuracy))
    assert deleted.figures["accuracy"].low == pytest.approx(low, abs=0.03)


def test_rows_after_the_last_checked_one_are_not_skipped_even_if_shuffled(checked):
    rows = checked[:30] + [fields | {"label": ""} for fields in checked[30:]]
    random.Random(0).shuffle(rows)
    assert accuracy_of(rows) == pytest.approx(accuracy_of(checked[:30]))


@pytest.mark.parametrize(
    ("yes", "no"), [(True, None), ("true", ""), ("TRUE", "FALSE"), ("WAHR", "FALSCH"), ("1.0", "0")]
)
def test_marked_training_rows_are_left_out(yes, no, tmp_path):
    rows = [row("a", {"a": 0.9, "b": 0.1}, PRED_TRAINED_ON=yes)] * 6
    rows += [row(gold, {"a": 0.9, "b": 0.1}, PRED_TRAINED_ON=no) for gold in "abbb"]
    result = evaluate(rows)
    assert (result.accuracy, result.left_out.trained_on) == (0.25, 6)
    assert accuracy_of(rows)[1:] == pytest.approx(stats.binomtest(1, 4).proportion_ci())
    drawn = sample(write_corpus(tmp_path / "tuned.jsonl", rows), 10)
    assert (drawn.rows, drawn.trained_on, evaluate(drawn.output).corpus_rows) == (4, 6, 4)
    with pytest.raises(ToolkitError, match="trained on all 6 rows"):
        evaluate(rows[:6])
    with pytest.raises(ToolkitError, match="trained on all 6 rows"):
        sample(write_corpus(tmp_path / "all.jsonl", rows[:6]))


def test_the_suggested_minimum_score_names_the_worst_class():
    rows = [row("common", {"common": 0.9, "rare": 0.05, "faint": 0.05})] * 37
    rows += [row(gold, {"common": 0.05, "rare": 0.9, "faint": 0.05}) for gold in ("rare", "rare", "common")]
    rows += [row("common", {"common": 0.3, "rare": 0.3, "faint": 0.4})] * 5
    result = evaluate(rows)
    cut = result.confidence.reached
    assert (cut.precision.value, cut.worst_class.precision.value) == pytest.approx((0.975, 2 / 3))
    assert (cut.worst_class.label, cut.emptied_classes) == ("rare", ["faint"])
    assert "66.7%" in next(line for line in str(result).splitlines() if line.startswith("by the estimate"))


def test_the_drop_down_list_where_rows_have_scores_for_some_labels(tmp_path):
    tables = [{"a": 0.2, "b": 0.8}, {"a": 0.7, "c": 0.3}, {"b": 0.1, "d": 0.9}]
    drawn = sample(write_corpus(tmp_path / "out.jsonl", [row("", table) for table in tables]), 1, tmp_path / "c.xlsx")
    choices = openpyxl.load_workbook(drawn.output).worksheets[1]
    assert [cell.value for cell in choices["A"]] == ["a", "b", "c", "d", NONE_OF_THESE]
    assert evaluate([row("e", tables[0]), row("a", tables[1])]).accuracy == 0.5


@pytest.mark.parametrize("scores", [{"good": 0.9, "bad": 0.1}, None])
def test_class_numbers_in_a_labelled_file(scores, tmp_path):
    columns = {"label": [1, 1, 0], "pred_label": ["good"] * 3, "pred_scores": [scores and json.dumps(scores)] * 3}
    table = pa.table(columns)
    plain = write_table(tmp_path / "out.csv", table.to_pylist())
    with pytest.raises(ToolkitError, match="line 2: '1' is no label.*--class-names"):
        evaluate(plain)
    assert json.loads(run("evaluate", plain, "--class-names", "bad,good", "--json"))["accuracy"] == pytest.approx(2 / 3)

    features = {"info": {"features": {"label": {"names": ["bad", "good"], "_type": "ClassLabel"}}}}
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(features)}), tmp_path / "out.parquet")
    assert evaluate(tmp_path / "out.parquet").accuracy == pytest.approx(2 / 3)
    assert evaluate(sample(tmp_path / "out.parquet").output).accuracy == pytest.approx(2 / 3)


def test_control_characters_are_shown_as_text(tmp_path):
    name = "\x1b[31mred"
    corpus = write_corpus(tmp_path / "\x1b[2J.jsonl", [row(name, {name: 0.9, "[b]": 0.1}, **{name: name}), 7])
    for result in (evaluate(corpus, group_by=name, ignore=[name]), sample(corpus)):
        assert "\x1b" not in str(result)
        assert "\\x1b[31mred" in str(result)


def test_a_none_label_is_recognised_among_shortlisted_scores():
    rows = [row(NONE_OF_THESE, {"a": 0.2, "b": 0.1, "other": 0.8}), row("c", {"b": 0.3, "c": 0.9, "other": 0.1})]
    assert evaluate(rows).accuracy == 1


def test_a_check_sheet_has_the_text_then_the_answer_then_the_likely_labels(tmp_path):
    scores = {"a": 0.05, "=b": 0.6, "c": 0.1, "d": 0.25}
    labelled = write_corpus(tmp_path / "out.jsonl", [{"id": 7} | row(None, scores, text="long " * 90)])
    sheet = openpyxl.load_workbook(sample(labelled, 1, tmp_path / "check.xlsx").output).active
    assert [cell.value for cell in sheet[1][:4]] == ["text", "label", "pred_likely", "id"]
    assert [cell.value for cell in sheet[2][1:3]] == [None, "=b (60%)\nd (25%)\nc (10%)"]
    assert (sheet["B2"].number_format, sheet["C2"].data_type) == ("@", "s")
    assert sheet["A2"].alignment.wrap_text and sheet.column_dimensions["A"].width >= 80
    assert str(sheet.data_validations.dataValidation[0].sqref) == "B2"


def test_a_check_sheet_begins_with_both_texts_of_a_pair(tmp_path):
    pair = {"id": "x1", "premise": "A dog runs on the beach", "hypothesis": "An animal is outside"}
    labelled = write_corpus(tmp_path / "out.jsonl", [pair | {"pred_label": "yes", "pred_score": 0.9}])
    with sample(labelled, 1, tmp_path / "check.csv").output.open(encoding="utf-8-sig") as file:
        header, cells = csv.reader(file)
    assert (header[:5], cells[3]) == (["premise", "hypothesis", "label", "pred_likely", "id"], "yes")
