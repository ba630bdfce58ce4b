"""Describe each group of texts by the words that set it apart from the others."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby, pairwise

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, CountVectorizer

from toolkit.tokens import Array

_KEYWORDS = 6
_LONGEST_WORD = 30
_STOP_WORD_WEIGHT = 0.25  # The list holds words such as "bill" and "call", which can still describe a group.
_PHRASE_WEIGHT = 1.3  # A phrase takes the place of its word where most uses of the word are in the phrase.
_TRIGRAM_WEIGHT = 1.05  # Likewise for three characters in place of two.
_CANDIDATES = 60

# Thai, Lao, Burmese, Khmer, Japanese and Chinese have no spaces between words.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff]")
_PARTICLES = "的了吗呢"  # These Chinese characters stand between words.
_MARKUP = re.compile(r"https?://\S+|</?\w+[^<>]{0,200}>|&?#\d+;|&\w+;|(?<=\w)['\u2019](?:s|t|d|m|ll|re|ve)\b")


@cache
def _kind(character: str) -> str:
    category = unicodedata.category(character)
    # A word has letters, marks and numbers. The vowels of Indic scripts are marks.
    if category[0] not in "LMN" or character in _PARTICLES:
        return "space" if character.isspace() else "other"
    return "unspaced" if _UNSPACED.match(character) else "word"


def terms(text: str) -> Iterator[str]:
    """Yield a text's words and pairs of words. A script without spaces gives every run of two or three characters.

    Example:
        >>> sorted(terms("Pay rent, 2024"))
        ['pay', 'pay rent', 'rent']
    """
    phrase: list[str] = []
    for kind, characters in groupby(_MARKUP.sub(" ", unicodedata.normalize("NFC", text).lower()) + ".", _kind):
        run = "".join(characters)
        if kind == "word" and 1 < len(run) <= _LONGEST_WORD and any(map(str.isalpha, run)):
            phrase.append(run)
        elif kind != "space":
            yield from phrase
            yield from (" ".join(pair) for pair in pairwise(phrase) if ENGLISH_STOP_WORDS.isdisjoint(pair))
            phrase = []
        if kind == "unspaced":
            yield from (run[at : at + size] for size in (2, 3) for at in range(len(run) - size + 1))


def _weight(term: str) -> float:
    if term in ENGLISH_STOP_WORDS:
        return _STOP_WORD_WEIGHT
    if _UNSPACED.match(term):
        return _TRIGRAM_WEIGHT ** (len(term) - 2)
    return _PHRASE_WEIGHT ** term.count(" ")


def _parts(term: str) -> set[str]:
    """Return what two keywords of one group must not share: a word, less any plural's s, or a pair of characters."""
    if _UNSPACED.match(term):
        return set(map("".join, pairwise(term)))
    return {word.removesuffix("s") for word in term.split()}


def keywords_of_groups(texts: Sequence[str], counts: Array, groups: Sequence[Array]) -> list[list[str]]:
    """Rank each group's terms by their part in its Kullback-Leibler divergence from the other rows.

    Args:
        texts: Distinct texts.
        counts: How often each occurs.
        groups: The indices of each group's texts.

    Returns:
        Each group's keywords, best first. A group whose texts have no words gets none.
    """
    term_sets = [set(terms(text)) for text in texts]
    if not any(term_sets):
        return [[] for _ in groups]
    vectorizer = CountVectorizer(analyzer=iter)
    occurrences = sparse.csr_array(vectorizer.fit_transform(term_sets))
    vocabulary = vectorizer.get_feature_names_out()
    weights = np.array(list(map(_weight, vocabulary)))
    totals = counts @ occurrences
    found = []
    for members in groups:
        inside = counts[members] @ occurrences[members]
        present = np.flatnonzero(inside >= min(inside.max(), 2) - 0.5 if inside.any() else inside)
        share_inside = inside[present] / counts[members].sum()
        share_outside = (totals[present] - inside[present] + 0.5) / (counts.sum() - counts[members].sum() + 1)
        # With no other rows to differ from, the commonest terms describe the group.
        log_ratios = np.log(share_inside / share_outside) if len(members) < len(texts) else 1
        scores = weights[present] * share_inside * log_ratios
        best = np.argsort(-scores, kind="stable")[:_CANDIDATES]
        found.append(_without_overlaps(vocabulary[present[best[scores[best] > 0]]].tolist()))
    return found


def _without_overlaps(ranked: list[str]) -> list[str]:
    kept: list[str] = []
    used: set[str] = set()
    for term in ranked:
        if used.isdisjoint(_parts(term)):
            kept.append(term)
            used |= _parts(term)
    return kept[:_KEYWORDS]
