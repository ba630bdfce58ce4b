"""Tiny models that stand in for the adaptive method's default ones. `conftest` makes these fixtures known."""

import pytest

from tests import tiny
from toolkit.scoring import languages
from toolkit.task.spec import DEFAULT_MODEL
from toolkit_export import cache

GERMAN = ["Stelle bitte den Wecker auf sieben Uhr.", "Wie wird das Wetter morgen in Berlin?", "Spiele mein Lied."]
GERMAN = [f"{text} Das ist die Nummer {number}." for number in range(20) for text in GERMAN]


@pytest.fixture(scope="module")
def default_models(checkpoint):
    return {
        DEFAULT_MODEL: checkpoint("deberta-v3", tiny.NLI),
        languages.ENGLISH_ENCODER: checkpoint("bert"),
        languages.MULTILINGUAL_NLI: checkpoint("bert", tiny.NLI),
        languages.MULTILINGUAL_ENCODER: checkpoint("roberta"),
    }


@pytest.fixture
def default_stand_ins(default_models, monkeypatch):
    """The default names stand for tiny models, whose random words pass for English."""
    cached_export = cache.cached_export
    monkeypatch.setattr(
        cache, "cached_export", lambda name, encoder=False: cached_export(default_models.get(name, name), encoder)
    )

    def detect_languages(sample, **_):
        return languages.Languages({"de" if set(sample) & set(GERMAN) else "en": 1.0})

    monkeypatch.setattr(languages, "detect_languages", detect_languages)
