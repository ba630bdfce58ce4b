"""A task's prompts for a model: each row's own templates, with any instruction and demonstrations."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs

from toolkit.errors import ToolkitError
from toolkit.runtime.export import Described
from toolkit.scoring.demonstrations import Demonstrator
from toolkit.scoring.pool import Pool
from toolkit.task.fields import Values
from toolkit.task.readability import Readability
from toolkit.task.render import Rendered, Renderer
from toolkit.task.spec import Pattern, Task
from toolkit.task.template import Field, Part, Slot, field_names
from toolkit.tokens import Array, Sequences

# Attention's memory grows with the square of the length, so models that take more must be asked for it.
_DEFAULT_LIMIT = 2048
# A template's words may split into this many more tokens where they touch an unknown character.
_SPLIT_TOKENS = 8
NO_DEMONSTRATIONS: Values = ()  # as `like`


def rows_by_choice(choice: Array) -> dict[int, Array]:
    return {own: np.flatnonzero(choice == own) for own in np.unique(choice).tolist()}


class Prompts:
    """Renders every pass of every row. A row's `choice` is the one that `template_by` picks, or else the only one."""

    def __init__(
        self,
        task: Task,
        export: Described,
        patterns: list[list[Pattern]],
        prompts_of: Callable[[Pattern], list[tuple[Part, ...]]],
        pool: Pool | None = None,
    ) -> None:
        manifest, self.tokenizer = export.manifest, export.tokenizer
        if task.max_tokens is not None and not 0 < task.max_tokens <= manifest.max_tokens:
            raise ToolkitError(
                f"`max_tokens` is {task.max_tokens}; {task.model} takes from 1 to {manifest.max_tokens}."
            )
        self.limit = task.max_tokens or min(manifest.max_tokens, _DEFAULT_LIMIT)
        self.patterns, self.causal, self.framing = patterns, manifest.head == "causal-lm", manifest.framing
        if task.instruction:
            instruction = self.tokenizer.encode(task.instruction.strip(), add_special_tokens=False).ids
            self.framing = structs.replace(
                self.framing, opening=self.framing.opening + instruction + self.framing.separator
            )

        self.fields, self.reader, self._chooser = task.fields, task.reader, task.template_by
        self._choices = {value: at for at, value in enumerate(task.choices)}
        self._renderers = [
            Renderer(
                [parts for p in group for parts in prompts_of(p)], self.fields, self.tokenizer, self.framing, self.limit
            )
            for group in patterns
        ]
        self.readability = Readability(self.tokenizer, self.framing.unknown)
        every_pattern = [pattern for group in patterns for pattern in group]
        self._text_columns = [self.fields.index(name) for name in field_names(p.parts for p in every_pattern)]
        word_fields = field_names(word for pattern in every_pattern for word in pattern.candidates)
        self._word_columns = [self.fields.index(name) for name in word_fields]
        self.demonstrator = None
        if pool is not None:
            self.demonstrator = Demonstrator(pool, patterns[0], self.tokenizer, self.framing, self.limit)
        self.sets = self.demonstrator.sets if self.demonstrator else 1
        self.passes = len(self._renderers[0].prompts) * self.sets
        self._template_content = self._count_template_content()
        self.prefixes = self._prefixes() if self.causal else []
        self.template_tokens = max(renderer.template_tokens for renderer in self._renderers)
        whole = self.template_tokens + (self.demonstrator.typical_tokens if self.demonstrator else 0)
        # A prefix costs the model almost nothing, but each row holds a copy of its ids.
        self._overhead = max(whole - max(map(len, self.prefixes), default=0) * 15 // 16, 1)

    def tokens(self, values: Values, windows: bool = False) -> int:
        """Roughly how many tokens one of the row's prompts costs, in all its windows if it has them."""
        whole = self._overhead + sum(map(len, values)) // 4
        return whole if windows else min(whole, self.limit)

    def shrinking(self, row: Values) -> dict[int, int]:
        """The places of the fields that may be cut, with how often each stands in one of the row's prompts."""
        counts: Counter[str] = Counter()
        for pattern in self.patterns[self.choices([row])[0]]:
            counts |= Counter(part.name for part in pattern.parts if isinstance(part, Field))
        return {self.fields.index(name): count for name, count in counts.items()}

    def room(self, row: Values) -> int:
        """The tokens that the row's longest prompt leaves free. Demonstrations do not count, since they give way."""
        return self.limit - int(self._render_queries([row], np.zeros(1, int)).sequences.ids.lengths.max())

    def choices(self, rows: Sequence[Values]) -> Array:
        return np.array([self._choices[row[-1]] for row in rows]) if self._chooser else np.zeros(len(rows), int)

    def rows_of(self, texts: Sequence[str]) -> list[Values]:
        """For each choice in turn, a row for each text, which fills all its fields."""
        if not self._chooser:
            return [(text,) * len(self.fields) for text in texts]
        return [(*[text] * (len(self.fields) - 1), choice) for choice in self._choices for text in texts]

    def render(self, rows: Sequence[Values], reserve: Array | int = 0, like: Values | None = None) -> Rendered:
        """`reserve` is the room to leave for an answer of several tokens. `like` lends all rows its demonstrations."""
        reserve = np.broadcast_to(reserve, len(rows))
        rendered = self._render_queries(rows, reserve)
        rendered = replace(rendered, unreadable=self._find_unreadable(rows, rendered))
        reserve = np.full(len(rows), self.limit) if like == NO_DEMONSTRATIONS else reserve
        return (
            self.demonstrator.add(rendered, [like] * len(rows) if like else rows, reserve)
            if self.demonstrator
            else rendered
        )

    def _count_template_content(self) -> Array:
        """Return the number of content tokens in each choice's first prompt when the fields are blank: [choices]."""
        rows = self.rows_of(["", " "])
        first_prompts = self._render_queries(rows, np.zeros(len(rows), int)).sequences.ids.take(np.arange(len(rows)))
        content, _ = self.readability.count_tokens(first_prompts)
        return content.reshape(-1, 2).max(axis=1)

    def _find_unreadable(self, rows: Sequence[Values], rendered: Rendered) -> Array:
        """Mark the rows of whose text, or of one of whose label words, the tokenizer reads nothing: [rows].

        A row whose first prompt has more content tokens than the bare template is readable. That clears nearly every
        row from the ids at hand, and only the other rows are tokenised again.
        """
        content, unknown = self.readability.count_tokens(rendered.sequences.ids.take(np.arange(len(rows))))
        suspects = content <= self._template_content[rendered.choice] + _SPLIT_TOKENS * (unknown > 0)
        if self._word_columns:  # The prompt may hold the row's label words, which would pass for its text.
            suspects[:] = True
        can_read = self.readability.can_read
        unreadable = np.zeros(len(rows), bool)
        for index in np.flatnonzero(suspects).tolist():
            texts = [rows[index][column] for column in self._text_columns]
            words = [rows[index][column] for column in self._word_columns]
            unreadable[index] = any(
                any(map(str.strip, group)) and not can_read(group) for group in (texts, *([word] for word in words))
            )
        return unreadable

    def _render_queries(self, rows: Sequence[Values], reserve: Array) -> Rendered:
        choice = self.choices(rows)
        if not self._chooser:
            return replace(self._renderers[0].render(rows, reserve), choice=choice)
        groups = rows_by_choice(choice)
        parts = [
            self._renderers[own].render([rows[at] for at in group.tolist()], reserve[group])
            for own, group in groups.items()
        ]
        # A choice has one template, but an NLI model has a pass for each label.
        places = np.concatenate([(np.arange(self.passes)[:, None] * len(rows) + g).ravel() for g in groups.values()])
        order = np.argsort(np.concatenate(list(groups.values())))
        return Rendered(
            Sequences.concatenate([part.sequences for part in parts]).take(np.argsort(places)),
            np.concatenate([part.shortened for part in parts])[order],
            np.concatenate([part.unfit for part in parts])[order],
            choice,
        )

    def _prefixes(self) -> list[tuple[int, ...]]:
        """How a causal model's prompts begin whatever the row."""
        found = [tuple(self.framing.opening)]
        if self.demonstrator is None or self.demonstrator.fixed:
            sequences = self.render(self.rows_of(["\x01a", "\u0142b"])).sequences
            for at in range(0, len(sequences), 2):
                one, other = sequences.ids.take(np.array([at, at + 1])).padded(self.limit).tolist()
                shared = next((n for n, pair in enumerate(zip(one, other, strict=True)) if pair[0] != pair[1]), 0)
                found.append(tuple(one[: max(shared - 1, 0)]))  # The last may merge with a row's first characters.
        return list(dict.fromkeys(found))


def up_to_label(export: Described) -> Callable[[Pattern], list[tuple[Part, ...]]]:
    """A language model's one prompt for a template. A causal model's ends at the slot."""

    def prompts_of(pattern: Pattern) -> list[tuple[Part, ...]]:
        if pattern.parts.count(Slot.LABEL) != 1:
            raise ToolkitError(f"The template {pattern.source!r} must have one {{label}} for a language model to fill.")
        if export.manifest.head != "causal-lm":
            return [pattern.parts]
        end = pattern.parts.index(Slot.LABEL) + 1
        start, rest = pattern.parts[:end], pattern.parts[end:]
        if field_names([rest]) or not any(isinstance(part, str) and part.strip() for part in start):
            raise ToolkitError(
                f"A causal model continues the text before {{label}}, so the template {pattern.source!r} needs its "
                "fields and some words there, as in 'Text: {text}\\nTopic: {label}'."
            )
        return [start]

    return prompts_of
