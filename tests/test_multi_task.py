"""Several tasks in one run, and `--ask`, on tiny models that stand in for the default ones."""

from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.special import expit
from typer.testing import CliRunner

from tests import oracle, tiny
from tests.conftest import TOPICS, read_output, texts, write_corpus
from tests.interruptions import set_shard_tokens, stopping_after
from toolkit import Labeler, MultiTaskLabeler, Task, ToolkitError, UsageError, train_bundle
from toolkit.backends import engine
from toolkit.cli import app
from toolkit.pipeline import executors
from toolkit.scoring import adaptive
from toolkit.scoring.tiers import Audit, AuditedRow, AuditState, Plan
from toolkit.task.questions import as_statement

ROWS = texts(260, longest=8)
STATEMENT = "It was {not} good."
TASKS = {
    "topic": Task(labels=TOPICS),
    "mood": Task(labels=["great", "terrible"]),
    "kind": Task(labels=["film", "order"]),
}

pytestmark = pytest.mark.usefixtures("default_stand_ins")


@pytest.fixture
def corpus(tmp_path):
    return write_corpus(tmp_path / "in.jsonl", [*ROWS, {"id": "no text"}])


def label(*arguments):
    return CliRunner().invoke(app, ["label", *map(str, arguments)])


def own_runs(corpus, labelers):
    """Return the rows that each labeler's own run gives, joined."""
    joined = read_output(corpus)
    for name, labeler in labelers.items():
        labeler.label_file(corpus, corpus.with_name(f"{name}.jsonl"), prefix=name)
        joined = [row | own for row, own in zip(joined, read_output(corpus.with_name(f"{name}.jsonl")), strict=True)]
    return joined


def test_each_tasks_columns_are_those_of_its_own_run(bundle, corpus, tmp_path, monkeypatch):
    examples = [{"text": text, "label": TOPICS[len(text) % 3]} for text in ROWS]
    train_bundle(examples=examples, method="linear", output=tmp_path / "linear")
    tasks = {"linear": tmp_path / "linear", "cloze": bundle, "topic": TASKS["topic"], "mood": TASKS["mood"]}
    alone = {
        name: Labeler.from_task(task, threads=2) if isinstance(task, Task) else Labeler.from_bundle(task, threads=2)
        for name, task in tasks.items()
    }
    together = MultiTaskLabeler.from_tasks(tasks, threads=2)
    summary = together.label_file(corpus, tmp_path / "threads.jsonl")
    assert read_output(tmp_path / "threads.jsonl") == own_runs(corpus, alone)
    assert summary.has_errors
    assert str(summary).count("\nlabels ") == 4

    monkeypatch.setattr(executors, "PROCESSES_FROM_BYTES", 0)
    assert "2 processes" in str(together.label_file(corpus, tmp_path / "processes.jsonl"))
    assert (tmp_path / "processes.jsonl").read_bytes() == (tmp_path / "threads.jsonl").read_bytes()


def test_tasks_load_a_model_once_and_share_each_rows_pass_through_an_encoder(corpus, tmp_path, monkeypatch):
    work = Counter()
    load, run = engine.Engine.__init__, engine.OnnxBackend.run

    def counted_load(self, *arguments, **options):
        work["loads"] += 1
        load(self, *arguments, **options)

    def counted_run(self, sequences, *arguments, model="main", precision, **options):
        work[model, precision] += len(sequences)
        return run(self, sequences, *arguments, model=model, precision=precision, **options)

    monkeypatch.setattr(engine.Engine, "__init__", counted_load)
    monkeypatch.setattr(engine.OnnxBackend, "run", counted_run)
    monkeypatch.setattr(adaptive, "_SAMPLE_ROWS", (40, 120))  # The samples differ, and most rows are in none.
    monkeypatch.setattr("toolkit.pipeline.predictor.largest_sample", lambda method: method.scorer.sample_rows)
    MultiTaskLabeler.from_tasks(TASKS, exact=True).label_file(corpus)
    assert work["loads"] == 2
    assert len(set(ROWS)) <= work["encoder", "fp32"] <= 1.3 * len(ROWS)


def test_a_run_resumes_as_one(corpus, tmp_path, monkeypatch):
    set_shard_tokens(monkeypatch, 1500)
    monkeypatch.setattr("toolkit.pipeline.run._LEAST_BLOCK_BYTES", 1)
    labeler = MultiTaskLabeler.from_tasks({"topic": TASKS["topic"]}, ask={"good": STATEMENT})
    labeler.label_file(corpus, tmp_path / "whole.jsonl")
    with stopping_after(20):
        labeler.label_file(corpus, tmp_path / "resumed.jsonl")

    with pytest.raises(ToolkitError, match="the list of tasks changed since"):
        labeler.labelers["topic"].label_file(corpus, tmp_path / "resumed.jsonl", prefix="topic")
    changed = MultiTaskLabeler.from_tasks({"topic": TASKS["topic"]}, ask={"good": "It was bad."})
    with pytest.raises(ToolkitError, match="the task of good changed since"):
        changed.label_file(corpus, tmp_path / "resumed.jsonl")
    assert 0 < labeler.label_file(corpus, tmp_path / "resumed.jsonl").tasks["good"].resumed_at < len(ROWS)
    assert (tmp_path / "resumed.jsonl").read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


def test_a_plan_that_changes_stops_every_tasks_audit_at_that_row():
    plan = Plan([0.0], "int8", 0.1)
    failing = [AuditedRow(at, str(at), 1.0) for at in range(0, 40, 4)]
    passing = [AuditedRow(at, str(at), 0.0) for at in range(40)]
    alone, changed_after = AuditState(plan).review(failing, 0.005)
    states, after = executors._review([AuditState(plan)] * 2, [passing, failing], [0.005] * 2)
    assert (after, states[1]) == (changed_after, alone)
    assert (states[0].plan, states[0].total) == (plan, Audit(changed_after, 0))


def test_ask_gives_booleans_with_the_probability_of_entailment(nli, corpus, tmp_path):
    result = label(corpus, "--ask", f"good={STATEMENT}", "--model", nli, "--exact", "-o", tmp_path / "out.parquet")
    assert result.exit_code == 3
    table = pq.read_table(tmp_path / "out.parquet")
    assert table.schema.field("good_label").type == "bool"
    for row in table.to_pylist()[:5]:
        logits = dict(zip(tiny.NLI, oracle.class_logits(nli, row["text"], STATEMENT), strict=True))
        yes = expit(logits["entailment"] - logits["contradiction"])
        assert row["good_label"] is bool(yes > 0.5)
        assert row["good_score"] == pytest.approx(max(yes, 1 - yes), abs=1e-4)
    assert table["good_label"][-1].as_py() is None


@pytest.mark.parametrize(
    ("question", "statement"),
    [
        ("Does the customer ask for a refund?", "The customer ask for a refund."),
        ("is this spam", "This is spam."),
        ("Is this review about NASA?", "This review is about NASA."),
        ("Is the support agent polite?", "The support agent polite."),
        ("Can the user's card be used?", "The user's card can be used."),
        ("Will Smith is named.", "Will Smith is named."),
    ],
)
def test_a_question_becomes_a_statement(question, statement):
    assert as_statement(question) == statement


def test_the_command_names_each_task_after_its_file_or_folder(bundle, nli, mlm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_corpus(tmp_path / "in.jsonl", ROWS[:3])
    (tmp_path / "topic.toml").write_text(f'model = "{nli}"\nlabels = ["sports", "business"]')

    def prefixes(*arguments):
        assert label("in.jsonl", "--overwrite", *arguments).exit_code == 0
        return [name[:-6] for name in read_output(tmp_path / "in.labeled.jsonl")[0] if name.endswith("_label")]

    assert prefixes("--task", "topic.toml") == ["pred"]
    assert prefixes("--task", "topic.toml", "--bundle", bundle, "--ask", "ok=Is it good?") == [
        "topic",
        "sentiment",
        "ok",
    ]
    cloze = "--labels", "great,terrible", "--model", mlm, "--template", "{text} {label}"
    assert prefixes(*cloze, "--prefix", "mood", "--ask", "ok=Good.") == ["mood", "ok"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--ask", "It is good."], "does not begin with a name"),
        (["--ask", "a=Why was it late?"], "Write the statement that is true"),
        (["--ask", "a= "], "nothing to ask for 'a'"),
        (["--ask", "a=Good.", "--ask", "A=Bad."], "Two tasks are named 'a'"),
        (["--task", "one/a.toml", "--bundle", "two/a"], "Two tasks are named 'a'"),
        (["--task", "a.toml", "--task", "b.toml", "--prefix", "x"], "Leave out --prefix"),
        (["--task", "a.toml", "--task", "b.toml", "--labels", "x,y"], "cannot be combined with --labels"),
        (["--ask", "a=Good.", "--multi-label"], "--multi-label is not enough"),
        (["--ask", "a=Good.", "--no-chat"], "--no-chat is not enough"),
    ],
)
def test_wrong_combinations_are_refused(corpus, arguments, message):
    with pytest.raises(UsageError, match=message):
        raise label(corpus, *arguments).exception


def test_a_statement_needs_an_nli_model(mlm):
    with pytest.raises(UsageError, match="needs an NLI model"):
        MultiTaskLabeler.from_tasks(ask={"good": STATEMENT}, model=mlm)


def test_the_text_field_is_not_read_by_a_task_that_names_another(nli, tmp_path):
    rows = [{"title": title, "body": body} for title, body in zip(ROWS[:3], ROWS[3:6], strict=True)]
    corpus = write_corpus(tmp_path / "in.jsonl", rows)
    by_title = Task(model=nli, template="{title}{sep}It is {label}.", labels=TOPICS)
    labeler = MultiTaskLabeler.from_tasks({"topic": by_title}, ask={"good": STATEMENT}, model=nli)
    labeler.label_file(corpus, tmp_path / "out.jsonl", text_field="body")
    table = labeler.label_table(pa.Table.from_pylist(rows), text_field="body")
    for name, field in (("topic", "title"), ("good", "body")):
        expected = [answer.score for answer in labeler.labelers[name].label([row[field] for row in rows])]
        assert [row[f"{name}_score"] for row in read_output(tmp_path / "out.jsonl")] == pytest.approx(expected)
        assert table[f"{name}_score"].to_pylist() == pytest.approx(expected)


def test_checked_answers_to_a_statement_do_not_become_another_task(corpus, tmp_path):
    examples = write_corpus(tmp_path / "check.jsonl", [{"text": ROWS[at], "label": at < 2} for at in range(4)])
    with pytest.raises(UsageError, match="does not learn from --examples"):
        raise label(corpus, "--ask", "good=Good.", "--examples", examples).exception
