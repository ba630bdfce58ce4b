"""A corpus gets multilingual models when enough of it is not in English, and never for being terse."""

import json
from pathlib import Path

import pytest
from py3langid.langid import MODEL_FILE, LanguageIdentifier

from toolkit.scoring import languages
from toolkit.scoring.languages import detect_languages
from toolkit_export.hub import PINNED_REVISIONS

LINES = (Path(__file__).parents[1] / "examples" / "requests.jsonl").read_text(encoding="utf-8").splitlines()
ENGLISH = [json.loads(line)["text"] for line in LINES]
OTHERS = {
    "de": "Stelle den Wecker auf sieben Uhr.",
    "tr": "Yarın sabah için alarm kur",  # noqa: RUF001
    "zh": "明天的天气怎么样",
    "ru": "Почему с меня дважды списали деньги?",  # noqa: RUF001
}


@pytest.fixture(scope="module", autouse=True)
def _load_the_identifier_once():
    identifier = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LanguageIdentifier, "from_model_file", lambda *_, **__: identifier)
        yield


@pytest.mark.parametrize("words", [1, 2, 100])
def test_english_stays_english_however_short(words):
    found = detect_languages([" ".join(text.split()[-words:]) for text in ENGLISH])
    assert (found.encoder, found.nli_model) == (languages.ENGLISH_ENCODER, languages.DEFAULT_MODEL)
    assert found.shares["en"] > 0.95


@pytest.mark.parametrize("code", OTHERS)
def test_one_text_in_another_language_is_enough_for_a_corpus_of_one(code):
    found = detect_languages([OTHERS[code]])
    assert found.describe() == f"{code} 100%"
    assert (found.encoder, found.nli_model) == (languages.MULTILINGUAL_ENCODER, languages.MULTILINGUAL_NLI)


@pytest.mark.parametrize(("others", "multilingual"), [(20, False), (200, True)])
def test_a_mixed_corpus_switches_by_its_share_wherever_those_rows_stand(others, multilingual):
    assert detect_languages(ENGLISH + [OTHERS["de"]] * others).multilingual == multilingual


@pytest.mark.parametrize("texts", [[], ["", " ", "12.5", "🙂", "\ud800"], ["0x7f3a9c 4e1b-88d2-a90f 00ff1e"]])
def test_texts_with_no_language_need_no_multilingual_model(texts):
    assert not detect_languages(texts).multilingual
    assert detect_languages([*texts, OTHERS["de"]]).shares == {"de": 1}


def test_every_default_model_is_pinned():
    choices = [languages.Languages({code: 1.0}) for code in ("en", "de")]
    assert {model for choice in choices for model in (choice.encoder, choice.nli_model)} <= set(PINNED_REVISIONS)
