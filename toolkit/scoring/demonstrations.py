"""Choose examples for each row, and set them beside its prompt. The choice depends on the row's content alone."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs
from tokenizers import Tokenizer

from toolkit.errors import ToolkitError
from toolkit.scoring.pool import ExamplePool
from toolkit.task.render import Rendered, Renderer
from toolkit.task.spec import Pattern, fields_of
from toolkit.task.template import Values, row_key
from toolkit.tokens import Array, Ragged, Sequences, SpecialTokens

log = logging.getLogger(__name__)

_CALIBRATION_PROMPTS = 16  # The content-free bias is averaged over so many draws of demonstrations.
_LEAST_TOKENS = 64  # that a demonstration may keep, however many there are
_MEASURED_EXAMPLES = 256  # A demonstration's typical length is measured on at most so many.


def same_text(values: Values) -> str:
    """Return a form of the row that is equal for rows which differ only in letter case and spacing."""
    return " ".join(" \0 ".join(values).casefold().split())


def _splitmix64(numbers: Array) -> Array:
    """Apply SplitMix64's finaliser: random numbers for many rows at once, each a function of its seed alone."""
    numbers = (numbers ^ (numbers >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ (numbers >> 27)) * np.uint64(0x94D049BB133111EB)
    return numbers ^ (numbers >> 31)


class Demonstrator:
    """Adds labelled examples to rendered rows.

    Args:
        pool: The examples, with the task's settings for them.
        patterns: The task's templates.
        tokenizer: The model's tokenizer.
        framing: The model's special tokens.
        limit: The most tokens in a prompt.

    Attributes:
        fixed: Whether every row gets all the examples.
        sets: The number of draws for each row.
        slots: The number of examples in a prompt.
        typical_tokens: About how many tokens they take together.
        salt: Changes every draw. Training sets it, to draw afresh each time that it uses a row.

    Raises:
        ToolkitError: If fixed examples do not fit in a prompt.
    """

    salt = 0

    def __init__(
        self,
        pool: ExamplePool,
        patterns: list[Pattern],
        tokenizer: Tokenizer,
        special_tokens: SpecialTokens,
        limit: int,
    ) -> None:
        self._pool = pool
        self._framing = special_tokens
        self._limit = limit
        self._causal = special_tokens.mask is None
        self._template_count = len(patterns)
        self.fixed = pool.settings.select == "fixed"
        self.sets = pool.settings.set_count
        self.slots = len(pool.examples) if self.fixed else pool.settings.per_class * len(pool.members)
        self._shuffled_members = [np.random.default_rng(0).permutation(members) for members in pool.members]

        # Each distinct text has a number, so that a row is never shown an example with the row's text.
        self._text_numbers: dict[str, int] = {}
        texts = [same_text(example.values) for example in pool.examples]
        self._example_texts = np.array([self._text_numbers.setdefault(text, len(self._text_numbers)) for text in texts])

        # A masked LM's demonstration ends with the closing token, and a causal model's with a blank line.
        example_framing = structs.replace(
            special_tokens, opening=[], closing=special_tokens.closing or special_tokens.separator
        )
        fields = fields_of(patterns)
        self._renderers = []  # one for each label
        for name in patterns[0].words:
            prompts = [pattern.filled(pattern.words[name][0]) for pattern in patterns]
            self._renderers.append(Renderer(prompts, fields, tokenizer, example_framing, limit))
        template_tokens = max(renderer.template_tokens for renderer in self._renderers)
        example_limit = max(limit // (self.slots + 1), _LEAST_TOKENS, template_tokens + _LEAST_TOKENS // 2)
        self._example_reserve = max(limit - example_limit, 0)
        self.typical_tokens = self._measure_tokens()
        self._check_room()

    def _measure_tokens(self) -> int:
        count = len(self._pool.examples)
        sample = np.arange(0, count, 1 if self.fixed else math.ceil(count / _MEASURED_EXAMPLES))
        lengths = self._render_examples(sample).lengths.reshape(self._template_count, -1)
        return int(lengths.mean(axis=1).max() * self.slots)

    def _check_room(self) -> None:
        shortest_query = len(self._framing.opening) + self._renderers[0].template_tokens + 4
        if self.typical_tokens + shortest_query <= self._limit:
            return
        cause = (
            f"The {self.slots} demonstrations take about {self.typical_tokens:,} tokens, "
            f"and a prompt holds {self._limit:,}."
        )
        if self.fixed:
            raise ToolkitError(f"{cause} Keep fewer examples, or raise `max_tokens` if the model allows.")
        log.warning("%s Each row will get only some of them.", cause)

    def typical_rows(self) -> list[Values]:
        """Return rows whose demonstrations are typical, for calibration. Fixed demonstrations need none."""
        if self.fixed:
            return []
        examples = self._pool.examples
        chosen = np.random.default_rng(0).permutation(len(examples))[: math.ceil(_CALIBRATION_PROMPTS / self.sets)]
        return [examples[index].values for index in chosen.tolist()]

    def _seeds(self, rows: Sequence[Values]) -> Array:
        """Return a seed for each row's draws: [rows, 1]."""
        hashes = np.frombuffer(b"".join(row_key(row)[8:] for row in rows), "<u8")
        return hashes[:, None] ^ np.uint64(self.salt)

    def _rank_candidates(self, rows: Sequence[Values], seeds: Array, count: int) -> list[Array]:
        """Return, for each label, the examples to draw from as [rows, count]: the nearest first, or a random run."""
        if self._pool.settings.retrieves:
            return self._pool.nearest(rows, [count] * len(self._pool.members))
        return [
            members.take((seeds % len(members)).astype(int) + np.arange(min(count, len(members))), mode="wrap")
            for members in self._shuffled_members
        ]

    def choose(self, rows: Sequence[Values]) -> Array:
        """Return each row's examples in prompt order: [sets, rows, slots], with -1 for an empty slot."""
        settings = self._pool.settings
        row_texts = np.array([self._text_numbers.get(same_text(row), -1) for row in rows])[:, None]
        if self.fixed:
            return np.where(self._example_texts == row_texts, -1, np.arange(self.slots))[None]
        seeds = self._seeds(rows)
        most = settings.per_class if settings.select == "nearest" else max(settings.candidates, settings.per_class)
        ranked = self._rank_candidates(rows, seeds, most + 1)  # One of them may have the row's text.

        chosen = np.full((self.sets, len(rows), settings.per_class, len(ranked)), -1)
        for label, candidates in enumerate(ranked):
            is_other = self._example_texts[candidates] != row_texts
            available = len(self._pool.members[label]) - (~is_other).sum(axis=1, keepdims=True)
            drawn_from = available // 2 if settings.select == "sample" else available
            eligible = is_other & (is_other.cumsum(axis=1) <= np.clip(drawn_from, settings.per_class, most))
            for number in range(self.sets):
                sort_keys: Array = np.arange(candidates.shape[1], dtype=np.uint64)
                if settings.select != "nearest":
                    stream = np.uint64((label << 40) + (number << 20))
                    sort_keys = _splitmix64(seeds + _splitmix64(sort_keys + stream)) >> 1
                order = np.argsort(np.where(eligible, sort_keys, np.uint64(2**63)), axis=1)[:, : settings.per_class]
                picked = np.take_along_axis(np.where(eligible, candidates, -1), order, axis=1)
                chosen[number, :, : picked.shape[1], label] = picked
        if self._causal:  # Examples precede the query there, and each label's first pick stands next to the query.
            chosen = chosen[:, :, ::-1]
        return chosen.reshape(self.sets, len(rows), -1)

    def _slot_priority(self, rows: Sequence[Values]) -> Array:
        """Return the slots in the order in which they get room: [passes * rows, slots].

        Those next to the query come first. Within one round of labels the order is random, so no label always loses.
        """
        slots = np.arange(self.slots)
        slots_per_round = 1 if self.fixed else len(self._pool.members)
        rounds = (slots[::-1] if self._causal else slots) // slots_per_round
        counters = np.arange(self.sets * self._template_count * self.slots, dtype=np.uint64).reshape(-1, 1, self.slots)
        random_keys = _splitmix64(self._seeds(rows) + _splitmix64(counters)).reshape(-1, self.slots)
        return np.lexsort((random_keys, np.broadcast_to(rounds, random_keys.shape)))

    def lines(self, shown: Array) -> list[list[int]]:
        """Turn one row's examples, [passes, slots], into their line numbers in the examples' file."""
        return [[self._pool.examples[index].line for index in slots if index >= 0] for slots in shown.tolist()]

    def _render_examples(self, examples: Array) -> Ragged:
        """Return the token ids of each example with its label's first word filled in: [templates * examples]."""
        labels = self._pool.labels[examples]
        template_starts = np.arange(self._template_count)[:, None] * len(examples)
        by_label = []
        positions = []
        for label in np.unique(labels):
            members = np.flatnonzero(labels == label)
            values = [self._pool.examples[index].values for index in examples[members]]
            by_label.append(self._renderers[label].render(values, self._example_reserve).sequences)
            positions.append((template_starts + members).ravel())
        return Sequences.concatenate(by_label).input_ids.take(np.argsort(np.concatenate(positions)))

    def add(self, rendered: Rendered, rows: Sequence[Values], reserve: Array) -> Rendered:
        """Add demonstrations to every prompt. Where room is short, demonstrations are dropped and the query stays.

        Args:
            rendered: The rows without demonstrations.
            rows: The field values for which to choose them.
            reserve: The tokens to leave free in each row's prompts: [rows].

        Returns:
            The rows with a prompt for each set of demonstrations and each template.
        """
        # These arrays are [prompts, slots], where the prompts are ordered by set, then template, then row.
        chosen = np.repeat(self.choose(rows), self._template_count, axis=0).reshape(-1, self.slots)
        examples, positions = np.unique(np.maximum(chosen, 0), return_inverse=True)
        example_ids = self._render_examples(examples)
        templates = np.arange(len(chosen)) // len(rows) % self._template_count
        positions = positions + (templates * len(examples))[:, None]
        lengths = np.where(chosen >= 0, example_ids.lengths[positions], 0)

        queries = rendered.sequences.take(np.tile(np.arange(len(rendered.sequences)), self.sets))
        room = self._limit - queries.input_ids.lengths - np.resize(reserve, len(chosen))
        if (lengths.sum(axis=1) > room).any():
            priority = self._slot_priority(rows)
            ordered = np.take_along_axis(lengths, priority, axis=1)
            np.put_along_axis(lengths, priority, np.where(ordered.cumsum(axis=1) > room[:, None], 0, ordered), axis=1)

        by_slot = Ragged(example_ids.values, example_ids.starts[positions].ravel(), lengths.ravel())
        added = Ragged.from_flat(by_slot.flat(), lengths.sum(axis=1))
        if self._causal:
            sequences = queries.splice(np.full(len(chosen), len(self._framing.opening)), 0, added)
        else:  # The demonstrations follow the query, and belong to the second segment.
            sequences = replace(
                queries.splice(queries.input_ids.lengths, 0, added), segment_start=queries.segment_start
            )
        shown = np.where(lengths > 0, chosen, -1).reshape(-1, len(rows), self.slots).transpose(1, 0, 2)
        return replace(rendered, sequences=sequences, demonstrations=shown)
