"""Label words of several tokens, with masked and causal models, against plain torch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests import oracle, tiny
from tests.conftest import TEXTS, texts
from tests.oracle import scores, softmax
from tests.sessions import label, watch
from toolkit import Labeler, Plan, Task, ToolkitError
from toolkit.api.bundles import load_task
from toolkit.config import RunConfig
from toolkit.distillation.cascade import score_shortlists
from toolkit.distillation.deferral import DeferralRule, can_shortlist
from toolkit.pipeline.predictor import Predictor
from toolkit.scoring.decisions import ABSENT
from toolkit.task.spec import OwnWords
from toolkit.task.template import row_key

MIXED = ["great", "unhelpfulness", "unhelpfully", "good sports", "good politics", "bad good okay"]
CLOZE = {"template": "{text} It was {label}.", "labels": MIXED}
CAUSAL = {"template": "Review: {text}\nIt was {label}.", "labels": MIXED}


def phrases(folder, text, **how):
    return np.array([oracle.phrase_score(folder, f"{text} It was _.", " " + word, **how) for word in MIXED])


def continuations(folder, prompt, words=MIXED):
    return np.array([oracle.continuation_score(folder, prompt, " " + word) for word in words])


def assert_same_logits(found, expected):
    """Long labels' probabilities are tiny, so compare the scores' logs where they have not been rounded away."""
    assert_allclose(scores(found), softmax(np.array(expected)), rtol=2e-3, atol=2e-8)


@pytest.mark.parametrize("family", ["roberta", "bert", "modernbert"])
@pytest.mark.parametrize("decoding", ["max-first", "left-to-right", "one-pass"])
def test_decoding_with_content_free_calibration(checkpoint, family, decoding):
    folder = checkpoint(family)
    bias = np.logaddexp(*(phrases(folder, text, decoding=decoding) for text in ("N/A", "")))
    found = label(TEXTS[:3], model=folder, decoding=decoding, **CLOZE)
    assert_same_logits(found, [phrases(folder, text, decoding=decoding) - bias for text in TEXTS[:3]])


def test_padding_every_candidate_to_the_longest(mlm):
    longest = max(len(oracle.masked(mlm)[0].tokenize(" " + word)) for word in MIXED)
    found = label(TEXTS[:2], model=mlm, masks="longest", calibration="none", **CLOZE)
    assert_same_logits(found, [phrases(mlm, text, masks=longest) for text in TEXTS[:2]])


def test_several_words_and_templates_are_averaged(mlm):
    templates = ["{text} It was {label}.", OwnWords("{label}: {text}", {"a": "bad okay"})]
    found = label(
        ["ok"],
        model=mlm,
        template=templates,
        labels={"a": ["good", "bad sports"], "b": "okay okay"},
        calibration="none",
    )
    first = [oracle.phrase_score(mlm, "ok It was _.", word) for word in (" good", " bad sports", " okay okay")]
    second = [oracle.phrase_score(mlm, "_: ok", word) for word in ("bad okay", "okay okay")]
    assert_same_logits(found, [(np.array([np.mean(first[:2]), first[2]]) + second) / 2])


def test_candidates_from_the_row_with_a_template_for_each_kind(mlm):
    task = {
        "template_by": "question",
        "template": {"cause": "{premise|trim_end}, because {label}.", "effect": "{premise|trim_end}, so {label}."},
        "labels": {"one": "{one|lower_first|trim_end}", "two": "{two|lower_first|trim_end}"},
    }
    rows = [
        {"premise": "It rained.", "one": "It was bad.", "two": "Good sports!", "question": kind}
        for kind in ("effect", "cause", "why")
    ]
    *found, unknown, empty = label([*rows, rows[0] | {"two": ""}], model=mlm, **task)
    prompts = ["It rained, so _.", "It rained, because _."]
    assert_same_logits(
        found, [[oracle.phrase_score(mlm, p, word) for word in (" it was bad", " good sports")] for p in prompts]
    )
    assert "no template for question 'why'" in unknown.error
    assert "word is empty" in empty.error


@pytest.mark.parametrize("labels", [["good", "bad"], MIXED])
@pytest.mark.parametrize("kind", ["mlm", "nli"])
def test_template_by_equals_a_task_for_each_template(request, kind, labels):
    model = request.getfixturevalue(kind)
    templates = {"a": "{text}{sep}It was {label}.", "b": "{label}: {text}{sep}okay"}
    rows = [{"text": text, "kind": "ba"[at % 3 % 2]} for at, text in enumerate(texts(7))]
    found = label(rows, model=model, template=templates, template_by="kind", labels=labels)
    assert found == [label([row], model=model, template=templates[row["kind"]], labels=labels)[0] for row in rows]


def test_candidates_share_passes_and_truncation_leaves_them_room(mlm, monkeypatch):
    batches = watch(monkeypatch)
    labeler = Labeler.from_task(
        Task(
            model=mlm,
            labels=["good sports", "bad politics", "okay"],
            calibration="none",
            max_tokens=30,
            long_text="truncate",
        )
    )
    batches.clear()
    assert next(labeler.label(["slow " * 99])).error is None
    assert sorted(ids.shape for _, ids in batches) == [(1, 29), (1, 30), (2, 30)]


@pytest.mark.parametrize("family", tiny.CAUSAL)
@pytest.mark.parametrize("words", [["great", "terrible"], MIXED])
def test_a_causal_model_with_an_instruction_and_contextual_calibration(checkpoint, family, words):
    folder = checkpoint(family)

    def plain(text):
        return continuations(folder, f"Say how it was.\n\nReview: {text}\nIt was", words)

    bias = np.logaddexp.reduce([plain(text) for text in ("N/A", "", "[MASK]")])
    found = label(TEXTS, model=folder, instruction="Say how it was.", **CAUSAL | {"labels": words})
    assert_same_logits(found, [plain(text) - bias for text in TEXTS])


def test_a_fixed_prefix_is_computed_once_and_all_labels_in_one_pass(checkpoint, monkeypatch):
    batches, folder = watch(monkeypatch), checkpoint("llama")
    template = "Review: good\nIt was great\n\n" * 8 + "Review: {text}\nIt was {label}"
    labeler = Labeler.from_task(
        Task(model=folder, template=template, labels=["okay", "good sports"], calibration="none")
    )
    batches.clear()
    found = list(labeler.label(["good", "bad"]))
    assert [ids.shape[0] for _, ids in batches] == [2]
    assert batches[0][1].shape[1] < 10
    prompts = [template.format(text=text, label="").rstrip() for text in ("good", "bad")]
    assert_same_logits(found, [continuations(folder, prompt, ["okay", "good sports"]) for prompt in prompts])


@pytest.mark.parametrize(("family", "task"), [("roberta", CLOZE), ("gpt2", CAUSAL), ("llama", CAUSAL)])
def test_default_settings_keep_the_answers_whatever_the_neighbours(checkpoint, family, task):
    rows, task = texts(1000, longest=10), Task(model=checkpoint(family), **task | {"labels": ["great", *MIXED[3:]]})
    default, exact = (Labeler.from_task(task, exact=exact) for exact in (False, True))
    plan = default.fit(rows)
    assert plan.precision == "int8"
    found = list(default.label(rows, plan=plan))
    assert np.mean([a.label == b.label for a, b in zip(found, exact.label(rows), strict=True)]) >= 0.995
    assert [next(default.label([row], plan=plan)) for row in rows[:20]] == found[:20]


@pytest.mark.parametrize(
    ("family", "task", "message"),
    [
        ("bert", {"labels": ["good", "好"]}, "does not know"),
        ("bert", {"labels": ["good", "bad"], "instruction": "Be good."}, "for causal models"),
        ("gpt2", {"labels": ["good", "bad"], "template": "It was {label}: {text}"}, "continues the text before"),
        ("gpt2", {"labels": ["good", "bad"], "decoding": "one-pass"}, "`decoding` does not apply"),
        ("bert", {"labels": {"a": "{x}", "b": "{y}"}, "calibration": "batch"}, "no bias to calibrate"),
    ],
)
def test_tasks_that_cannot_work(checkpoint, family, task, message):
    with pytest.raises(ToolkitError, match=message):
        label(TEXTS, model=checkpoint(family), **task)


def test_a_row_needs_only_the_fields_of_its_own_template(mlm):
    task = {"model": mlm, "labels": ["good", "bad"], "template": {"p": "{a} {label}", "q": "{b} {label}"}}
    first, second, neither = label(
        [{"k": "p", "a": "ok"}, {"k": "q", "b": "ok"}, {"k": "q", "a": "ok"}], template_by="k", **task
    )
    assert first == second
    assert "no field 'b'" in neither.error


def test_a_causal_model_runs_only_a_shortlists_branches_unless_the_prompt_is_long(checkpoint, monkeypatch):
    folder = checkpoint("gpt2")
    words = [f"{first} {second} okay" for first in tiny.WORDS.split()[:8] for second in tiny.WORDS.split()[:9]]
    task = Task(model=folder, template="It was {text}: {label}", labels=words, calibration="none")
    assets = load_task(task)
    rows = ["good", "slow " * 60]
    likely = np.tile(-np.arange(len(words), dtype=float), (len(rows), 1))
    rule = DeferralRule(1.0, [0.01] * (len(words) + 1), [], [0, 0, 0, 0, -50], 0.1)  # No list grows beyond two.
    with Predictor(RunConfig.of(assets, device="cpu"), assets).running() as predictor:
        assert can_shortlist(predictor.method)
        lengths, run = [], predictor.backend.run
        monkeypatch.setattr(
            predictor.backend,
            "run",
            lambda batch, *rest, **keys: lengths.extend(batch.input_ids.lengths) or run(batch, *rest, **keys),
        )
        cascade = predictor.cascade(Plan([0.0] * len(words)))
        cache = cascade.logit_cache({row_key((row,)): (row,) for row in rows})
        short, long = score_shortlists(cascade, cache, rule, likely, cache.everything)[0]["logits"]
    assert len(lengths) == 2
    assert lengths[0] < 15 < 200 < lengths[1]
    assert (short[2:] == ABSENT).all()
    assert_allclose(short[:2], continuations(folder, "It was good:", words[:2]), atol=1e-3)
    assert_allclose(long[-3:], continuations(folder, f"It was {rows[1]}:", words[-3:]), atol=1e-3)
