"""Tell a corpus's languages from a sample, and choose the default models for them."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from toolkit.scoring.embedding import ENGLISH_ENCODER, MULTILINGUAL_ENCODER
from toolkit.task.spec import DEFAULT_MODEL

ENGLISH = "en"
MULTILINGUAL_NLI = "MoritzLaurer/mDeBERTa-v3-base-mnli-xnli"

_MOST_TEXTS = 512
_MOST_CHARACTERS = 400  # of each text
# A short text often looks a little more like some other language. It counts as English unless that language is at
# least so many times as likely.
_ODDS_AGAINST_ENGLISH = 30
_MULTILINGUAL_FROM = 0.1  # the share of texts in other languages
_LEAST_NAMED_SHARE = 0.02  # of a language that a description names
_NO_LANGUAGE = "zxx"  # the identifier's answer for numbers, codes and markup
# The identifier takes terse English for Nigerian Pidgin, and the multilingual models know Chinese as one language.
_COUNTED_AS = {"pcm": ENGLISH, "yue": "zh", "wuu": "zh"}


class Languages(NamedTuple):
    """The languages of a corpus.

    Attributes:
        shares: Each language's share of the texts that have one, by its ISO 639 code, largest first.
    """

    shares: dict[str, float]

    @property
    def multilingual(self) -> bool:
        """Whether enough of the corpus is not in English for it to need multilingual models."""
        return sum(share for code, share in self.shares.items() if code != ENGLISH) >= _MULTILINGUAL_FROM

    @property
    def encoder(self) -> str:
        """The default sentence encoder for these languages."""
        return MULTILINGUAL_ENCODER if self.multilingual else ENGLISH_ENCODER

    @property
    def nli_model(self) -> str:
        """The default NLI model for these languages."""
        return MULTILINGUAL_NLI if self.multilingual else DEFAULT_MODEL

    def describe(self) -> str:
        """Return the main languages for a message, such as "de 71%, en 27%"."""
        named = [f"{code} {share:.0%}" for code, share in self.shares.items() if share >= _LEAST_NAMED_SHARE]
        return ", ".join(named) or "no main language"


@cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def detect_languages(texts: Sequence[str], *, keep_loaded: bool = False) -> Languages:
    """Identify the languages of some texts, offline. Loading the identifier takes most of a second.

    Args:
        texts: A sample of a corpus. Of a large one, a few hundred evenly spaced texts are read.
        keep_loaded: Whether to keep the identifier, which takes 100 MB, for further calls.

    Returns:
        Their languages. Texts with no language, such as numbers, are left out.

    Example:
        >>> detect_languages(["Stelle den Wecker auf sieben Uhr."]).describe()
        'de 100%'
    """
    identifier = _identifier()
    if not keep_loaded:
        _identifier.cache_clear()
    counts = Counter[str]()
    for index in np.linspace(0, len(texts) - 1, min(len(texts), _MOST_TEXTS), dtype=int).tolist():
        text = texts[index].lstrip()[:_MOST_CHARACTERS]
        if any(map(str.isalpha, text)):
            counts[_language_of(dict(identifier.rank(text)))] += 1
    del counts[_NO_LANGUAGE]
    return Languages({code: count / counts.total() for code, count in counts.most_common()})


def _language_of(probabilities: dict[str, float]) -> str:
    likeliest = max(probabilities, key=probabilities.__getitem__)
    if probabilities[likeliest] < _ODDS_AGAINST_ENGLISH * probabilities[ENGLISH]:
        return ENGLISH
    return _COUNTED_AS.get(likeliest, likeliest)
