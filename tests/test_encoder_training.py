"""`toolkit train` on a sentence encoder: the head, contrastive tuning, and the choice between them."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from typer.testing import CliRunner

from tests import oracle
from tests.conftest import texts, write_corpus
from tests.lessons import accuracy, examples, labelled, network_of
from toolkit import Labeler, Task, ToolkitError, export, train_bundle
from toolkit.api import encoder_training, selection, training
from toolkit.cli import app
from toolkit.reporting import no_progress
from toolkit.scoring import similarity
from toolkit.scoring.embedding import Embedder, normalise
from toolkit.tokens import Ragged, Sequences
from toolkit.train import contrastive, splits
from toolkit.train.options import Options
from toolkit.train.top_layers import TopLayers
from toolkit_export.cache import cached_export
from toolkit_export.sentence import SentenceSettings, read_sentence_settings, write_sentence_settings

NAMES = ["negative", "positive"]
FEW, UNSEEN = examples(12), examples(30, seed=5)


@pytest.fixture(scope="module")
def encoder(checkpoint, tmp_path_factory):
    folder = Path(shutil.copytree(checkpoint("bert"), tmp_path_factory.mktemp("encoder") / "model"))
    write_sentence_settings(folder, SentenceSettings(prompt="This ", max_tokens=64), 32)
    return str(folder)


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("default_stand_ins")
def test_examples_alone_give_the_head_that_labelling_would_fit(caplog):
    caplog.set_level("INFO", "toolkit")
    corpus = write_corpus(Path("corpus.jsonl"), texts(40, longest=6))
    write_corpus(Path("few.jsonl"), FEW)
    arguments = ["train", "--examples", "few.jsonl", "--unlabeled", "corpus.jsonl"]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    assert "with the frozen encoder" in caplog.text
    assert "adaptive: tuning was not tried" in caplog.text
    export(Task(labels=NAMES), "exported", corpus=corpus, examples="few.jsonl")
    assert labelled("bundle", UNSEEN) == labelled("exported", UNSEEN)
    assert sorted(path.name for path in Path("bundle", "training").iterdir()) == ["training.json"]
    with pytest.raises(ToolkitError, match="trained bundle, and --overwrite"):
        train_bundle(examples=FEW)


def test_an_encoder_as_the_model_is_tuned_and_labels_alone(encoder):
    run = train_bundle(Task(model=encoder), examples(40), steps=60, rate=5e-3, batch_size=8, threads=1)
    assert (run.selection.method, run.steps) == ("contrastive", 60)
    assert not Path("bundle", "encoder").exists()
    predictions = labelled("bundle", UNSEEN)
    assert accuracy(predictions, UNSEEN) >= 0.9

    checkpoint = Path("bundle", "training", "checkpoint")
    rows = list({row["text"]: row for row in examples(40)}.values())
    by_label = [
        [f"This is about {name}.", name, *(row["text"] for row in rows if row["label"] == name)] for name in NAMES
    ]
    sums = [oracle.sentence_vectors(str(checkpoint), [f"This {text}" for text in own]).sum(axis=0) for own in by_label]
    unseen = oracle.sentence_vectors(str(checkpoint), [f"This {row['text']}" for row in UNSEEN])
    leads = np.diff(unseen @ normalise(np.array(sums)).T)[:, 0]
    unrelated = oracle.sentence_vectors(str(checkpoint), [f"This {text}" for text in similarity._UNRELATED_TEXTS])
    scale = similarity.LOGIT_RANGE / (1 - (unrelated @ unrelated.T)[np.triu_indices(len(unrelated), 1)].mean())
    assert_allclose(oracle.scores(predictions)[:, 1], 1 / (1 + np.exp(-scale * leads)), atol=1e-3)
    assert read_sentence_settings(checkpoint) == read_sentence_settings(Path(encoder))
    before, after = (network_of(folder, encoder=True).model.state_dict() for folder in (encoder, checkpoint))
    changed = [name for name in before if "pooler" not in name and not torch.equal(before[name], after[name])]
    assert {name[:15] for name in changed} == {"encoder.layer.1"}


@pytest.mark.parametrize("tuned_mistakes", [2, 24])
def test_the_tuned_encoder_is_kept_only_if_it_does_better(nli, encoder, monkeypatch, tuned_mistakes):
    mistakes = iter([25, tuned_mistakes])
    right_answers = encoder_training._Trainer.right_answers

    def scripted(trainer, assets, held_out):
        assert not assets.training_rows & {encoder_training.fingerprint(example.values) for example in held_out}
        return np.arange(len(right_answers(trainer, assets, held_out))) >= next(mistakes)

    monkeypatch.setattr(encoder_training._Trainer, "right_answers", scripted)
    monkeypatch.setattr(encoder_training, "could_show_gain", lambda *_: True)
    if tuned_mistakes > 2:  # The export plays no part in this case.
        monkeypatch.setattr(encoder_training._Trainer, "tuned", lambda trainer, _: trainer.assets)
    rows = [row | {"text": f"{row['text']} {number}"} for number, row in enumerate(examples(130))]
    run = train_bundle(Task(model=nli, encoder=encoder), rows, threads=1)
    is_tuned = tuned_mistakes == 2
    assert run.selection.method == ("contrastive" if is_tuned else "adaptive")
    assert run.selection.accuracy["contrastive"].same == 26 - tuned_mistakes
    assert Path("bundle", "training", "checkpoint").exists() == is_tuned
    assert len(json.loads(Path("bundle", "head.json").read_text())["checked"]["answers"]) == 130
    if is_tuned:
        expected = labelled("bundle", UNSEEN)
        Path("bundle", "encoder", "weights-fp32.bin").write_bytes(b"")
        assert labelled(export("bundle"), UNSEEN) == expected
    assert [path.name for path in Path().iterdir()] == ["bundle"]


def test_dev_examples_are_measured_on_and_not_learned_from(nli, encoder):
    run = train_bundle(Task(model=nli, encoder=encoder, labels=NAMES), examples(60), shots=4)
    assets = Labeler.from_bundle("bundle").predictor.assets
    assert (run.examples, run.dev_examples) == (8, 8)
    assert (len(assets.head.checked.answers), len(assets.training_rows)) == (8, 16)
    assert run.dev_score == run.selection.accuracy["adaptive"].value


def test_a_lead_must_exceed_its_standard_error():
    baseline = np.arange(100) < 70
    assert selection.is_better(np.arange(100) < 73, baseline)
    assert not selection.is_better(np.roll(np.arange(100) < 73, 10), baseline)
    assert not selection.is_better(baseline, baseline)
    assert selection.could_show_gain(6, 10)
    assert not selection.could_show_gain(5, 100)
    assert not selection.could_show_gain(100, 5)


@pytest.mark.parametrize(
    ("keys", "settings", "method"),
    [
        ({}, {"shots": 4, "seed": 1}, "auto"),
        ({"multi_label": True}, {}, "auto"),
        ({"template": "{text}{sep}It is {label}."}, {}, "finetune"),
        ({"range": (0, 1)}, {}, "finetune"),
        ({}, {"steps": 5}, "finetune"),
        ({}, {"preset": "paper"}, "finetune"),
        ({}, {"demonstrations": True}, "finetune"),
        ({"encoder": "some/encoder"}, {"rate": 1e-4}, "contrastive"),
    ],
)
def test_what_only_tuning_can_follow_is_tuned(keys, settings, method):
    assert training._with_method(Options(method="auto", **settings), Task(labels=NAMES, **keys), None).method == method


def test_options_that_would_have_no_effect_are_refused(encoder, mlm):
    for task, options, message in [
        (Task(), {"method": "adaptive", "steps": 3}, "--steps does not apply"),
        (Task(), {"steps": 3}, "Give it --labels"),
        (Task(), {"unlabeled_rows": 50}, "sample of --unlabeled"),
        (Task(encoder=encoder), {"preset": "paper"}, "--preset paper does not apply"),
        (Task(encoder=encoder), {"demonstrations": True}, "--demonstrations goes with"),
        (Task(encoder=encoder, labels=NAMES), {"method": "finetune"}, "tunes no `encoder`"),
        (Task(model=encoder), {"unlabeled": texts(40)}, "--unlabeled needs the adaptive method's head"),
        (Task(model=mlm), {"method": "contrastive"}, "needs a sentence encoder"),
        (Task(labels=["negative", "neutral"]), {}, "'positive' is no label"),
    ]:
        with pytest.raises(ToolkitError, match=message):
            train_bundle(task, FEW, **options)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("family", ["bert", "distilbert", "deberta-v3", "modernbert", "albert"])
def test_top_layers_give_the_whole_models_vectors_after_a_change(checkpoint, family):
    network = network_of(checkpoint(family), encoder=True)
    rows = texts(6)
    ids = network.checkpoint.tokenizer(rows)["input_ids"]
    ragged = Ragged.from_lists(ids)
    layers = TopLayers(network, Sequences(ragged, ragged.lengths, np.zeros((6, 1), int)), 0.5, no_progress)
    assert_allclose(layers.first_vectors, oracle.sentence_vectors(checkpoint(family), rows), atol=1e-5)
    network.set_trainable(True, 0.5)
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, network.parameters()):
            weight += 0.05 * torch.randn_like(weight)
        alone = [network.model(input_ids=torch.tensor([ids[index]]))[0][0].mean(0) for index in (4, 0, 3)]
        expected = torch.nn.functional.normalize(torch.stack(alone))
        assert_allclose(layers.vectors(np.array([4, 0, 3])), expected, atol=1e-5)


def test_training_embeds_what_labelling_does(encoder):
    rows = texts(5, longest=8)
    sequences = Embedder(cached_export(encoder)).render(rows).sequences
    found = TopLayers(network_of(encoder, encoder=True), sequences, 0.5, no_progress).first_vectors
    assert_allclose(found, oracle.sentence_vectors(encoder, [f"This {row}" for row in rows]), atol=1e-5)


def test_the_loss_against_a_plain_computation():
    torch.manual_seed(0)
    bank, vectors = torch.nn.functional.normalize(torch.randn(2, 7, 5), dim=2)
    labels = [0, 0, 0, 1, 1, 2, 2]
    expected = 0
    for index, label in enumerate(labels):
        sums = [sum(bank[at] for at in range(7) if labels[at] == own and at != index) for own in range(3)]
        logits = torch.stack([10 * vectors[index] @ total / total.norm() for total in sums])
        target = torch.full((3,), 0.1 / 3).index_add(0, torch.tensor([label]), torch.tensor([0.9]))
        expected += (target * (target.log() - logits.log_softmax(0))).sum()
    targets = torch.eye(4)[labels]
    assert contrastive.prototype_loss(vectors, torch.arange(7), bank, targets, 10).item() == pytest.approx(
        expected.item(), rel=1e-4
    )


def test_every_fifth_example_of_each_class_is_set_aside():
    classes = [[name] for name in "a" * 21 + "b" * 9 + "c" * 4]
    drawn = splits.every_nth(range(len(classes)), classes, 5, seed=1)
    assert Counter(classes[index][0] for index in drawn) == {"a": 4, "b": 1}
