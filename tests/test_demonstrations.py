import json
import shutil
from collections import Counter

import numpy as np
import pytest
from msgspec import structs
from numpy.testing import assert_allclose

from tests import oracle, tiny
from tests.conftest import cli, texts, write_corpus
from tests.oracle import scores, softmax
from toolkit import Demonstrations, Labeler, Task, ToolkitError, export
from toolkit.scoring import neighbours

WORDS = {"negative": "terrible", "positive": "great"}
POOL = texts(20, seed=1, longest=5)
ROWS = texts(6, seed=2, longest=5)


def gold(line):
    return list(WORDS)[(line - 1) % 2]


@pytest.fixture
def make_task(checkpoint, tmp_path):
    def make(family="roberta", pool=POOL, words=WORDS, max_tokens=None, **settings):
        path = write_corpus(tmp_path / "pool.jsonl", [{"text": t, "label": gold(n)} for n, t in enumerate(pool, 1)])
        shown = Demonstrations(str(path), encoder=checkpoint("bert"), **settings)
        return Task(
            model=checkpoint(family),
            template="{text} It was {label}.",
            labels=words,
            calibration="none",
            max_tokens=max_tokens,
            demonstrations=shown,
        )

    return make


def run(task, rows, **options):
    return list(Labeler.from_task(task, show_demonstrations=True, **options).label(rows))


def ranked(checkpoint, text, label):
    """The lines of a label's examples, nearest first."""
    query, lines = oracle.embedding(checkpoint("bert"), text), range(label + 1, len(POOL) + 1, 2)
    return sorted(lines, key=lambda line: -oracle.embedding(checkpoint("bert"), POOL[line - 1]) @ query)


@pytest.mark.parametrize("words", [WORDS, {"negative": "bad sports", "positive": "great"}])
@pytest.mark.parametrize("family", ["roberta", "gpt2", "llama"])
@pytest.mark.parametrize("settings", [{"sets": 3}, {"select": "nearest", "per_class": 2}, {"select": "fixed"}])
def test_scores_are_plain_torchs_on_the_examples_shown(make_task, family, words, settings):
    task = make_task(family, POOL[:6], words, **settings)
    for text, found in zip(ROWS[:3], run(task, ROWS[:3]), strict=True):
        logits = []
        for lines in found.demonstrations:
            shown = [f"{POOL[line - 1]} It was {words[gold(line)]}." for line in lines]
            if family == "roberta":
                prompt, score = "</s>".join([f"{text} It was _.", *shown]), oracle.phrase_score
            else:
                prompt, score = "\n\n".join([*shown, f"{text} It was"]), oracle.continuation_score
            logits.append([score(task.model, prompt, " " + word) for word in words.values()])
        assert_allclose(scores([found])[0], softmax(np.mean(logits, axis=0)), rtol=2e-3, atol=2e-8)


def test_nearest_takes_each_labels_closest_by_cosine(make_task, checkpoint):
    for text, found in zip(ROWS, run(make_task(select="nearest"), ROWS), strict=True):
        assert found.demonstrations == [[ranked(checkpoint, text, label)[0] for label in (0, 1)]]


def test_sampling_is_even_over_the_nearer_half(make_task, checkpoint):
    for text, found in zip(ROWS, run(make_task(sets=64), ROWS), strict=True):
        for label in (0, 1):
            drawn = Counter(lines[label] for lines in found.demonstrations)
            assert set(drawn) == set(ranked(checkpoint, text, label)[:5])
            assert max(drawn.values()) < 26


@pytest.mark.parametrize("select", ["sample", "nearest", "random", "fixed"])
def test_a_row_never_gets_itself_and_its_place_does_not_matter(make_task, select):
    task, rows = make_task("gpt2", POOL[:8], select=select), [POOL[0].upper(), *POOL[1:8]]
    found = run(task, rows)
    for line, prediction in enumerate(found, 1):
        assert all(lines and line not in lines for lines in prediction.demonstrations)
    assert run(task, rows[::-1], threads=3) == found[::-1]
    assert run(task, rows[3:4]) == found[3:4]


def test_a_label_with_too_few_examples_gives_those_that_it_has(make_task):
    (found,) = run(make_task(pool=POOL[:4], select="nearest", per_class=5), ROWS[:1])
    assert sorted(found.demonstrations[0]) == [1, 2, 3, 4]


@pytest.mark.parametrize(("family", "kept"), [("roberta", [1]), ("gpt2", [4])])
def test_demonstrations_give_way_before_the_query(make_task, family, kept):
    task = make_task(family, ["good", "bad", "okay", "good bad"], max_tokens=40, select="fixed")
    short, long, too_long = run(task, ["good good", "good " * 27 + "good", "good " * 99])
    assert [p.demonstrations for p in (short, long, too_long)] == [[[1, 2, 3, 4]], [kept], [[]]]
    bare = Task(model=task.model, template=task.template, labels=WORDS, calibration="none", max_tokens=40)
    assert too_long.scores == next(Labeler.from_task(bare).label(["good " * 99])).scores


def test_default_settings_keep_the_answers(make_task):
    task, rows = make_task(sets=2), texts(800, longest=8)
    assert Labeler.from_task(task).fit(rows).precision == "int8"
    assert (
        np.mean([a.label == b.label for a, b in zip(run(task, rows), run(task, rows, exact=True), strict=True)])
        >= 0.995
    )


def test_a_bundle_holds_the_examples_the_encoder_and_the_index(make_task, tmp_path, monkeypatch):
    task = make_task(pool=texts(600, seed=3), select="nearest")
    exact = [p.demonstrations for p in run(task, ROWS)]
    monkeypatch.setattr(neighbours, "HNSW_FROM", 100)
    bundle = export(task, tmp_path / "bundle")
    assert len(list(bundle.rglob("*.hnsw"))) == 2
    (tmp_path / "pool.jsonl").unlink()
    rows = "".join(json.dumps({"text": text}) + "\n" for text in ROWS)
    printed = cli("label", "-", "--bundle", bundle, "--show-demonstrations", input=rows).stdout
    assert [json.loads(line)["pred_demonstrations"] for line in printed.splitlines()] == exact
    monkeypatch.setattr(neighbours, "has_hnswlib", lambda: False)
    assert [p.demonstrations for p in Labeler.from_bundle(bundle, show_demonstrations=True).label(ROWS)] == exact
    shutil.copy(bundle / "task.json", bundle / "demonstrations" / "0.hnsw")
    with pytest.raises(ToolkitError, match="0.hnsw is damaged"):
        Labeler.from_bundle(bundle)


def test_a_loaded_index_keeps_its_ef_and_finds_the_nearest(tmp_path):
    chance = np.random.default_rng(0)
    vectors, queries = (neighbours.rounded(chance.normal(size=(count, 32))) for count in (3000, 100))
    neighbours.write_hnsw(vectors, tmp_path / "index")
    exact = neighbours.Exact(vectors).nearest(queries, 10)
    products = queries.astype(int) @ vectors.astype(int).T
    assert (np.take_along_axis(products, exact, 1) == -np.sort(-products)[:, :10]).all()
    found = neighbours.Hnsw(tmp_path / "index", 32, neighbours.EF).nearest(queries, 10)
    assert np.mean([len(set(a) & set(b)) for a, b in zip(found, exact, strict=True)]) >= 9.5
    with pytest.raises(ToolkitError, match="could not be written"):
        neighbours.write_hnsw(vectors[:5], tmp_path / "gone" / "index")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ('{"text": "a", "label": "positiv"}', "line 1: 'positiv' is no label.*Did you mean 'positive'"),
        ('{"text": "a", "label": "Positive"}', "no example of 'negative'"),
        ('{"text": "b", "label": "negative"}\n{"body": "a", "label": "positive"}', "line 2: there is no field 'text'"),
        ('{"text": "a"}', "line 1: there is no field 'label'"),
        ("text,label", "line 1: the line is not valid JSON"),
    ],
)
def test_faulty_examples_are_refused(make_task, tmp_path, lines, message):
    task = make_task()
    (tmp_path / "pool.jsonl").write_text(lines)
    with pytest.raises(ToolkitError, match=message):
        Labeler.from_task(task)


@pytest.mark.parametrize("family", ["roberta", "gpt2"])
def test_short_of_room_the_nearest_stay_and_no_label_always_loses(make_task, family, caplog):
    pool, rows = (
        ["good", "bad", "okay", "great", "sports", "slow"],
        ["good " * count + word for word in tiny.WORDS.split() for count in (3, 6)],
    )
    nearest = run(make_task(family, pool, select="nearest"), rows)
    tight = run(make_task(family, pool, max_tokens=19, select="nearest", per_class=3), rows)
    assert "only some of them" in caplog.text
    shown = [p.demonstrations[0] for p in tight]
    assert all(set(lines) <= set(best.demonstrations[0]) for lines, best in zip(shown, nearest, strict=True))
    assert {gold(lines[0]) for lines in shown if len(lines) == 1} == set(WORDS)
    with pytest.raises(ToolkitError, match="6 demonstrations take about"):
        run(make_task(family, pool, max_tokens=19, select="fixed"), rows)


def test_calibration_keeps_the_fixed_examples_and_a_word_its_one_space(make_task, tmp_path):
    words = {"negative": " terrible", "positive": " great"}
    task = make_task("gpt2", POOL[:2], words, select="fixed")
    task = structs.replace(task, calibration=None, demonstrations=Demonstrations(tmp_path / "pool.jsonl", "fixed"))

    def plain(text):
        prompt = f"{POOL[0]} It was terrible.\n\n{POOL[1]} It was great.\n\n{text} It was"
        return np.array([oracle.continuation_score(task.model, prompt, word) for word in words.values()])

    bias = np.logaddexp.reduce([plain(text) for text in ("N/A", "[MASK]")] + [plain("")])
    assert_allclose(scores(run(task, ROWS[:1]))[0], softmax(plain(ROWS[0]) - bias), atol=1e-3)
