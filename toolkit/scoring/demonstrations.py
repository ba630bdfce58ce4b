"""Choose examples for each row, and set them beside its prompt. The choice depends on the row's content alone."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs
from tokenizers import Tokenizer

from toolkit.errors import ToolkitError
from toolkit.scoring.pool import Pool
from toolkit.task.fields import Values, row_key
from toolkit.task.render import Rendered, Renderer
from toolkit.task.spec import Pattern, fields_of
from toolkit.tokens import Array, Framing, Ragged, Sequences

log = logging.getLogger(__name__)

_STAND_INS = 16  # prompts over which the content-free bias is averaged
_SHORTEST = 64  # tokens that a demonstration may keep however many there are


def same_text(values: Values) -> str:
    """Equal for rows that differ only in letter case and spacing."""
    return " ".join(" \0 ".join(values).casefold().split())


def _scramble(numbers: Array) -> Array:
    """SplitMix64's finaliser: random numbers for a whole window at once, each a function of its own seed."""
    numbers = (numbers ^ (numbers >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ (numbers >> 27)) * np.uint64(0x94D049BB133111EB)
    return numbers ^ (numbers >> 31)


def _seeds(rows: Sequence[Values]) -> Array:
    return np.frombuffer(b"".join(row_key(row)[8:] for row in rows), "<u8")[:, None]


class Demonstrator:
    salt = 0  # Training changes it, to draw afresh each time that it uses a row.

    def __init__(self, pool: Pool, patterns: list[Pattern], tokenizer: Tokenizer, framing: Framing, limit: int) -> None:
        self._pool, self._framing, self._limit, settings = pool, framing, limit, pool.settings
        self.fixed, self.sets = settings.select == "fixed", settings.set_count
        self.slots = len(pool.examples) if self.fixed else settings.per_class * len(pool.members)
        self._texts: dict[str, int] = {}
        self._text_of = np.array([self._texts.setdefault(same_text(e.values), len(self._texts)) for e in pool.examples])
        self._shuffled = [np.random.default_rng(0).permutation(members) for members in pool.members]

        # A masked LM's demonstration ends with the closing token, and a causal model's with a blank line.
        bare = structs.replace(framing, opening=[], closing=framing.closing or framing.separator)
        fields = fields_of(patterns)
        by_label = zip(*([p.filled(words[0]) for words in p.words.values()] for p in patterns), strict=True)
        self._renderers = [Renderer(prompts, fields, tokenizer, bare, limit) for prompts in by_label]
        longest = max(
            limit // (self.slots + 1), _SHORTEST, *(r.template_tokens + _SHORTEST // 2 for r in self._renderers)
        )
        self._reserve, self._templates = max(limit - longest, 0), len(patterns)
        self._causal = framing.mask is None
        self.typical_tokens = self._check_room()

    def _check_room(self) -> int:
        """About how many tokens a prompt's demonstrations take."""
        count = len(self._pool.examples)
        some = np.arange(0, count, 1 if self.fixed else -(-count // 256))
        needed = int(self._tokens(some).lengths.reshape(self._templates, -1).mean(axis=1).max() * self.slots)
        if needed + len(self._framing.opening) + self._renderers[0].template_tokens + 4 > self._limit:
            cause = f"The {self.slots} demonstrations take about {needed:,} tokens, and a prompt holds {self._limit:,}."
            if self.fixed:
                raise ToolkitError(f"{cause} Keep fewer examples, or raise `max_tokens` if the model allows.")
            log.warning("%s Each row will get only some of them.", cause)
        return needed

    def stand_ins(self) -> list[Values]:
        """Rows whose demonstrations are typical, for measuring the bias that demonstrations bring."""
        examples = self._pool.examples
        chosen = np.random.default_rng(0).permutation(len(examples))[: 0 if self.fixed else -(-_STAND_INS // self.sets)]
        return [examples[at].values for at in chosen.tolist()]

    def choose(self, rows: Sequence[Values]) -> Array:
        """Sets by rows by slots: examples in prompt order, with -1 for an empty slot."""
        pool, settings = self._pool, self._pool.settings
        own = np.array([self._texts.get(same_text(row), -1) for row in rows])[:, None]
        if self.fixed:
            return np.where(self._text_of == own, -1, np.arange(self.slots))[None]
        seeds = _seeds(rows) ^ np.uint64(self.salt)
        most = settings.per_class if settings.select == "nearest" else max(settings.candidates, settings.per_class)
        if settings.retrieves:
            ranked = pool.nearest(rows, [most + 1] * len(pool.members))
        else:
            stretches = [
                (seeds % len(members)).astype(int) + np.arange(min(most + 1, len(members)))
                for members in self._shuffled
            ]
            ranked = [members.take(at, mode="wrap") for members, at in zip(self._shuffled, stretches, strict=True)]

        chosen = np.full((self.sets, len(rows), settings.per_class, len(ranked)), -1)
        for label, candidates in enumerate(ranked):
            others = self._text_of[candidates] != own
            available = len(pool.members[label]) - (~others).sum(axis=1, keepdims=True)
            wanted = available // 2 if settings.select == "sample" else available
            eligible = others & (others.cumsum(axis=1) <= np.clip(wanted, settings.per_class, most))
            for number in range(self.sets):
                draws: Array = np.arange(candidates.shape[1], dtype=np.uint64)
                if settings.select != "nearest":
                    draws = _scramble(seeds + _scramble(draws + np.uint64((label << 40) + (number << 20)))) >> 1
                order = np.argsort(np.where(eligible, draws, np.uint64(2**63)), axis=1)[:, : settings.per_class]
                picked = np.take_along_axis(np.where(eligible, candidates, -1), order, axis=1)
                chosen[number, :, : picked.shape[1], label] = picked
        # Each label's first pick stands next to the query.
        return (chosen[:, :, ::-1] if self._causal else chosen).reshape(self.sets, len(rows), -1)

    def _staying_order(self, rows: Sequence[Values]) -> Array:
        """Passes times rows, by slots: the slots in the order in which they get room.

        Those next to the query come first. Among one round of labels it is by lot, so that no label always loses.
        """
        slots, per_round = np.arange(self.slots), 1 if self.fixed else len(self._pool.members)
        rounds = (slots[::-1] if self._causal else slots) // per_round
        tickets = np.arange(self.sets * self._templates * self.slots, dtype=np.uint64).reshape(-1, 1, self.slots)
        lots = _scramble((_seeds(rows) ^ np.uint64(self.salt)) + _scramble(tickets)).reshape(-1, self.slots)
        return np.lexsort((lots, np.broadcast_to(rounds, lots.shape)))

    def lines(self, shown: Array) -> list[list[int]]:
        """One row's examples for each of its prompts, by their lines in the file."""
        return [[self._pool.examples[at].line for at in slots if at >= 0] for slots in shown.tolist()]

    def _tokens(self, examples: Array) -> Ragged:
        """Templates by examples, flattened: each with its label's first word filled in."""
        pool, parts, places = self._pool, [], []
        for label in np.unique(pool.labels[examples]):
            own = np.flatnonzero(pool.labels[examples] == label)
            values = [pool.examples[at].values for at in examples[own]]
            parts.append(self._renderers[label].render(values, self._reserve).sequences)
            places.append((np.arange(self._templates)[:, None] * len(examples) + own).ravel())
        return Sequences.concatenate(parts).ids.take(np.argsort(np.concatenate(places)))

    def add(self, rendered: Rendered, rows: Sequence[Values], reserve: Array) -> Rendered:
        """Every set with every template. Where room is short, demonstrations go and the query stays."""
        chosen = np.repeat(self.choose(rows), self._templates, axis=0).reshape(-1, self.slots)
        queries = rendered.sequences.take(np.tile(np.arange(len(rendered.sequences)), self.sets))
        examples, places = np.unique(np.maximum(chosen, 0), return_inverse=True)
        tokens = self._tokens(examples)
        places = places + (np.arange(len(chosen)) // len(rows) % self._templates * len(examples))[:, None]

        lengths = np.where(chosen >= 0, tokens.lengths[places], 0)
        room = self._limit - queries.ids.lengths - np.resize(reserve, len(chosen))
        if (lengths.sum(axis=1) > room).any():
            order = self._staying_order(rows)
            ordered = np.take_along_axis(lengths, order, axis=1)
            np.put_along_axis(lengths, order, np.where(ordered.cumsum(axis=1) > room[:, None], 0, ordered), axis=1)
        added = Ragged.from_flat(
            Ragged(tokens.values, tokens.starts[places].ravel(), lengths.ravel()).flat(), lengths.sum(1)
        )
        at = np.full(len(chosen), len(self._framing.opening)) if self._causal else queries.ids.lengths
        sequences = queries.splice(at, 0, added)
        if not self._causal:  # Demonstrations belong to the second segment.
            sequences = replace(sequences, second=queries.second)
        shown = np.where(lengths > 0, chosen, -1).reshape(-1, len(rows), self.slots).transpose(1, 0, 2)
        return replace(rendered, sequences=sequences, demonstrations=shown)
