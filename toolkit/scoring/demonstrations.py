"""Choose examples for each row, and set them beside its prompt. The choice depends on the row's content alone."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs
from tokenizers import Tokenizer

from toolkit.scoring.pool import Pool
from toolkit.task.fields import Values, row_key
from toolkit.task.render import Rendered, Renderer
from toolkit.task.spec import Pattern, fields_of
from toolkit.tokens import Array, Framing, Ragged, Sequences

_CANDIDATES = 64  # at most, of a label's nearer half
_SHORTEST = 64  # tokens that a demonstration may keep however many there are


def same_text(values: Values) -> str:
    """Equal for rows that differ only in letter case and spacing."""
    return " ".join(" \0 ".join(values).casefold().split())


def _scramble(numbers: Array) -> Array:
    """SplitMix64's finaliser: random numbers for a whole window at once, each a function of its own seed."""
    numbers = (numbers ^ (numbers >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ (numbers >> 27)) * np.uint64(0x94D049BB133111EB)
    return numbers ^ (numbers >> 31)


class Demonstrator:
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
        typical = self._renderers[0].template_tokens + np.mean([len(" ".join(e.values)) // 4 for e in pool.examples])
        self.typical_tokens = int(min(typical, longest) * self.slots)

    def choose(self, rows: Sequence[Values]) -> Array:
        """Sets by rows by slots: examples in prompt order, with -1 for an empty slot."""
        pool, settings = self._pool, self._pool.settings
        own = np.array([self._texts.get(same_text(row), -1) for row in rows])[:, None]
        if self.fixed:
            return np.where(self._text_of == own, -1, np.arange(self.slots))[None]
        seeds = np.frombuffer(b"".join(row_key(row)[8:] for row in rows), "<u8")[:, None]
        most = settings.per_class if settings.select == "nearest" else max(_CANDIDATES, settings.per_class)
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
        return chosen.reshape(self.sets, len(rows), -1)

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
        """Every set with every template. Where room is short, the demonstrations furthest from the query go."""
        chosen = np.repeat(self.choose(rows), self._templates, axis=0).reshape(-1, self.slots)
        queries = rendered.sequences.take(np.tile(np.arange(len(rendered.sequences)), self.sets))
        examples, places = np.unique(np.maximum(chosen, 0), return_inverse=True)
        tokens = self._tokens(examples)
        places = places + (np.arange(len(chosen)) // len(rows) % self._templates * len(examples))[:, None]

        causal = self._framing.mask is None
        lengths = np.where(chosen >= 0, tokens.lengths[places], 0)
        room = self._limit - queries.ids.lengths - np.resize(reserve, len(chosen))
        outwards = slice(None, None, -1 if causal else 1)
        lengths[(lengths[:, outwards].cumsum(axis=1) > room[:, None])[:, outwards]] = 0
        added = Ragged.from_flat(
            Ragged(tokens.values, tokens.starts[places].ravel(), lengths.ravel()).flat(), lengths.sum(1)
        )
        at = np.full(len(chosen), len(self._framing.opening)) if causal else queries.ids.lengths
        sequences = queries.splice(at, 0, added)
        if not causal:  # Demonstrations belong to the second segment.
            sequences = replace(sequences, second=queries.second)
        shown = np.where(lengths > 0, chosen, -1).reshape(-1, len(rows), self.slots).transpose(1, 0, 2)
        return replace(rendered, sequences=sequences, demonstrations=shown)
