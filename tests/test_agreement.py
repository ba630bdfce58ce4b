import csv
import gzip
import itertools
import logging
import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from tests import schoolroom
from tests.conftest import SENTIMENT, cli, read_output, texts, write_corpus
from tests.interruptions import finished_lines, finished_parts
from tests.schoolroom import LABELS, corpus, passes  # noqa: F401
from toolkit import Labeler, Task, ToolkitError, UsageError, export
from toolkit.corpus.output import write_part
from toolkit.distillation import active_learning, agreement, certify, costs, forecast
from toolkit.distillation.deferral import DeferralRule
from toolkit.pipeline import run
from toolkit.pipeline.checkpoint import Checkpoint
from toolkit.scoring.decisions import ABSENT
from toolkit.scoring.tiers import AuditState, Cascade

pytestmark = pytest.mark.usefixtures("passes")
ROWS = corpus(5000)


def labeler(nli, labels=LABELS, student="linear", **options):
    return Labeler.from_labels(labels, model=nli, student=student if "agreement" in options else None, **options)


def share_equal(found, expected):
    return np.mean([a == b for a, b in zip(found, expected, strict=True)])


def exact_labels(nli, rows, **options):
    return [p.label for p in labeler(nli, exact=True, **options).label(rows)]


def stop_after(monkeypatch, parts):
    monkeypatch.setattr("toolkit.distillation.cascade._WIDEST_WINDOW", 2)
    save = Checkpoint.save
    shards = itertools.count(1)

    def interrupted(self, state, only_if_due=False):
        save(self, state)
        if only_if_due and next(shards) == parts:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "save", interrupted)
    return pytest.raises(KeyboardInterrupt)


@pytest.mark.parametrize(
    "options", [{}, {"multi_label": True}, {"none_label": "other"}, {"min_score": 0.6}, {"labels": LABELS[:2]}], ids=str
)
def test_a_student_takes_rows_within_the_promise(nli, options):
    rows = ROWS[::-1]  # The promise has 95% confidence, so about one order in twenty may miss it.
    found = list(labeler(nli, agreement=0.95, **options).label(rows))
    assert share_equal([p.label for p in found], exact_labels(nli, rows, **options)) >= 0.95
    assert Counter(p.by for p in found).keys() == {"student", "int8", "fp32"}


def test_a_file_says_who_answered_and_no_pass_is_paid_twice(nli, passes, tmp_path):  # noqa: F811
    path = write_corpus(tmp_path / "in.jsonl", [*ROWS, "", *ROWS[:50]])
    summary = labeler(nli, agreement=0.95).label_file(path)
    fast = [tokens for precision, tokens in passes if precision == "int8"]
    assert len(fast) == len(set(fast)) < len(passes) < 0.3 * len(ROWS) * len(LABELS)
    rows, own = read_output(tmp_path / "in.labeled.jsonl"), summary.certificate
    assert [row["id"] for row in rows] == list(range(5051))
    assert "pred_by" not in rows[5000]
    assert [row["pred_scores"] for row in rows[-50:]] == [row["pred_scores"] for row in rows[:50]]
    assert Counter(row["pred_by"] for row in rows if "pred_by" in row) == summary.tally.tiers
    shortlisted = [row for row in rows if 0 < len(row["pred_scores"] or ()) < len(LABELS)]
    assert shortlisted
    assert all(row["pred_by"] != "student" and row["pred_label"] in row["pred_scores"] for row in shortlisted)
    assert (own.student, own.agreement, set(own.classes)) == ("linear", 0.95, set(LABELS))
    assert sum(share.rows for share in own.classes.values()) == own.measured.rows
    interval = stats.binomtest(own.measured.same, own.measured.rows).proportion_ci()
    assert (own.measured.low, own.measured.high) == pytest.approx(tuple(interval))
    assert all(word in str(summary) for word in ("95% of labels equal fp32's", "measured", "saved", "by label"))
    assert sorted(item.name for item in tmp_path.iterdir()) == ["in.jsonl", "in.labeled.jsonl"]


def test_the_output_depends_on_neither_threads_nor_format(nli, tmp_path):
    path = write_corpus(tmp_path / "in.jsonl", ROWS)
    for threads in (1, 3):
        labeler(nli, agreement=0.95, threads=threads).label_file(path, tmp_path / f"{threads}.jsonl")
    assert (tmp_path / "1.jsonl").read_bytes() == (tmp_path / "3.jsonl").read_bytes()
    (tmp_path / "in.csv").write_text("text\n" + "\n".join(ROWS))
    labeler(nli, agreement=0.95).label_file(tmp_path / "in.csv")
    with (tmp_path / "in.labeled.csv").open(encoding="utf-8-sig") as file:
        table = [(row["pred_label"], row["pred_by"]) for row in csv.DictReader(file)]
    assert table == [(row["pred_label"], row["pred_by"]) for row in read_output(tmp_path / "1.jsonl")]


def test_a_sorted_corpus_with_a_rare_class_keeps_that_class(nli):
    rows = corpus(8000, (1, 1, 0.01))
    options = {"labels": LABELS[:3]}
    expected, rows = zip(*sorted(zip(exact_labels(nli, rows, **options), rows, strict=True)), strict=True)
    found = [p.label for p in labeler(nli, agreement=0.9, **options).label(rows)]
    assert share_equal(found, expected) >= 0.9
    rare = [own for own, right in zip(found, expected, strict=True) if right == LABELS[2]]
    assert 20 < len(rare) < 400
    assert rare.count(LABELS[2]) >= 0.9 * len(rare)


def test_a_rare_label_among_sparse_ones_is_known_to_be_rare(nli, monkeypatch):
    rules, fit_deferral_rule = [], active_learning.fit_deferral_rule
    monkeypatch.setattr(
        active_learning,
        "fit_deferral_rule",
        lambda *arguments: rules.append(fit_deferral_rule(*arguments)) or rules[-1],
    )
    rows, options = corpus(4000, (1, 0, 0, 6, 6, 6)), {"labels": LABELS[:2], "multi_label": True}
    list(labeler(nli, agreement=0.95, **options).label(rows))
    share = np.mean([LABELS[0] in own for own in exact_labels(nli, rows, **options)])
    assert share < 0.1
    assert rules[-1].shares[0] == pytest.approx(share, abs=0.04)


@pytest.mark.parametrize(
    ("options", "least", "most"),
    [({"labels": LABELS[:2], "agreement": 0.95}, 0.01, 0.4), ({"multi_label": True, "agreement": 0.99}, 0.005, 0.006)],
    ids=["most rows go to the student", "shortlists save the work"],
)
def test_the_audit_allows_for_the_share_of_rows_that_it_sees(nli, monkeypatch, options, least, most):
    allowances = set()
    monkeypatch.setattr(
        AuditState, "review", lambda state, _, error_budget: allowances.add(error_budget) or (state, None)
    )
    assert "student" in {p.by for p in labeler(nli, **options).label(corpus(8000))}
    assert least <= allowances.pop() <= most


def test_a_student_never_gives_a_class_that_it_has_hardly_seen(nli):
    decision = labeler(nli, LABELS[:3]).predictor.method.decision
    rule = DeferralRule(1.0, [0.5, 0.497, 0.003, 0.0], [True, True, False, False], None, 0.3)
    student_logits = np.array([[9.0, 8, 0], [0, 0, 9], [9, 0, 5], [9, 8.5, 0]])
    assert rule.defers(decision, student_logits).tolist() == [False, True, True, True]


@pytest.mark.parametrize("error_budget", [0.05, 0.01, 0.001])
def test_a_cascade_at_the_allowance_passes_no_more_often_than_the_risk(error_budget):
    for errors in (0, 1, 5, 40):
        size = int(forecast.sample_for(errors, error_budget, 0.05))
        assert forecast.passes(errors, size, error_budget, 0.05)
        assert not forecast.passes(errors, size - 1, error_budget, 0.05)
        assert not forecast.passes(errors + 1, size, error_budget, 0.05)
        assert stats.hypergeom.cdf(errors, 4 * size, int(4 * size * error_budget) + 1, size) <= 0.05


def test_an_overconfident_student_is_caught_by_its_test(nli, monkeypatch):
    monkeypatch.setattr(
        DeferralRule,
        "error_probabilities",
        lambda self, decision, student_logits: np.zeros((len(student_logits), len(LABELS) + 1)),
    )
    monkeypatch.setattr(
        agreement.ActiveLearningPool, "teacher_logits", lambda self, rows: np.roll(self.records["logits"][rows], 1, 1)
    )
    found = list(labeler(nli, agreement=0.95).label(ROWS))
    assert "student" not in {p.by for p in found}
    assert share_equal([p.label for p in found], exact_labels(nli, ROWS)) >= 0.99


def test_where_teaching_left_wrong_answers_a_second_test_does_without_them(nli, monkeypatch):
    known, grown, grow = active_learning.ActiveLearningPool.known, [], certify.CertificationSample.grow

    def spoilt(self, shortlisted=True):
        records = self.records.copy()
        records["logits"] = np.roll(records["logits"], shortlisted, axis=1)
        with monkeypatch.context() as patch:
            patch.setattr(self, "records", records)
            return known(self, shortlisted)

    monkeypatch.setattr(active_learning.ActiveLearningPool, "known", spoilt)
    monkeypatch.setattr(certify.CertificationSample, "grow", lambda self, size: grown.append(self) or grow(self, size))
    found = list(labeler(nli, agreement=0.95).label(ROWS))
    assert grown == [grown[0]] * 2
    assert np.mean([p.by == "student" for p in found]) > 0.3
    assert share_equal([p.label for p in found], exact_labels(nli, ROWS)) >= 0.95


def test_with_many_labels_shortlists_learn_from_the_taught_rows_too(nli, passes, monkeypatch):  # noqa: F811
    listed, fit_deferral_rule = [], active_learning.fit_deferral_rule
    monkeypatch.setattr(active_learning, "_MANY_LABELS", len(LABELS))
    monkeypatch.setattr(
        active_learning,
        "fit_deferral_rule",
        lambda *arguments: listed.append(arguments[2]) or fit_deferral_rule(*arguments),
    )
    monkeypatch.setattr(agreement, "_DEFERRED_PER_QUERY", 1)  # or else so easy a corpus gets no second round
    found = [p.label for p in labeler(nli, agreement=0.98).label(ROWS)]
    assert len(passes) < 0.3 * len(ROWS) * len(LABELS)
    assert listed[0] is None
    assert (listed[-1].teacher == ABSENT).any()
    assert share_equal(found, exact_labels(nli, ROWS)) >= 0.98


def test_a_sample_grows_uniformly_and_keeps_its_rows():
    population, counts = SimpleNamespace(size=40, usable=1.0), np.zeros(40)
    for seed in range(2000):
        sample = certify.CertificationSample(None, population, 7, np.random.default_rng(seed))
        first = sample._positions
        sample.grow(17)
        assert (len(first), len(sample._positions), np.isin(first, sample._positions).all()) == (10, 20, True)
        counts[sample._positions] += 1
    assert stats.chisquare(counts).pvalue > 0.01


@pytest.mark.parametrize(("rows", "target", "tiers"), [(100, 0.99, {"fp32"}), (3000, 0.99, {"int8", "fp32"})])
def test_where_no_student_pays_none_is_used(nli, monkeypatch, tmp_path, rows, target, tiers):
    monkeypatch.setattr(costs, "_weights", lambda export: 1e4)
    summary = labeler(nli, agreement=target).label_file(write_corpus(tmp_path / "in.jsonl", ROWS[:rows]))
    assert summary.tally.tiers.keys() == tiers
    assert "none: too few rows" in str(summary)
    assert (summary.certificate.measured is None) == (tiers == {"fp32"})


def test_a_resumed_run_keeps_its_student(nli, monkeypatch, tmp_path):
    path, own = write_corpus(tmp_path / "in.jsonl", corpus(12_000)), labeler(nli, agreement=0.95)
    whole = own.label_file(path, tmp_path / "whole.jsonl")
    with stop_after(monkeypatch, 1):
        own.label_file(path)
    for other in ({"agreement": 0.9}, {}):
        with pytest.raises(ToolkitError, match="--agreement setting.* changed"):
            labeler(nli, **other).label_file(path)
    monkeypatch.setattr(agreement.Certifier, "run", None)
    resumed = own.label_file(path)
    assert (tmp_path / "in.labeled.jsonl").read_bytes() == (tmp_path / "whole.jsonl").read_bytes()
    assert 0 < resumed.resumed_at < 12_000
    assert resumed.certificate.measured == whole.certificate.measured


def test_a_lost_student_is_taught_again_and_tested_on_other_rows(nli, monkeypatch, tmp_path):
    rows, drawn, draw = corpus(12_000), [], certify.CertificationSample.__init__
    monkeypatch.setattr(
        certify.CertificationSample, "__init__", lambda self, *a: (draw(self, *a), drawn.append(self._positions))[0]
    )
    path, own = write_corpus(tmp_path / "in.jsonl", rows), labeler(nli, agreement=0.95)
    with stop_after(monkeypatch, 1):
        own.label_file(path)
    shutil.rmtree(tmp_path / "in.labeled.jsonl.parts/student-0")
    own.label_file(path)
    assert len(np.intersect1d(*drawn)) < 30
    found = [row["pred_label"] for row in read_output(tmp_path / "in.labeled.jsonl")]
    assert share_equal(found, exact_labels(nli, rows)) >= 0.95


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.gz"])
def test_adding_the_option_keeps_the_finished_rows(nli, monkeypatch, tmp_path, name):
    path, unpack = write_corpus(tmp_path / "in.jsonl", ROWS), gzip.decompress if name.endswith("gz") else bytes
    with stop_after(monkeypatch, 2):
        labeler(nli).label_file(path, tmp_path / name)
    finished = finished_lines(tmp_path / name)
    summary = labeler(nli, agreement=0.95).label_file(path, tmp_path / name)
    assert unpack((tmp_path / name).read_bytes()).startswith(finished)
    assert (summary.resumed_at, summary.tally.rows) == (finished.count(b"\n"), len(ROWS))
    assert summary.tally.tiers["student"] > 1000


def test_finished_rows_count_in_the_certificate(nli, monkeypatch, tmp_path):
    path = write_corpus(tmp_path / "in.jsonl", ROWS)
    with stop_after(monkeypatch, 4):
        labeler(nli).label_file(path)
    for part in finished_parts(tmp_path / "in.labeled.jsonl"):
        lines = part.read().replace(b'"pred_label":"', b'"pred_label":"not ')
        part.path.unlink()
        write_part(part.path.parent, part.rows, lines, compress=False)
    with pytest.raises(ToolkitError, match="finished rows could not be shown"):
        labeler(nli, agreement=0.95).label_file(path)
    assert labeler(nli).label_file(path).resumed_at


def test_finished_rows_are_kept_where_only_the_fast_tier_fails_its_test(nli, monkeypatch, tmp_path):
    path, resolve = write_corpus(tmp_path / "in.jsonl", ROWS), Cascade.resolve
    with stop_after(monkeypatch, 2):
        labeler(nli).label_file(path)

    def spoiled(self, *arguments):
        records = resolve(self, *arguments)
        records["logits"] = np.roll(records["logits"], self.plan.precision != "fp32", axis=1)
        return records

    monkeypatch.setattr(Cascade, "resolve", spoiled)
    monkeypatch.setattr(costs, "_weights", lambda export: 1e4)
    summary = labeler(nli, agreement=0.95).label_file(path)
    rows = read_output(tmp_path / "in.labeled.jsonl")
    assert summary.resumed_at > 0.05 * len(ROWS)
    assert {row["pred_by"] for row in rows[summary.resumed_at :]} == {"fp32"}
    assert (summary.plan.reason, summary.certificate.measured.value) == ("int8 did not pass its test", 1)
    assert share_equal([row["pred_label"] for row in rows], exact_labels(nli, ROWS)) >= 0.99


def test_an_earlier_runs_certificate_is_not_taken_for_rows_made_without_it(nli, monkeypatch, tmp_path):
    path = write_corpus(tmp_path / "in.jsonl", ROWS)
    for options in ({"agreement": 0.9999}, {}):
        with stop_after(monkeypatch, 1):
            labeler(nli, **options).label_file(path, restart=True)
    with pytest.raises(ToolkitError, match="finished rows could not be shown"):
        labeler(nli, agreement=0.9999).label_file(path)


@pytest.mark.parametrize("rows", [ROWS[:4000] + [""] * 8000, ROWS[:300] * 40], ids=["empty", "repeated"])
def test_empty_and_repeated_rows_do_not_spoil_the_test(nli, tmp_path, rows, recwarn):
    summary = labeler(nli, agreement=0.95).label_file(write_corpus(tmp_path / "in.jsonl", rows))
    assert summary.plan.precision == "int8"
    assert summary.certificate.student == "linear"
    assert not [warning for warning in recwarn if warning.category is RuntimeWarning]


def test_a_transformer_is_tried_beside_the_linear_student(nli, checkpoint, monkeypatch, tmp_path):
    risks, test = [], forecast.passes
    monkeypatch.setattr(agreement, "passes", lambda *a: (risks.append(a[-1]), test(*a))[1])
    monkeypatch.setattr(agreement, "_CLOSE", 100)
    monkeypatch.setattr(costs.Costs, "linear_row", 0.6)
    monkeypatch.setattr("toolkit.train.options._RATE", 2e-5)
    own = labeler(nli, LABELS[:2], checkpoint("bert"), agreement=0.8)
    rows = corpus(9000, (1, 1))
    path = write_corpus(tmp_path / "in.jsonl", rows)
    with stop_after(monkeypatch, 1):
        own.label_file(path)
    summary = own.label_file(path)
    assert summary.certificate.student == checkpoint("bert")
    assert len(risks) == 2
    assert sum(risks) <= 0.05
    found = [row["pred_label"] for row in read_output(tmp_path / "in.labeled.jsonl")]
    assert share_equal(found, exact_labels(nli, rows, labels=LABELS[:2])) >= 0.8


def test_a_long_run_mentions_the_option_once(nli, monkeypatch, tmp_path, caplog):
    path = write_corpus(tmp_path / "in.jsonl", ROWS)
    with caplog.at_level(logging.INFO, "toolkit"):
        labeler(nli).label_file(path)
        assert "--agreement" not in caplog.text
        monkeypatch.setattr(run, "_LONG_RUN_SECONDS", 0)
        monkeypatch.setattr(run, "_SECONDS_TO_JUDGE", 0)
        for options in ({}, {"exact": True}, {"agreement": 0.9}):
            labeler(nli, **options).label_file(path, overwrite=True)
    assert caplog.text.count("With `--agreement") == 1


def test_what_cannot_be_certified_is_refused(nli, mlm, bundle):
    with pytest.raises(UsageError, match="distill"):
        next(labeler(nli, agreement=0.9).label(iter(ROWS)))
    with pytest.raises(UsageError, match="gives numbers"):
        Labeler.from_task(Task(model=mlm, range=(0, 5), **SENTIMENT), agreement=0.9)
    for options, words in [
        (["--agreement", 0.9], "toolkit distill"),
        (["--agreement", 98], "such as 0.98"),
        (["--agreement", 0.9, "--exact"], "one of the two"),
        (["--student", "linear"], "goes with --agreement"),
    ]:
        result = cli("label", "-", "--bundle", bundle, *options, input='{"text": "ok"}\n')
        assert (result.returncode, result.stdout) == (2, "")
        assert words in result.stderr


def test_a_field_named_pred_by_is_in_the_way_only_under_an_agreement(nli, tmp_path):
    path = write_corpus(tmp_path / "in.jsonl", [{"text": "ok", "pred_by": "me"}])
    with pytest.raises(ToolkitError, match="'pred_by' exists"):
        labeler(nli, agreement=0.9).label_file(path)
    assert labeler(nli).label_file(path).tally.rows == 1


@pytest.mark.parametrize("rows", [[], ["", " "], ["the same"] * 3000, [""] * 2990 + texts(10)], ids=len)
def test_odd_corpora_are_labelled_all_the_same(nli, tmp_path, rows):
    summary = labeler(nli, agreement=0.9).label_file(write_corpus(tmp_path / "in.jsonl", rows))
    found = [row["pred_label"] for row in read_output(tmp_path / "in.labeled.jsonl")]
    assert (found, summary.certificate.student) == (exact_labels(nli, rows), None)


def test_a_bundle_without_token_vectors_still_teaches(nli, tmp_path, monkeypatch):
    monkeypatch.setattr("toolkit.backends.engine.VECTORS_GRAPH", "absent.onnx")
    folder = export(Task(model=nli, labels=schoolroom.LABELS), tmp_path / "bundle")
    assert "student" in {p.by for p in Labeler.from_bundle(folder, agreement=0.95).label(ROWS)}


@pytest.mark.parametrize("options", [{"none_label": "other"}, {"multi_label": True}], ids=str)
def test_a_student_answers_no_row_that_the_tokenizer_cannot_read(nli, options):
    unreadable = [chr(0x1F600 + number) * (1 + number % 5) for number in range(40)]
    found = list(labeler(nli, agreement=0.9, **options).label([*ROWS, *unreadable]))
    assert any(prediction.by == "student" for prediction in found)
    assert [prediction.error is not None for prediction in found] == [False] * len(ROWS) + [True] * 40
