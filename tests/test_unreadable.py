"""Rows and label words of which the tokenizer reads nothing."""

import shutil

import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, normalizers

from tests import oracle, tiny
from tests.conftest import SENTIMENT, TOPICS, texts
from toolkit import Labeler, Task, ToolkitError
from toolkit.errors import printable

UNREADABLE = ["😍😍😍", "😡 😡", "ดีมาก", "แย่มาก!", "ดี " * 2000]
READABLE = ["great 😍", "!!!", "a", "ดี " * 2000 + "great"]
TASKS = {
    "classifier": ("bert", ("bad", "good"), {}),
    "entailment": ("deberta-v3", tiny.NLI, {"labels": TOPICS}),
    "cloze": ("bert", None, SENTIMENT),
    "touching": ("albert", None, SENTIMENT | {"template": "It was{text}great: {label}."}),
    "phrases": ("bert", None, {"labels": ["very odd", "great"]}),
}


def load(**settings):
    return Labeler.from_task(Task(**settings))


@pytest.mark.parametrize("kind", TASKS)
def test_a_row_of_unknown_tokens_is_an_error(checkpoint, kind):
    family, classes, settings = TASKS[kind]
    predictions = list(load(model=checkpoint(family, classes), **settings).label(UNREADABLE + READABLE))
    assert [prediction.label is None for prediction in predictions] == [True] * 5 + [False] * 4
    assert all("can read nothing" in prediction.error for prediction in predictions[:5])


def test_the_other_rows_keep_their_scores_in_both_tiers(checkpoint):
    model = checkpoint("bert", ("bad", "good"))
    rows = [*UNREADABLE[:4], *texts(300), "😍"]
    predictions = list(load(model=model).label(rows))
    assert [index for index, prediction in enumerate(predictions) if prediction.error] == [0, 1, 2, 3, 304]
    expected = [oracle.softmax(oracle.class_logits(model, text)) for text in rows[4:14]]
    np.testing.assert_allclose(oracle.scores(predictions[4:14]), expected, atol=0.05)


def test_a_byte_level_tokenizer_reads_everything(mlm):
    assert not any(prediction.error for prediction in load(model=mlm, **SENTIMENT).label(UNREADABLE[:4]))


def test_one_readable_field_is_enough(checkpoint):
    labeler = load(model=checkpoint("bert", ("bad", "good")), template="{title}{sep}{body}")
    rows = [{"title": "😍", "body": "great"}, {"title": "😍", "body": "😡"}, {"title": "", "body": "😡"}]
    assert [prediction.error is None for prediction in labeler.label(rows)] == [True, False, False]


def test_label_words_from_the_row_must_be_readable_and_are_not_its_text(nli):
    labeler = load(model=nli, labels={"first": "{a}", "second": "{b}"})
    rows = [("great", "good", "bad"), ("great", "good", "😡"), ("😍", "good", "bad")]
    predictions = labeler.label([dict(zip(("text", "a", "b"), row, strict=True)) for row in rows])
    assert [prediction.error is None for prediction in predictions] == [True, False, False]


@pytest.fixture(scope="module")
def uncased_nli(checkpoint, tmp_path_factory):
    """Its normaliser drops format characters and lowers the case, as BERT's does."""
    folder = shutil.copytree(checkpoint("bert", tiny.NLI), tmp_path_factory.mktemp("uncased") / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(Regex(r"\p{Cf}"), ""), normalizers.Lowercase()])
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


def test_a_row_that_normalises_to_nothing_is_an_error(uncased_nli):
    predictions = load(model=uncased_nli, labels=TOPICS).label(["\u200b", "\u200b \ufeff", "\u200bgreat"])
    assert [prediction.error is None for prediction in predictions] == [False, False, True]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["great", "😡"], "does not know"),
        (["great", "\u200b"], "does not know"),
        ({"good": ["great", "ดี"], "bad": "bad"}, "'ดี' of the label 'good'"),
        (["Sports", "sports"], "cannot tell them apart"),
        (["so good", "so_good"], "cannot tell them apart"),
        (["mood 😍", "mood 😡"], "cannot tell them apart"),
    ],
)
def test_labels_that_cannot_be_read_or_told_apart_are_refused(uncased_nli, labels, message):
    with pytest.raises(ToolkitError, match=message):
        load(model=uncased_nli, labels=labels)


def test_an_nli_label_may_hold_an_unknown_token_beside_its_words(uncased_nli):
    (prediction,) = load(model=uncased_nli, labels=["good 😍", "bad 😡"]).label(["great"])
    assert list(prediction.scores) == ["good 😍", "bad 😡"]


def test_printable_spells_out_control_characters():
    assert printable("\x1b[31ma\x9b\r\u202eb\udcff") == r"\x1b[31ma\x9b\r\u202eb\udcff"
    assert printable("two\nlines\tดี 👩\u200d💻") == "two\nlines\tดี 👩\u200d💻"
