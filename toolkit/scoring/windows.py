"""Score all of a text that is too long for one prompt: in even windows, whose logits are pooled."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, pairwise

import numpy as np

from toolkit.scoring.prompts import NO_DEMONSTRATIONS
from toolkit.scoring.scorer import Logits, Run, Scorer
from toolkit.task.fields import Values
from toolkit.tokens import Array

_BLOCK = 200_000  # characters tokenised at once
_SEQUENCES_AT_ONCE = 1024
_SPARE = 4  # tokens, since a window's edges may split otherwise once it stands alone


def split(scorer: Scorer, row: Values) -> Iterator[tuple[Values, int]]:
    """The row once for each window of its longest field, with that window's tokens."""
    prompts = scorer.prompts
    at, copies = max(prompts.shrinking(row).items(), key=lambda field: len(row[field[0]]))

    def having(text: str) -> Values:
        return (*row[:at], text, *row[at + 1 :])

    # Where other fields leave little room, they are cut as usual.
    room = max(scorer.room(having("")), prompts.limit // 2 - prompts.template_tokens // 2) // copies
    for start in range(0, len(row[at]), _BLOCK):
        block = row[at][start : start + _BLOCK]
        offsets = prompts.tokenizer.encode(block, add_special_tokens=False).offsets
        count = -(-len(offsets) // max(room - _SPARE, 1))
        firsts = [len(offsets) * number // count for number in range(count)]
        cuts = [0, *(offsets[first][0] for first in firsts[1:]), len(block)]
        for (begin, end), tokens in zip(pairwise(cuts), np.diff([*firsts, len(offsets)]).tolist(), strict=False):
            yield having(block[begin:end].strip()), tokens


class Windowed:
    """Some rows, rendered. Those that had to be shortened are scored in windows, if `enabled`."""

    def __init__(self, scorer: Scorer, rows: Sequence[Values], enabled: bool) -> None:
        self._scorer, self.rendered = scorer, scorer.render(rows)
        long = np.flatnonzero(self.rendered.shortened & self.rendered.scorable & enabled).tolist()
        self._windows = {at: windows for at in long if (windows := list(split(scorer, rows[at])))}
        if self._windows:
            self.rendered = replace(self.rendered, shortened=self.rendered.shortened.copy())
            self.rendered.shortened[list(self._windows)] = False
            if self.rendered.demonstrations is not None:
                self.rendered.demonstrations[list(self._windows)] = -1

    def logits(self, wanted: Array, run: Run) -> Logits:
        """A label that is judged on its own gets its best window's logit. Otherwise it is the mean, by tokens."""
        scorer, long = self._scorer, [at for at in self._windows if wanted[at].any()]
        if not long:
            return scorer.logits(self.rendered, wanted, run)
        values, margins, short = np.zeros(wanted.shape), np.full(wanted.shape, np.inf), wanted.copy()
        short[long] = False
        if short.any():
            values[:], margins[:] = scorer.logits(self.rendered, short, run)
        values[long], margins[long] = -np.inf if scorer.independent else 0, np.inf
        totals = {at: sum(tokens for _, tokens in self._windows[at]) for at in long}
        every = ((at, row, tokens / totals[at]) for at in long for row, tokens in self._windows[at])
        while some := list(islice(every, int(_SEQUENCES_AT_ONCE / scorer.cost) + 1)):
            owners, rows, shares = map(list, zip(*some, strict=True))
            rendered = scorer.render(rows, NO_DEMONSTRATIONS)  # They give way first, and one might be the row itself.
            found = scorer.logits(rendered, wanted[owners], run)
            np.logical_or.at(self.rendered.shortened, owners, rendered.shortened)
            np.minimum.at(margins, owners, found.order_margins)
            if scorer.independent:
                np.maximum.at(values, owners, found.values)
            else:
                np.add.at(values, owners, found.values * np.array(shares)[:, None])
        return Logits(values, margins)
