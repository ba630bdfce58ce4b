"""How often the threshold of `evaluate --for-label` misses its recall, and what it keeps, beside a uniform sample's.

python -m bench recall [--replays 500] [--case NAME]... [--labelled FILE --label NAME]

The subject is 1% of each corpus, and the recall is 95%. Each replay draws with the product's allocation, takes the gold
labels as the checker's answers, and finds the threshold with the product's analysis; tests/test_recall.py shows that
the commands give the same. A uniform sample gets the exact binomial bound, which needs 59 rows of the subject, and so
5,900 rows on average. Of two sheets, the first has 300 rows, and the second is drawn with `--after`.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from scipy.special import expit

from bench.shared.data import read_rows
from bench.shared.report import print_table
from toolkit.evaluation.check_file import Stratum
from toolkit.evaluation.recall import RecallAnalysis, ScoredRows
from toolkit.evaluation.score_strata import Allocation, first_allocation, rows_of_label_needed, score_bin, score_strata

CORPUS_ROWS = 200_000
SHARE = 0.01
RECALL = 0.95
UNIFORM_ROWS = round(rows_of_label_needed(RECALL) / SHARE)
FIRST_ROWS = 300


@dataclass(frozen=True)
class Corpus:
    """Each row's score for the subject, in rising order, and whether the row is about it."""

    scores: np.ndarray
    gold: np.ndarray

    @classmethod
    def of(cls, scores: np.ndarray, gold: np.ndarray) -> "Corpus":
        """Round the scores as `toolkit label` does, and sort the rows."""
        order = np.argsort(scores, kind="stable")
        return cls(scores[order].round(8), gold[order])

    @cached_property
    def bins(self) -> Counter[int]:
        """The number of rows in each of the product's bins."""
        return Counter(map(score_bin, self.scores.tolist()))

    @cached_property
    def strata(self) -> list[Stratum]:
        """The product's strata."""
        return list(score_strata(self.bins))

    @cached_property
    def allocation(self) -> Allocation:
        """The allocation of a first sample."""
        return first_allocation(self.bins, self.strata, RECALL)

    def recall_and_kept(self, min_score: float) -> tuple[float, float]:
        """Return a threshold's true recall, and the share of rows that it keeps."""
        first = np.searchsorted(self.scores, min_score)
        return self.gold[first:].sum() / self.gold.sum(), 1 - first / len(self.scores)

    def analysis(self, rows: np.ndarray, *, is_uniform: bool = False) -> RecallAnalysis:
        """Analyse the checked rows at these places."""
        rows = np.sort(rows)
        strata = np.searchsorted(self.allocation.sizes.cumsum(), rows, "right") * (not is_uniform)
        scored = ScoredRows(self.scores[rows], self.gold[rows], np.zeros(len(rows), bool), strata)
        return RecallAnalysis(scored, [] if is_uniform else self.strata, RECALL, is_by_score=not is_uniform)

    def draw(self, counts: np.ndarray, seed: int, earlier: Sequence[int] = ()) -> np.ndarray:
        """Return the places of so many rows of each stratum, of which the earlier ones are a part."""
        random = np.random.default_rng([seed, len(earlier)])
        sizes = self.allocation.sizes.astype(int)
        rows = [np.array(earlier, int)]
        for start, size, count in zip(sizes.cumsum() - sizes, sizes, counts, strict=True):
            had = rows[0][(start <= rows[0]) & (rows[0] < start + size)]
            drawn = start + random.choice(size, count, replace=False)
            rows.append(drawn[~np.isin(drawn, had)][: count - len(had)])
        return np.concatenate(rows)


def made_up(gap: float, hidden: float = 0.0, hidden_among: float = 1.0, shift: float = 0.0) -> Corpus:
    """Return a corpus with normal logits.

    Args:
        gap: How many deviations the subject's mean lies above the others'.
        hidden: The share of the subject's rows that score like other rows.
        hidden_among: The lowest share of the other rows that those score like.
        shift: What is added to the calibrated logits.
    """
    random = np.random.default_rng(0)
    gold = np.arange(CORPUS_ROWS) < SHARE * CORPUS_ROWS
    evidence = random.normal(gap * gold)
    count = round(hidden * gold.sum())
    evidence[:count] = np.quantile(evidence[~gold], random.uniform(0, hidden_among, count))
    return Corpus.of(expit(gap * (evidence - gap / 2) + np.log(SHARE / (1 - SHARE)) + shift), gold)


def resampled(labelled: Path, label: str) -> Corpus:
    """Return a corpus of a labelled file's real scores, drawn with replacement so that one gold label is 1% of it."""
    rows = read_rows(labelled)
    scores = np.array([row["pred_scores"].get(label, 0) for row in rows])
    has_label = np.array([row["label"] == label for row in rows])
    random = np.random.default_rng(0)
    gold = np.arange(CORPUS_ROWS) < SHARE * CORPUS_ROWS
    drawn = [random.choice(scores[rows], CORPUS_ROWS) for rows in (has_label, ~has_label)]
    return Corpus.of(np.where(gold, *drawn), gold)


CASES: dict[str, Callable[[], Corpus]] = {
    "strong": partial(made_up, 4.0),
    "good": partial(made_up, 3.0),
    "good, scores too high": partial(made_up, 3.0, shift=4.0),
    "poor": partial(made_up, 1.5),
    "useless": partial(made_up, 0.01),
    "5.5% hidden anywhere": partial(made_up, 4.0, 0.055),
    "5.5% hidden in the lowest 10%": partial(made_up, 4.0, 0.055, 0.1),
    "poor, 20% hidden in the lowest 30%": partial(made_up, 1.5, 0.2, 0.3),
}


def by_score(corpus: Corpus, seed: int, rows: int) -> RecallAnalysis:
    """Check one sample of `--for-label`."""
    return corpus.analysis(corpus.draw(corpus.allocation.counts(rows), seed))


def in_two_sheets(corpus: Corpus, seed: int, rows: int | None) -> RecallAnalysis:
    """Check a small sample and one `--after` it: up to so many rows in all, or else as many as `evaluate` asks for."""
    earlier = corpus.draw(corpus.allocation.counts(FIRST_ROWS), seed)
    first = corpus.analysis(earlier)
    if rows:
        more = rows - FIRST_ROWS
    elif not (forecast := first.more_rows()) or not (more := forecast.rows or 0):
        return first
    return corpus.analysis(corpus.draw(first.allocation.counts(more), seed, earlier.tolist()))


def uniform(corpus: Corpus, seed: int, rows: int) -> RecallAnalysis:
    """Check a simple random sample."""
    drawn = np.random.default_rng(seed).choice(len(corpus.scores), rows, replace=False)
    return corpus.analysis(drawn, is_uniform=True)


def measure(corpus: Corpus, plan: Callable[[Corpus, int], RecallAnalysis], replays: int) -> dict[str, float]:
    """Return the median rows checked, how often a threshold is given and misses, and the median share that it keeps.

    A replay without a threshold keeps every row.
    """
    found = []
    for seed in range(replays):
        analysis = plan(corpus, seed)
        assured = analysis.assured()
        recall, kept = corpus.recall_and_kept(assured.min_score if assured else 0)
        found.append((len(analysis.rows.scores), assured is not None, recall < RECALL, kept))
    rows, given, missed, kept = np.array(found).T
    return {"rows": np.median(rows), "given": given.mean(), "missed": missed.mean(), "kept": np.median(kept)}


PLANS: dict[str, Callable[[Corpus, int], RecallAnalysis]] = {
    "one sheet": partial(by_score, rows=UNIFORM_ROWS // 2),
    "two sheets": partial(in_two_sheets, rows=UNIFORM_ROWS // 2),
    "two sheets, as advised": partial(in_two_sheets, rows=None),
    "uniform": partial(uniform, rows=UNIFORM_ROWS),
    "uniform, about as many as advised": partial(uniform, rows=8500),
}


def main(
    replays: int = 500,
    case: Annotated[list[str] | None, typer.Option()] = None,
    labelled: Path | None = None,
    label: str = "",
) -> None:
    """Print, in percent, the figures of each corpus and plan over so many replays, with seeds from 0."""
    cases = {name: CASES[name] for name in case or CASES}
    if labelled:
        cases = {f"{label} in {labelled.name}": partial(resampled, labelled, label)}

    def lines() -> Iterator[list[object]]:
        for name, make in cases.items():
            corpus = make()
            for plan_name, plan in PLANS.items():
                figures = measure(corpus, plan, replays)
                percentages = (f"{100 * figures[key]:.1f}" for key in ("given", "missed", "kept"))
                yield [name, plan_name, f"{figures['rows']:,.0f}", *percentages]

    print_table(["scores", "sample", "rows", "threshold given", "missed", "rows kept"], lines())
