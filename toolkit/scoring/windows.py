"""Score all of a text that is too long for one prompt: in even windows, whose logits are pooled."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, pairwise

import numpy as np

from toolkit.scoring.prompts import NO_DEMONSTRATIONS
from toolkit.scoring.scorer import Logits, Run, Scorer
from toolkit.task.fields import Values
from toolkit.tokens import Array

_BLOCK_CHARACTERS = 200_000  # tokenised at once
_SEQUENCES_AT_ONCE = 1024
_SPARE_TOKENS = 4  # A window's first and last words may split into more tokens once it stands alone.


def split(scorer: Scorer, row: Values) -> Iterator[tuple[Values, int]]:
    """Split a row's longest field into even windows that fit the prompt.

    Args:
        scorer: The scorer whose prompts must hold each window.
        row: The row's field values.

    Yields:
        The row with one window in place of that field, and the window's number of tokens.
    """
    prompts = scorer.prompts
    occurrences = prompts.truncatable_fields(row)
    column = max(occurrences, key=lambda index: len(row[index]))

    def with_text(text: str) -> Values:
        return (*row[:column], text, *row[column + 1 :])

    # Where the other fields leave little room, a window still gets half of it, and they are truncated.
    room = max(scorer.room(with_text("")), prompts.limit // 2 - prompts.template_tokens // 2) // occurrences[column]
    for start in range(0, len(row[column]), _BLOCK_CHARACTERS):
        block = row[column][start : start + _BLOCK_CHARACTERS]
        offsets = prompts.tokenizer.encode(block, add_special_tokens=False).offsets
        count = math.ceil(len(offsets) / max(room - _SPARE_TOKENS, 1))
        first_tokens = [len(offsets) * number // count for number in range(count)]
        token_counts = np.diff([*first_tokens, len(offsets)]).tolist()
        cuts = [0, *(offsets[token][0] for token in first_tokens[1:]), len(block)]
        for (begin, end), tokens in zip(pairwise(cuts), token_counts, strict=False):
            yield with_text(block[begin:end].strip()), tokens


class Windowed:
    """Rendered rows, of which those that do not fit are scored in windows.

    Args:
        scorer: The scorer.
        rows: Each row's field values.
        enabled: If false, rows that do not fit are truncated instead.

    Attributes:
        rendered: The rows as the scorer renders them. A row counts as shortened only if it loses text.
    """

    def __init__(self, scorer: Scorer, rows: Sequence[Values], enabled: bool) -> None:
        self._scorer = scorer
        self.rendered = scorer.render(rows)
        long_rows = np.flatnonzero(self.rendered.shortened & self.rendered.scorable & enabled).tolist()
        self._windows = {row: windows for row in long_rows if (windows := list(split(scorer, rows[row])))}
        if self._windows:
            self.rendered = replace(self.rendered, shortened=self.rendered.shortened.copy())
            self.rendered.shortened[list(self._windows)] = False
            if self.rendered.demonstrations is not None:
                self.rendered.demonstrations[list(self._windows)] = -1

    def logits(self, wanted: Array, run: Run) -> Logits:
        """Score the rows.

        An independent label gets its best window's logit. Other logits are averaged, weighted by the windows' tokens.

        Args:
            wanted: Marks the logits that are needed: [rows, labels].
            run: Runs sequences through the model.

        Returns:
            A logit for each row and label. Those that are not wanted are undefined.
        """
        scorer = self._scorer
        long_rows = [row for row in self._windows if wanted[row].any()]
        if not long_rows:
            return scorer.logits(self.rendered, wanted, run)
        values = np.zeros(wanted.shape)
        order_margins = np.full(wanted.shape, np.inf)
        wanted_short = wanted.copy()
        wanted_short[long_rows] = False
        if wanted_short.any():
            values[:], order_margins[:] = scorer.logits(self.rendered, wanted_short, run)
        values[long_rows] = -np.inf if scorer.independent else 0
        order_margins[long_rows] = np.inf

        windows = self._weighted_windows(long_rows)
        while batch := list(islice(windows, int(_SEQUENCES_AT_ONCE / scorer.cost) + 1)):
            rows, texts, weights = map(list, zip(*batch, strict=True))
            # A window fills its prompt, and a demonstration chosen for it might be the very row that it came from.
            rendered = scorer.render(texts, NO_DEMONSTRATIONS)
            found = scorer.logits(rendered, wanted[rows], run)
            np.logical_or.at(self.rendered.shortened, rows, rendered.shortened)
            np.minimum.at(order_margins, rows, found.order_margins)
            if scorer.independent:
                np.maximum.at(values, rows, found.values)
            else:
                np.add.at(values, rows, found.values * np.array(weights)[:, None])
        return Logits(values, order_margins)

    def _weighted_windows(self, rows: list[int]) -> Iterator[tuple[int, Values, float]]:
        """Yield each window's row, its field values, and its share of the row's tokens."""
        for row in rows:
            total = sum(tokens for _, tokens in self._windows[row])
            for values, tokens in self._windows[row]:
                yield row, values, tokens / total
