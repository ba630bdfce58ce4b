import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.conftest import SENTIMENT, cli, read_output, texts, write_corpus
from tests.schoolroom import LABELS, corpus, passes  # noqa: F401
from toolkit import Labeler, Task, ToolkitError, UsageError, evaluate
from toolkit.backends.linear import PAIRS, ngram_ids
from toolkit.distillation import regression
from toolkit.tokens import Ragged

ROWS, OTHERS = corpus(3000), corpus(1000, seed=1)


@pytest.mark.usefixtures("passes")
@pytest.mark.parametrize(
    ("options", "least"), [({}, 0.9), ({"none_label": "other"}, 0.85), ({"multi_label": True}, 0.7)]
)
def test_a_student_alone_agrees_as_it_says(nli, tmp_path, options, least):
    teacher = Labeler.from_labels(LABELS, model=nli, **options)
    made = teacher.distill(ROWS, tmp_path / "student", rows=2500)
    student = Labeler.from_bundle(made.bundle)
    agreed = np.mean([a.label == b.label for a, b in zip(student.label(OTHERS), teacher.label(OTHERS), strict=True)])
    assert agreed >= least
    assert made.agreement.low - 0.02 <= agreed <= made.agreement.high + 0.02
    assert (student.labels, made.taught + made.agreement.rows) == (teacher.labels, 2500)
    stored = json.loads((made.bundle / "training/training.json").read_text())["settings"]
    assert stored["agreement"]["same"] == made.agreement.same
    assert f"{made.agreement.value:.1%}" in str(made)
    together = list(student.label(OTHERS))
    assert [next(student.label([row])) for row in OTHERS[:20]] == together[:20]


def test_the_folded_table_is_the_regression_that_torch_finds():
    random = np.random.default_rng(0)
    ids = [random.integers(0, 30, random.integers(1, 9)).tolist() for _ in range(150)]
    vectors, targets = random.normal(size=(30, 5)).astype(np.float32), random.dirichlet([0.5] * 3, 100)
    ngrams = ngram_ids(Ragged.from_lists(ids))
    features = regression.Features([ngrams], 30, lambda tokens: vectors[tokens])
    batch = regression.Batch(ngrams.take(np.arange(100)), targets, np.ones(100))
    table = features.fit(lambda: [batch], "single-label", steps=2000)

    pairs = [list(zip([None, *row], row, strict=False)) for row in ids]
    kept = [p for p in {p for row in pairs for p in row} if sum(row.count(p) for row in pairs[:100]) > 1]

    def weighed(rows, items):
        counts = torch.tensor([[row.count(item) for item in items] for row in rows]).double()
        return counts, torch.log1p(150 / (counts.sum(0) + 1))

    (tokens, rarity), (twos, pair_rarity) = weighed(ids, range(30)), weighed(pairs, kept)
    norms = (tokens @ rarity**2).sqrt()[:, None]
    alike = tokens * rarity / norms @ torch.nn.functional.normalize(torch.tensor(vectors - vectors.mean(0)).double())
    alike -= alike[:100].mean(0)
    inputs = torch.hstack([tokens * rarity / norms, twos * pair_rarity / 2 / norms, alike * 10 / alike[:100].norm()])
    layer = torch.nn.Linear(inputs.shape[1], 3).double()
    optimiser = torch.optim.LBFGS(layer.parameters(), max_iter=1000, line_search_fn="strong_wolfe")

    def loss():
        optimiser.zero_grad()
        total = torch.nn.functional.cross_entropy(layer(inputs[:100]), torch.tensor(targets), reduction="sum")
        (total := total + regression._PENALTY / 2 * layer.weight.square().sum()).backward()
        return total

    optimiser.step(loss)
    assert torch.tensor(table.logits(ngrams)).softmax(1).numpy() == pytest.approx(
        layer(inputs).softmax(1).detach().numpy(), abs=0.02
    )
    assert len(table.slots) == PAIRS + 30


def test_the_command_takes_a_stream_and_its_bundle_needs_no_torch(bundle, tmp_path):
    lines = write_corpus(tmp_path / "in.jsonl", texts(600)).read_text()
    result = cli("distill", "-", "--bundle", bundle, "--rows", 300, input=lines, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "")
    assert "agreement" in result.stderr
    again = cli("distill", "in.jsonl", "--bundle", bundle, cwd=tmp_path)
    assert again.returncode == 1
    assert "--overwrite" in again.stderr
    program = (
        "import sys, toolkit;"
        "toolkit.Labeler.from_bundle('student', device='cuda').label_file('in.jsonl');"
        "from toolkit.distillation import costs; costs._LINEAR_FIT = costs._LINEAR_ROW = 0;"
        f"own = toolkit.Labeler.from_bundle({str(bundle)!r}, agreement=0.6);"
        "assert own.label_file('in.jsonl', 'agreed.jsonl').certificate.student == 'linear';"
        "assert not {'torch', 'onnx', 'toolkit_export'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    rows = read_output(tmp_path / "in.labeled.jsonl")
    assert {row["pred_label"] for row in rows} <= {"negative", "positive"}
    own_answers = [{"text": row["text"], "label": row["pred_label"]} for row in rows]
    assert evaluate(own_answers, tmp_path / "student").figures["accuracy"].value == 1
    with pytest.raises(UsageError, match="a student already"):
        Labeler.from_bundle(tmp_path / "student", agreement=0.9)


@pytest.mark.parametrize("kind", ["range", "number", "pair", "chosen", "causal"])
def test_every_kind_of_task_can_be_distilled(checkpoint, mlm, tmp_path, kind):
    rows = [{"text": a, "other": b, "kind": "xy"[len(a) % 2]} for a, b in zip(texts(200), texts(200, 1), strict=True)]
    labels = SENTIMENT["labels"]
    task = {
        "range": lambda: Task(model=mlm, range=(0, 5), **SENTIMENT),
        "number": lambda: Task(model=checkpoint("bert", ("score",))),
        "pair": lambda: Task(
            model=mlm, template="{other}? {label}, {text}", labels=labels, prior=dict.fromkeys(labels, 2)
        ),
        "chosen": lambda: Task(
            model=mlm, template={"x": "{text} {label}", "y": "{other} {label}"}, template_by="kind", labels=labels
        ),
        "causal": lambda: Task(model=checkpoint("gpt2"), **SENTIMENT),
    }[kind]()
    teacher = Labeler.from_task(task)
    made = teacher.distill(rows, tmp_path / "student", rows=200)
    found, taught = (list(own.label(rows[40:])) for own in (Labeler.from_bundle(made.bundle), teacher))
    values = [[p.label if made.agreement is None else p.scores["positive"] for p in own] for own in (found, taught)]
    assert np.corrcoef(values)[0, 1] > 0.5


@pytest.mark.usefixtures("passes")
def test_a_transformer_can_be_the_student(nli, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("toolkit.train.options._RATE", 2e-5)  # The rate grows as a model narrows, and this one is tiny.
    teacher = Labeler.from_labels(LABELS[:2], model=nli)
    made = teacher.distill(corpus(2000, (1, 1)), tmp_path / "student", student=checkpoint("bert"))
    student = Labeler.from_bundle(made.bundle)
    assert (student.task.model, student.labels) == (checkpoint("bert"), LABELS[:2])
    unseen = corpus(500, (1, 1), seed=1)
    agreed = np.mean([a.label == b.label for a, b in zip(student.label(unseen), teacher.label(unseen), strict=True)])
    assert agreed >= 0.8
    assert made.agreement.low - 0.03 <= agreed <= made.agreement.high + 0.03


def test_too_few_rows_are_refused(bundle, tmp_path):
    with pytest.raises(ToolkitError, match="5 different rows"):
        Labeler.from_bundle(bundle).distill(texts(5), tmp_path / "student")
    assert not list(tmp_path.iterdir())
