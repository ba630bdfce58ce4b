"""A task's prompts for a model: each row's templates, with any instruction and demonstrations."""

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
from toolkit.tokens import Array, Framing, Sequences

# Attention's memory grows with the square of the length, so a model gets longer prompts only if the task says so.
_DEFAULT_MAX_TOKENS = 2048
_CHARACTERS_PER_TOKEN = 4  # for estimating work
# A template's words may split into this many more tokens where they touch an unknown character.
_SPLIT_TOKENS = 8
NO_DEMONSTRATIONS: Values = ()  # As the `like` of `render`, it leaves the demonstrations out.

PromptsOf = Callable[[Pattern], list[tuple[Part, ...]]]


def rows_by_choice(choices: Array) -> dict[int, Array]:
    """Return the indices of the rows that have each choice of template."""
    return {choice: np.flatnonzero(choices == choice) for choice in np.unique(choices).tolist()}


def _token_limit(task: Task, model_limit: int) -> int:
    if task.max_tokens is not None and not 0 < task.max_tokens <= model_limit:
        raise ToolkitError(f"`max_tokens` is {task.max_tokens}; {task.model} takes from 1 to {model_limit}.")
    return task.max_tokens or min(model_limit, _DEFAULT_MAX_TOKENS)


def _framing_with_instruction(task: Task, export: Described) -> Framing:
    framing = export.manifest.framing
    if not task.instruction:
        return framing
    instruction = export.tokenizer.encode(task.instruction.strip(), add_special_tokens=False).ids
    return structs.replace(framing, opening=framing.opening + instruction + framing.separator)


class Prompts:
    """Renders every prompt of every row.

    A row's *choice* is the number of the template that `template_by` picks for it, or else 0. A *pass* is one of the
    row's prompts: there is one for each template, set of demonstrations and, for an NLI model, label word.

    Args:
        task: The task.
        export: The model.
        patterns: For each choice, the templates whose logits are averaged.
        prompts_of: Gives the prompts that the scoring method makes of one template.
        pool: The examples, if the task has demonstrations.

    Attributes:
        limit: The most tokens in a prompt.
        passes: The number of prompts for each row.
        prefixes: The token ids that a causal model's prompts begin with, whatever the row.
        template_tokens: The length of the longest prompt when the fields are empty, without demonstrations.

    Raises:
        ToolkitError: If `max_tokens` is beyond the model, or leaves no room for text.
    """

    def __init__(
        self,
        task: Task,
        export: Described,
        patterns: list[list[Pattern]],
        prompts_of: PromptsOf,
        pool: Pool | None = None,
    ) -> None:
        self.tokenizer = export.tokenizer
        self.limit = _token_limit(task, export.manifest.max_tokens)
        self.framing = _framing_with_instruction(task, export)
        self.causal = export.manifest.head == "causal-lm"
        self.patterns = patterns
        self.fields = task.fields
        self.reader = task.reader
        self._choice_numbers = {value: number for number, value in enumerate(task.choices)}

        self._renderers = []  # one for each choice
        for group in patterns:
            prompts = [parts for pattern in group for parts in prompts_of(pattern)]
            self._renderers.append(Renderer(prompts, self.fields, self.tokenizer, self.framing, self.limit))
        self.template_tokens = max(renderer.template_tokens for renderer in self._renderers)
        self.demonstrator = None
        if pool is not None:
            self.demonstrator = Demonstrator(pool, patterns[0], self.tokenizer, self.framing, self.limit)
        self.sets = self.demonstrator.sets if self.demonstrator else 1
        self.passes = len(self._renderers[0].prompts) * self.sets

        self.readability = Readability(self.tokenizer, self.framing.unknown)
        every_pattern = [pattern for group in patterns for pattern in group]
        text_fields = field_names(pattern.parts for pattern in every_pattern)
        word_fields = field_names(word for pattern in every_pattern for word in pattern.candidates)
        self._text_columns = [self.fields.index(name) for name in text_fields]
        self._word_columns = [self.fields.index(name) for name in word_fields]
        self._template_content = self._count_template_content()

        self.prefixes = self._find_prefixes() if self.causal else []
        fixed_tokens = self.template_tokens + (self.demonstrator.typical_tokens if self.demonstrator else 0)
        # A cached prefix costs the model almost nothing, but each row still holds a copy of its ids.
        self._overhead = max(fixed_tokens - max(map(len, self.prefixes), default=0) * 15 // 16, 1)

    def tokens(self, values: Values, windows: bool = False) -> int:
        """Estimate how many tokens one of the row's prompts costs: in all its windows, or else truncated."""
        untruncated = self._overhead + sum(map(len, values)) // _CHARACTERS_PER_TOKEN
        return untruncated if windows else min(untruncated, self.limit)

    def truncatable_fields(self, row: Values) -> dict[int, int]:
        """Return the index of each field that may be cut, with how often it occurs in one of the row's prompts."""
        counts: Counter[str] = Counter()
        for pattern in self.patterns[self.choices([row])[0]]:
            counts |= Counter(part.name for part in pattern.parts if isinstance(part, Field))
        return {self.fields.index(name): count for name, count in counts.items()}

    def room(self, row: Values) -> int:
        """Return the tokens that the row's longest prompt leaves free. Demonstrations give way, and do not count."""
        return self.limit - int(self._render_queries([row], np.zeros(1, int)).sequences.ids.lengths.max())

    def choices(self, rows: Sequence[Values]) -> Array:
        """Return each row's choice: [rows]."""
        if not self._choice_numbers:
            return np.zeros(len(rows), int)
        return np.array([self._choice_numbers[row[-1]] for row in rows])

    def rows_of(self, texts: Sequence[str]) -> list[Values]:
        """Make up rows: for each choice in turn, one for each text, which fills all its fields."""
        if not self._choice_numbers:
            return [(text,) * len(self.fields) for text in texts]
        return [(*[text] * (len(self.fields) - 1), choice) for choice in self._choice_numbers for text in texts]

    def render(self, rows: Sequence[Values], reserve: Array | int = 0, like: Values | None = None) -> Rendered:
        """Render every prompt of every row.

        Args:
            rows: Each row's field values.
            reserve: The tokens to leave free for an answer of several tokens, for each row or for all.
            like: A row whose demonstrations all rows get, or `NO_DEMONSTRATIONS`. By default each row's are chosen.

        Returns:
            The token ids, and which rows were shortened or cannot be scored.
        """
        reserve = np.broadcast_to(reserve, len(rows))
        rendered = self._render_queries(rows, reserve)
        rendered = replace(rendered, unreadable=self._find_unreadable(rows, rendered))
        if self.demonstrator is None:
            return rendered
        if like == NO_DEMONSTRATIONS:
            reserve = np.full(len(rows), self.limit)
        return self.demonstrator.add(rendered, [like] * len(rows) if like else rows, reserve)

    def _render_queries(self, rows: Sequence[Values], reserve: Array) -> Rendered:
        """Render the rows without demonstrations."""
        choices = self.choices(rows)
        if not self._choice_numbers:
            return replace(self._renderers[0].render(rows, reserve), choice=choices)
        groups = rows_by_choice(choices)
        by_choice = [
            self._renderers[choice].render([rows[index] for index in group.tolist()], reserve[group])
            for choice, group in groups.items()
        ]
        # Put the groups' rows back in order. A choice has one template, but an NLI model has a pass for each label.
        pass_starts = np.arange(self.passes)[:, None] * len(rows)
        sequence_order = np.argsort(np.concatenate([(pass_starts + group).ravel() for group in groups.values()]))
        row_order = np.argsort(np.concatenate(list(groups.values())))
        return Rendered(
            Sequences.concatenate([rendered.sequences for rendered in by_choice]).take(sequence_order),
            np.concatenate([rendered.shortened for rendered in by_choice])[row_order],
            np.concatenate([rendered.unfit for rendered in by_choice])[row_order],
            choices,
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
        unreadable = np.zeros(len(rows), bool)
        for index in np.flatnonzero(suspects).tolist():
            unreadable[index] = self._is_unreadable(rows[index])
        return unreadable

    def _is_unreadable(self, row: Values) -> bool:
        """The texts are judged together, and each label word alone. Blank fields are for the field reader to judge."""
        groups = [[row[column] for column in self._text_columns], *([row[column]] for column in self._word_columns)]
        return any(any(map(str.strip, texts)) and not self.readability.can_read(texts) for texts in groups)

    def _find_prefixes(self) -> list[tuple[int, ...]]:
        """Find how a causal model's prompts begin, by comparing those of two rows with nothing in common."""
        prefixes = [tuple(self.framing.opening)]
        if self.demonstrator is None or self.demonstrator.fixed:
            sequences = self.render(self.rows_of(["\x01a", "\u0142b"])).sequences
            for index in range(0, len(sequences), 2):
                first, second = sequences.ids.take(np.array([index, index + 1])).padded(self.limit)
                shared = int(np.argmax(first != second))
                # The last shared token may merge with another row's first characters.
                prefixes.append(tuple(first[: max(shared - 1, 0)].tolist()))
        return list(dict.fromkeys(prefixes))


def up_to_label(export: Described) -> PromptsOf:
    """Return the `prompts_of` for a language model, which makes one prompt of a template.

    A causal model's prompt ends at the slot. The function raises `ToolkitError` for a template that does not suit.
    """

    def prompts_of(pattern: Pattern) -> list[tuple[Part, ...]]:
        if pattern.parts.count(Slot.LABEL) != 1:
            raise ToolkitError(f"The template {pattern.source!r} must have one {{label}} for a language model to fill.")
        if export.manifest.head != "causal-lm":
            return [pattern.parts]
        end = pattern.parts.index(Slot.LABEL) + 1
        prompt = pattern.parts[:end]
        has_words = any(isinstance(part, str) and part.strip() for part in prompt)
        if field_names([pattern.parts[end:]]) or not has_words:
            raise ToolkitError(
                f"A causal model continues the text before {{label}}, so the template {pattern.source!r} needs its "
                "fields and some words there, as in 'Text: {text}\\nTopic: {label}'."
            )
        return [prompt]

    return prompts_of
