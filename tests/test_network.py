"""The model in training computes what transformers does, and what the loop does to it."""

import numpy as np
import pytest
import torch

from tests import conftest, oracle, tiny
from tests.conftest import SENTIMENT
from tests.lessons import examples, network_of
from toolkit import Task, ToolkitError
from toolkit.examples.labelled import Labelled
from toolkit.reporting import no_progress
from toolkit.train import loop, losses
from toolkit.train.learner import Learner
from toolkit.train.logits import label_logits
from toolkit.train.options import Options, Recipe
from toolkit.train.vectors import softened, vectors_of

TEXTS = [text.strip() for text in conftest.TEXTS]
ROWS = [(text,) for text in TEXTS]
EXAMPLES = [Labelled(at, (row["text"],), row["label"]) for at, row in enumerate(examples(8))]
MASKED = [family for family in tiny.FAMILIES if family != "bart"]


def with_gradients(learner):
    wanted = np.ones((len(ROWS), len(learner.scorer.names)), bool)
    return label_logits(learner.network, learner.scorer, ROWS, wanted, np.random.default_rng(0)).detach().numpy()


@pytest.mark.parametrize("family", MASKED)
def test_a_masked_lm_with_learned_vectors_equals_its_saved_checkpoint(family, checkpoint, tmp_path):
    network, task = network_of(checkpoint(family)), softened(Task(**SENTIMENT), "", None)
    network.add_vectors(vectors_of(task, network.tokenizer))
    learner = Learner(network, task)
    plain = [oracle.cloze_logits(checkpoint(family), f"{t} It was _.", [[" terrible"], [" great"]]) for t in TEXTS]
    if "deberta" not in family and family not in ("albert", "xlm-roberta"):  # These read the stop as "▁." after a mask.
        assert learner.logits(ROWS) == pytest.approx(np.array(plain), abs=1e-4)

    loop.fit(network, Recipe(3, 4, 1e-3, 1e-2), learner.loss(EXAMPLES), len(EXAMPLES), 0, no_progress)
    network.save(tmp_path)
    names = [name for vector in vectors_of(task, network.tokenizer) for name in vector.names]
    prompt = "".join(names[:2]) + " _" + "".join(names[2:])
    expected = np.array([oracle.cloze_logits(str(tmp_path), t + prompt, [[" terrible"], [" great"]]) for t in TEXTS])
    assert np.abs(expected - plain).max() > 0.01
    assert learner.logits(ROWS) == pytest.approx(expected, abs=1e-4)
    assert with_gradients(learner) == pytest.approx(expected, abs=1e-4)
    again = network_of(tmp_path)
    again.add_vectors(vectors_of(task, again.tokenizer))
    assert torch.equal(again.vectors, network.vectors)
    assert (
        oracle.softmax(oracle.vocabulary_logits(str(tmp_path), "ok" + prompt))[oracle.token(str(tmp_path), names[0])]
        == 0
    )


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "albert", "deberta-v3", "modernbert", "bart"])
def test_an_nli_model_equals_transformers(family, checkpoint):
    folder = checkpoint(family, tiny.NLI)
    learner = Learner(network_of(folder), Task(labels=["good", "bad"]))
    expected = [[oracle.class_logits(folder, t, f"This example is {w}.")[0] for w in ("good", "bad")] for t in TEXTS]
    assert with_gradients(learner) == pytest.approx(np.array(expected), abs=1e-4)


def test_words_of_several_tokens_share_one_pass_with_the_longest_ones_masks(mlm):
    words = ["great", "unhelpfully slow"]
    learner = Learner(network_of(mlm), Task(template="{text} It was {label}.", labels=words))
    masks = learner.scorer.verbalizer.longest
    expected = [[oracle.phrase_score(mlm, f"{t} It was _.", f" {w}", "one-pass", masks) for w in words] for t in TEXTS]
    assert masks > 2
    assert with_gradients(learner) == pytest.approx(np.array(expected), abs=1e-4)


def test_losses_by_hand():
    logits, hard = torch.tensor([[1.0, 2.5, -torch.inf, 0.5]], requires_grad=True), torch.tensor([[1.0, 0, 0, 0]])
    assert losses.hinge(logits, hard).item() == pytest.approx(2.5 + 0.5)
    plain = losses.kl_divergence(logits, hard)
    assert plain.item() == pytest.approx(-np.log(np.e / np.exp([1, 2.5, 0.5]).sum()))
    smoothed = torch.nn.functional.kl_div(
        logits[0, [0, 1, 3]].log_softmax(0), torch.tensor([0.8, 0.1, 0.1]), reduction="sum"
    )
    assert losses.kl_divergence(logits, hard, smoothing=0.3).item() == pytest.approx(smoothed.item())
    plain.backward()
    assert logits.grad.isfinite().all()

    teacher, student = oracle.softmax(np.array([2.0, 0.0]) / 2), oracle.softmax(np.array([0.0, 1.0]) / 2)
    found = losses.kl_divergence(torch.tensor([[0.0, 1.0]]), torch.tensor(teacher[None]).float(), temperature=2)
    assert found.item() == pytest.approx(4 * (teacher * np.log(teacher / student)).sum(), abs=1e-6)
    assert losses.binary_cross_entropy(logits, hard).item() == pytest.approx(np.log1p(np.exp([-1, 2.5, 0.5])).sum())
    found = losses.structure(torch.tensor([[3.0, 4.0], [0, 0]]), torch.tensor([[0.0, 1.0], [0, 2]]))
    assert found.item() == pytest.approx(np.log1p(np.exp([5 - 0.3, -0.3, 0.3 - 1, 0.3 - 2])).sum())


def test_the_loop_takes_plain_adamw_steps_with_clipping(checkpoint):
    folder = checkpoint("roberta")
    learner = Learner(network := network_of(folder), Task(**SENTIMENT))
    recipe = Recipe(3, len(EXAMPLES), 1e-3, warmup=0, weight_decay=0, frozen=0)
    loop.fit(network, recipe, learner.loss(EXAMPLES), len(EXAMPLES), 0, no_progress)

    tokenizer, model = oracle.load.__wrapped__(folder, oracle.transformers.AutoModelForMaskedLM)
    inputs = tokenizer([f"{e.values[0]} It was <mask>." for e in EXAMPLES], padding=True, return_tensors="pt")
    words, optimiser = [oracle.token(folder, w) for w in (" terrible", " great")], torch.optim.Adam(model.parameters())
    for step in range(3):
        optimiser.param_groups[0]["lr"] = 1e-3 * (1 - step / 3)
        logits = model(**inputs).logits[inputs.input_ids == tokenizer.mask_token_id][:, words]
        torch.nn.functional.cross_entropy(logits, torch.arange(8) % 2).backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1) > 1
        optimiser.step()
        optimiser.zero_grad()
    expected = model(**inputs).logits[inputs.input_ids == tokenizer.mask_token_id][:, words]
    assert learner.logits([e.values for e in EXAMPLES]) == pytest.approx(expected.detach().numpy(), abs=1e-3)


def test_small_parts_of_a_batch_add_up_to_its_gradient(checkpoint):
    folder, gradients = checkpoint("roberta"), []
    for tokens in (10_000, 20):
        network = network_of(folder)
        network.batch_tokens = tokens
        network.set_trainable(True, 0)
        terms = list(Learner(network, Task(**SENTIMENT)).loss(EXAMPLES)(np.arange(8), np.random.default_rng(0)))
        sum(terms).backward()
        gradients.append((len(terms), network.model.get_input_embeddings().weight.grad))
    assert gradients[0][0] == 1 < gradients[1][0]
    assert torch.allclose(gradients[0][1], gradients[1][1], atol=1e-5)


def test_the_best_weights_on_dev_are_kept_and_the_later_of_equals(mlm):
    learner, seen, scores = Learner(network := network_of(mlm), Task(**SENTIMENT)), [], iter([0.9, 0.9, 0.5])

    def evaluate():
        seen.append(learner.logits(ROWS))
        return next(scores)

    assert loop.fit(network, Recipe(8, 4, 1e-3), learner.loss(EXAMPLES), 8, 0, no_progress, evaluate) == 0.9
    assert [np.allclose(learner.logits(ROWS), logits) for logits in seen] == [False, True, False]


def test_of_several_recipes_the_best_on_dev_is_kept(mlm):
    recipes, results = [Recipe(1, 1, 1e-9), Recipe(40, 8, 3e-3), Recipe(1, 2, 1e-9)], []
    for some in (recipes, recipes[1:2]):
        learner = Learner(network_of(mlm), Task(**SENTIMENT))
        results.append((learner.fit(EXAMPLES, EXAMPLES, some, 0, no_progress), learner.logits(ROWS).tolist()))
    assert results[0] == results[1]


def test_a_diverged_run_is_an_error(mlm):
    learner = Learner(network := network_of(mlm), Task(**SENTIMENT))
    with pytest.raises(ToolkitError, match="diverged.*--rate"):
        loop.fit(network, Recipe(5, 4, 1e30), learner.loss(EXAMPLES), 8, 0, no_progress)


def test_the_paper_preset_has_the_published_settings():
    paper = Options(preset="paper")
    grid = {(r.steps, r.batch, r.rate) for r in paper.recipes("finetune", 32, 1024)}
    assert grid == {(1000, batch, rate) for batch in (2, 4, 8) for rate in (1e-5, 2e-5, 5e-5)}
    assert len(Options(preset="paper", rate=1e-5, batch_size=8).recipes("finetune", 32, 1024)) == 1
    (soft,), (pattern,), (student,) = (paper.recipes(stage, 800, 768) for stage in ("soft", "pattern", "distill"))
    assert (soft.steps, soft.batch, soft.rate, soft.vector_rate, soft.checks[0]) == (500, 16, 0, 3e-3, 0)
    assert (pattern.steps, pattern.batch, pattern.unlabelled, student.steps, student.batch) == (1000, 4, 12, 5000, 16)


def test_by_default_the_embeddings_and_the_lower_half_stay_as_they_are(checkpoint):
    learner = Learner(network := network_of(checkpoint("roberta", num_hidden_layers=4)), Task(**SENTIMENT))
    before = network.snapshot(everything=True)
    loop.fit(network, Recipe(2, 4, 1e-3), learner.loss(EXAMPLES), 8, 0, no_progress)
    changed = [name for name, weight in network.snapshot(everything=True).items() if not weight.equal(before[name])]
    assert {name.split(".")[4] for name in changed if "lm_head" not in name} == {"2", "3"}
