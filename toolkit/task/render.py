"""Render rows to token ids.

A prompt is special tokens, spliced in by id, around runs of text. Each run is tokenised whole, as the model would see
it in one string, and once for all the prompts that share it. Too long a prompt loses the ends of its longest fields.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate, chain, pairwise
from operator import attrgetter

import numpy as np
from tokenizers import Tokenizer

from toolkit.errors import ToolkitError
from toolkit.task.fields import Values
from toolkit.task.template import Field, Part, Slot, Soft
from toolkit.task.words import absorbed_blanks, soft_ids
from toolkit.tokens import Array, Framing, Ragged, Sequences

_CHARACTERS_PER_TOKEN = 12  # generous; only decides where to try cutting a huge text before tokenising it


@dataclass(frozen=True)
class _Run:
    parts: tuple[str | Field, ...]
    before_mask: bool  # A mask or a learned vector stands for a word together with its leading space.


_Piece = _Run | Slot | Soft


@dataclass(frozen=True)
class Rendered:
    """Every prompt of every row: the sequence for prompt p of row r is number `p * rows + r`."""

    sequences: Sequences
    shortened: Array
    unfit: Array  # rows that are too long even with their text gone
    # Scoring adds what it needs of these.
    choice: Array = field(default_factory=partial(np.zeros, 0, int))  # of template, for each row
    candidates: Sequence[Array] = ()
    demonstrations: Array | None = None  # rows by passes by slots
    unreadable: Array = field(default_factory=partial(np.zeros, (), bool))  # [rows]: the tokenizer reads none of it

    @property
    def scorable(self) -> Array:
        """Which rows a model can score: [rows]."""
        return ~(self.unfit | self.unreadable)


def _split(parts: Sequence[Part]) -> list[_Piece]:
    pieces: list[_Piece] = []
    text: list[str | Field] = []
    for part in (*parts, None):
        if isinstance(part, str | Field):
            text.append(part)
            continue
        if text:
            pieces.append(_Run(tuple(text), part is Slot.LABEL or isinstance(part, Soft)))
        if part is not None:
            pieces.append(part)
        text = []
    return pieces


class _Tokenised:
    """One run, for every row."""

    def __init__(self, run: _Run, columns: dict[str, list[str]], rows: int, tokenizer: Tokenizer) -> None:
        self.run, self.tokenizer = run, tokenizer
        self.fields = [at for at, part in enumerate(run.parts) if isinstance(part, Field) and part.shrinks]
        constant = all(isinstance(part, str) for part in run.parts)
        count = 1 if constant else rows
        self.pieces = [
            [part] * count if isinstance(part, str) else _filtered(part, columns[part.name]) for part in run.parts
        ]
        self.texts = self.pieces[0] if len(self.pieces) == 1 else list(map("".join, zip(*self.pieces, strict=True)))
        if run.before_mask:
            blanks = absorbed_blanks(tokenizer)
            self.texts = [text.rstrip(blanks) for text in self.texts]
        encodings = tokenizer.encode_batch_fast(self.texts, add_special_tokens=False)
        lengths = np.fromiter(map(len, encodings), np.int64, count)
        # Each list of ids is dropped as soon as it is read, which spares the garbage collector.
        ids = np.fromiter(chain.from_iterable(map(attrgetter("ids"), encodings)), np.int32, lengths.sum())
        self.ids = Ragged.from_flat(ids, lengths).take(np.arange(rows) % count)

    @cached_property
    def _bounds(self) -> Array:
        """For each row, where each shrinkable field's tokens start and end. -1 until they are looked up."""
        return np.full((len(self.ids.lengths), 2 * len(self.fields)), -1)

    def stretches(self, rows: Array) -> list[Ragged]:
        """The run's tokens as alternating stretches: fixed, a field's, fixed and so on. Exact for the given rows."""
        if self.fields and len(self.run.parts) == 1:
            self._bounds[:] = np.stack([0 * self.ids.lengths, self.ids.lengths], axis=1)
        elif self.fields:
            rows = rows[self._bounds[rows, 0] < 0]
            encodings = self.tokenizer.encode_batch([self.texts[row] for row in rows], add_special_tokens=False)
            for row, encoding in zip(rows, encodings, strict=True):
                edges = [0, *accumulate(len(piece[row]) for piece in self.pieces)]
                ends = [end for _, end in encoding.offsets]
                self._bounds[row] = [bisect_right(ends, edges[at + side]) for at in self.fields for side in (0, 1)]
        cuts = [0 * self.ids.lengths, *np.maximum(self._bounds, 0).T, self.ids.lengths]
        return [Ragged(self.ids.values, self.ids.starts + a, b - a) for a, b in pairwise(cuts)]


def _filtered(part: Field, texts: list[str]) -> list[str]:
    return [part.apply(text) for text in texts] if part.filters else texts


def share_out(lengths: Array, room: Array) -> Array:
    """How many tokens each field keeps (rows by fields): short ones stay whole, and long ones split what is left."""
    kept, rows = lengths.copy(), np.arange(len(lengths))
    count = lengths.shape[1]
    # From the shortest up; among equals the later field goes first, and so loses the odd token.
    for done, column in enumerate((count - 1 - np.argsort(lengths[:, ::-1], axis=1, kind="stable")).T):
        kept[rows, column] = np.minimum(lengths[rows, column], np.maximum(room, 0) // (count - done))
        room = room - kept[rows, column]
    return kept


class Renderer:
    def __init__(
        self,
        prompts: Sequence[Sequence[Part]],
        fields: Sequence[str],
        tokenizer: Tokenizer,
        framing: Framing,
        limit: int,
    ) -> None:
        self.tokenizer, self.framing, self.limit = tokenizer, framing, limit
        self.fields = fields
        self.prompts = [_split(parts) for parts in prompts]
        fixed = {part.name for parts in prompts for part in parts if isinstance(part, Field) and not part.shrinks}
        self._shrinkable = [name not in fixed for name in self.fields]
        self._keep_end = {p.name for parts in prompts for p in parts if isinstance(p, Field) and p.keeps_end}
        self._spliced: dict[Slot | Soft, list[int]] = {
            Slot.SEP: framing.separator,
            Slot.LABEL: [] if framing.mask is None else [framing.mask],
            **{part: soft_ids(part, tokenizer) for parts in prompts for part in parts if isinstance(part, Soft)},
        }
        bare = self.render([("",) * len(self.fields)])
        self.template_tokens = int(bare.sequences.ids.lengths.max())
        if bare.unfit[0] or self.template_tokens >= limit:
            raise ToolkitError(
                f"The template leaves no room for text within {limit} tokens. Shorten the template or the label "
                "words, or raise `max_tokens` if the model allows."
            )

    def render(self, rows: Sequence[Values], reserve: Array | int = 0) -> Rendered:
        """`reserve` tokens of each row's limit are left unused."""
        columns = {name: [row[at] for row in rows] for at, name in enumerate(self.fields)}
        for (name, column), shrinks in zip(columns.items(), self._shrinkable, strict=True):
            if shrinks and max(map(len, column)) > _CHARACTERS_PER_TOKEN * self.limit:
                column[:] = (self._enough_of(text, name in self._keep_end) for text in column)
        runs = dict.fromkeys(piece for prompt in self.prompts for piece in prompt if isinstance(piece, _Run))
        tokenised = {run: _Tokenised(run, columns, len(rows), self.tokenizer) for run in runs}
        groups, shortened, unfit = zip(
            *(
                self._assemble(prompt, tokenised, np.broadcast_to(self.limit - reserve, len(rows)))
                for prompt in self.prompts
            ),
            strict=True,
        )
        return Rendered(Sequences.concatenate(groups), np.any(shortened, axis=0), np.any(unfit, axis=0))

    def _enough_of(self, text: str, end: bool) -> str:
        """A text's start or end, with well more tokens than can fit. Tokenising all of a book would be wasted."""
        size = _CHARACTERS_PER_TOKEN * self.limit
        while True:
            part = text[-size:] if end else text[:size]
            if size >= len(text) or len(self.tokenizer.encode(part, add_special_tokens=False)) >= self.limit + 64:
                return part
            size *= 4

    def _assemble(
        self, prompt: list[_Piece], tokenised: dict[_Run, _Tokenised], limits: Array
    ) -> tuple[Sequences, Array, Array]:
        framing, rows = self.framing, len(limits)
        pieces = [tokenised[p].ids if isinstance(p, _Run) else Ragged.repeat(self._spliced[p], rows) for p in prompt]
        frame = len(framing.opening) + len(framing.closing)
        excess = frame + np.sum([piece.lengths for piece in pieces], axis=0) - limits
        if (excess > 0).any():
            self._shorten(prompt, pieces, tokenised, excess)
        pieces = [Ragged.repeat(framing.opening, rows), *pieces, Ragged.repeat(framing.closing, rows)]
        ends = np.cumsum([piece.lengths for piece in pieces], axis=0)
        second = ends[prompt.index(Slot.SEP) + 1] if framing.typed and Slot.SEP in prompt else ends[-1]
        # The slot's last token: the mask, or for a causal model the token before the answer.
        picks = ends[prompt.index(Slot.LABEL) + 1] - 1 if Slot.LABEL in prompt else np.zeros(rows, np.int64)
        return Sequences(Ragged.join(pieces), second, picks[:, None]), excess > 0, ends[-1] > limits

    @staticmethod
    def _shorten(prompt: list[_Piece], pieces: list[Ragged], tokenised: dict[_Run, _Tokenised], excess: Array) -> None:
        over = np.flatnonzero(excess > 0)
        stretches = {at: tokenised[run].stretches(over) for at, run in enumerate(prompt) if isinstance(run, _Run)}
        fields = [stretch for run in stretches.values() for stretch in run[1::2]]
        lengths = np.stack([stretch.lengths[over] for stretch in fields], axis=1)
        parts = [p for run in prompt if isinstance(run, _Run) for p in run.parts if isinstance(p, Field) and p.shrinks]
        shares = share_out(lengths, lengths.sum(axis=1) - excess[over]).T
        for part, stretch, kept in zip(parts, fields, shares, strict=True):
            if part.keeps_end:
                stretch.starts[over] += stretch.lengths[over] - kept
            stretch.lengths[over] = kept
        for at, run in stretches.items():
            pieces[at] = Ragged.join(run)
