"""Open-vocabulary answers from a masked LM.

A row's "logits" are its best answers: their log-probabilities in falling order, and then each one's tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from toolkit.errors import ToolkitError, UsageError
from toolkit.runtime.export import Described
from toolkit.scoring.decisions import ABSENT
from toolkit.scoring.masks import ask, most_confident, score_answers
from toolkit.scoring.prompts import Prompts, up_to_label
from toolkit.scoring.scorer import ORDER_JUMP, Logits, Run, Scorer
from toolkit.task.fields import Values
from toolkit.task.render import Rendered
from toolkit.task.spec import Task
from toolkit.task.words import word_ids
from toolkit.tokens import Array, Ragged, Sequences

DEFAULT_TEMPLATE = "{text} {label}."
_SPARE = 3  # answers kept beyond those asked for: two may read the same, and tiers are compared on the runner-up
_MOST_PHRASES = 1000


@dataclass(frozen=True)
class FillOptions:
    top_k: int = 5
    max_length: int = 1
    words: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.top_k <= 100 or not 1 <= self.max_length <= 10:
            raise UsageError("Ask for 1 to 100 answers, of 1 to 10 tokens.")
        if self.words is not None and (isinstance(self.words, str) or not self.words or self.max_length > 1):
            raise UsageError("Give the words as a list with at least one, and no maximum length: each has its own.")


@dataclass(frozen=True)
class _Answers:
    rows: Array
    tokens: Array
    logs: Array
    margins: Array

    def take(self, kept: Array) -> "_Answers":
        return _Answers(self.rows[kept], self.tokens[kept], self.logs[kept], self.margins[kept])

    def best(self, groups: Array, count: int) -> tuple["_Answers", Array]:
        """The best of each group, with their ranks."""
        order = np.lexsort((*self.tokens.T, -self.logs, groups))
        ranks = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
        return self.take(order[ranks < count]), ranks[ranks < count]

    @staticmethod
    def join(parts: Sequence["_Answers"]) -> "_Answers":
        return _Answers(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


class Fill(Scorer):
    ending = "vocabulary"

    def __init__(self, task: Task, export: Described, options: FillOptions) -> None:
        mask = export.manifest.framing.mask
        if export.manifest.head != "masked-lm" or mask is None:
            raise ToolkitError(
                f"Filling needs a masked LM, such as google-bert/bert-base-cased; {task.model} is not one."
            )
        if unused := [key for key in task.given if key not in ("model", "template", "template_by", "max_tokens")]:
            raise ToolkitError(f"`{unused[0]}` does not apply to filling. Remove it, or use `toolkit label`.")
        patterns = task.patterns(DEFAULT_TEMPLATE)
        if len(patterns[0]) > 1:
            raise ToolkitError("Filling takes one template for a row. Give one, or choose by `template_by`.")
        self.prompts, self._mask = Prompts(task, export, patterns, up_to_label(export)), mask
        self._beam, self.kept = max(options.top_k, 2), options.top_k + _SPARE
        self.longest = options.max_length
        self.spellings: dict[tuple[int, ...], str] = {}
        self._lists: list[Array] = []
        if options.words is None:
            special = [token for token, added in export.tokenizer.get_added_tokens_decoder().items() if added.special]
            self._vocabulary = np.setdiff1d(np.arange(export.tokenizer.get_vocab_size()), special)
            self.steps, self.runs_per_pass = self.longest, self.longest * (1 + self._beam * (self.longest - 1) / 2)
        else:
            self._read_list(options.words)
        self.names = [""] * (self.kept * (1 + self.longest))

    def _read_list(self, words: Sequence[str]) -> None:
        """Each choice's tokens for the words, which differ where its slot has no space before it."""
        by_choice = [word_ids(group[0].parts, words, self.prompts.tokenizer) for group in self.prompts.patterns]
        for tokenised in by_choice:
            for word, ids in zip(words, tokenised, strict=True):
                if not ids or self.prompts.framing.unknown in ids:
                    raise ToolkitError(f"The word {word!r} has characters that the tokenizer does not know. Remove it.")
                self.spellings.setdefault(tuple(ids), word.strip())
        self._lists = [np.unique(Ragged.from_lists(ids).padded(self.prompts.limit), axis=0) for ids in by_choice]
        self.longest = self.steps = max(tokens.shape[1] for tokens in self._lists)
        phrases = max(int((tokens[:, 1:2] >= 0).sum()) for tokens in self._lists)
        if phrases > _MOST_PHRASES:
            raise ToolkitError(
                f"{phrases:,} of the words have several tokens. Each costs passes of its own, and the limit is "
                f"{_MOST_PHRASES:,}. Shorten the list."
            )
        self.runs_per_pass = 1 + 2 * phrases

    def render(self, rows: Sequence[Values], like: Values | None = None) -> Rendered:
        return self.prompts.render(rows, self.longest - 1)

    def logits(self, rendered: Rendered, wanted: Array, run: Run) -> Logits:
        rows = np.flatnonzero(wanted.any(axis=1))
        found = self._listed(rendered, rows, run) if self._lists else self._search(rendered.sequences, rows, run)
        best, ranks = found.best(found.rows, self.kept)
        logs, tokens = np.full((len(wanted), self.kept), ABSENT), np.full((len(wanted), self.kept, self.longest), -1)
        logs[best.rows, ranks], tokens[best.rows, ranks] = best.logs, best.tokens
        logs[found.rows[~np.isfinite(found.logs)]] = np.nan
        margins, near = np.full(len(wanted), np.inf), found.logs > logs[found.rows, 0] - ORDER_JUMP
        np.minimum.at(margins, found.rows[near], found.margins[near])
        return Logits(np.hstack([logs, tokens.reshape(len(wanted), -1)]), margins[:, None])

    def _unfilled(self, rows: Array, lengths: Array) -> _Answers:
        states = np.where(np.arange(self.longest) < lengths[:, None], self._mask, -1)
        return _Answers(rows, states, np.zeros(len(rows)), np.full(len(rows), np.inf))

    def _extend(self, queries: Sequences, beams: _Answers, words: Array, run: Run) -> _Answers:
        """Fill each beam's most confident mask with each of its likeliest words."""
        top, asked = min(self.kept, len(words)), beams.tokens == self._mask
        lines = np.full((*asked.shape, 2 * top), -np.inf)
        lines[asked] = run(ask(queries.take(beams.rows), beams.tokens, asked), words, top)[:, -2 * top :]
        places, lead = most_confident(np.where(asked, np.nan_to_num(lines[:, :, 0]), -np.inf))
        logs, chosen = np.hsplit(lines[np.arange(len(places)), places], 2)
        grown = beams.take(np.repeat(np.arange(len(places)), top))
        grown.tokens[np.arange(logs.size), np.repeat(places, top)] = words.take(chosen.ravel().astype(int), mode="clip")
        return _Answers(
            grown.rows, grown.tokens, grown.logs + logs.ravel(), np.minimum(grown.margins, np.repeat(lead, top))
        )

    def _search(self, queries: Sequences, rows: Array, run: Run) -> _Answers:
        """A beam search for each length."""
        lengths = np.tile(np.arange(1, self.longest + 1), len(rows))
        beams, finished = self._unfilled(np.repeat(rows, self.longest), lengths), []
        while len(beams.rows):
            grown = self._extend(queries, beams, self._vocabulary, run)
            whole = (grown.tokens != self._mask).all(axis=1)
            finished.append(grown.take(whole))
            rest = grown.take(~whole)
            beams, _ = rest.best(rest.rows * (self.longest + 1) + (rest.tokens >= 0).sum(axis=1), self._beam)
        return _Answers.join(finished)

    def _listed(self, rendered: Rendered, rows: Array, run: Run) -> _Answers:
        found, choices = [], rendered.choice[rows]
        alike = {tokens.tobytes(): tokens for tokens in self._lists}
        for key, tokens in alike.items():
            own = rows[np.array([other.tobytes() == key for other in self._lists])[choices]]
            tokens = np.pad(tokens, ((0, 0), (0, self.longest - tokens.shape[1])), constant_values=-1)
            lengths = (tokens >= 0).sum(axis=1)
            if len(own) and (lengths == 1).any():
                found.append(
                    self._extend(
                        rendered.sequences, self._unfilled(own, np.ones_like(own)), tokens[lengths == 1, 0], run
                    )
                )
            if len(own) and (lengths > 1).any():
                owners, phrases = np.repeat(own, (lengths > 1).sum()), np.tile(tokens[lengths > 1], (len(own), 1))
                masks = (phrases >= 0).sum(axis=1)
                logs, margins = score_answers(rendered.sequences, owners, phrases, masks, self._mask, "max-first", run)
                found.append(_Answers(owners, phrases, logs, np.asarray(margins)))
        return _Answers.join(found)
