"""What every scoring method has: its prompts, and a way from the model's outputs to the labels' logits.

A scorer says which sequences to run. It never knows on what device.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import islice
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, Self

import numpy as np
from msgspec import structs

from toolkit.backends.base import MAIN, Backend
from toolkit.backends.export import ModelDescription, OutputHead, Precomputed, Problem
from toolkit.errors import ToolkitError
from toolkit.reporting import ShowStep, no_progress
from toolkit.scoring.demonstrations import Demonstrator
from toolkit.scoring.pool import ExamplePool
from toolkit.task.render import Readability, Rendered, Renderer, even_windows
from toolkit.task.spec import Calibration, Pattern, Task
from toolkit.task.template import Field, Part, Slot, TokenIds, Values, field_names
from toolkit.tokens import Array, Sequences, SpecialTokens

if TYPE_CHECKING:
    from toolkit.scoring.head import AdaptiveHead
    from toolkit.scoring.learned import CheckedRows

# Attention's memory grows with the square of the length, so a model gets longer prompts only if the task says so.
_DEFAULT_MAX_TOKENS = 2048
_CHARACTERS_PER_TOKEN = 4  # for estimating work
# A template's words may split into this many more tokens where they touch an unknown character.
_SPLIT_TOKENS = 8
_SEQUENCES_AT_ONCE = 1024  # of long rows' windows
_MOST_FOLDED_TERMS = 256  # `logaddexp` takes a logarithm for each term, which is slow among thousands of labels.
FEW_ROWS = 20  # A job of no more rows than this fits nothing to them.
NO_DEMONSTRATIONS: Values = ()  # As the `like` of `render`, it leaves the demonstrations out.

PromptsOf = Callable[[Pattern], list[tuple[Part, ...]]]

ORDER_JUMP = 3.0  # how far a score may move when its masks are filled in another order

# A class's logit, an NLI model's support for a hypothesis, a word's logit, a phrase's summed log-probability, or a
# scaled cosine.
LogitKind = Literal["class", "entailment", "word", "phrase", "cosine"]


def rows_by_choice(choices: Array) -> dict[int, Array]:
    """Return the indices of the rows that have each choice of template."""
    return {choice: np.flatnonzero(choices == choice) for choice in np.unique(choices).tolist()}


def token_limit(task: Task, model_limit: int) -> int:
    """Return the most tokens in a prompt, or raise a `ToolkitError` if the task asks for more than the model takes."""
    if task.max_tokens is not None and not 0 < task.max_tokens <= model_limit:
        raise ToolkitError(f"`max_tokens` is {task.max_tokens}; {task.model} takes from 1 to {model_limit}.")
    return task.max_tokens or min(model_limit, _DEFAULT_MAX_TOKENS)


def _framing_with_instruction(task: Task, export: ModelDescription) -> SpecialTokens:
    special_tokens = export.manifest.special_tokens
    if not task.instruction:
        return special_tokens
    instruction = export.tokenizer.encode(task.instruction.strip(), add_special_tokens=False).ids
    return structs.replace(special_tokens, opening=special_tokens.opening + instruction + special_tokens.separator)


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
        example_patterns: The templates of those examples, where they differ from a row's.

    Attributes:
        limit: The most tokens in a prompt.
        passes: The number of prompts for each row.
        prefixes: The token ids that a causal model's prompts begin with, whatever the row.
        template_tokens: The length of the longest prompt when the fields are empty, without demonstrations.
        int8_errors: The export's bounds on int8's error, for each output head.

    Raises:
        ToolkitError: If `max_tokens` is beyond the model, or leaves no room for text.
    """

    def __init__(
        self,
        task: Task,
        export: ModelDescription,
        patterns: list[list[Pattern]],
        prompts_of: PromptsOf,
        pool: ExamplePool | None = None,
        example_patterns: list[Pattern] | None = None,
    ) -> None:
        self.tokenizer = export.tokenizer
        self.limit = token_limit(task, export.manifest.max_tokens)
        self.special_tokens = _framing_with_instruction(task, export)
        self.causal = export.manifest.head == "causal-lm"
        self.int8_errors = export.manifest.int8_errors
        self.patterns = patterns
        self.fields = task.fields
        self.reader = task.reader
        self._choice_numbers = {value: number for number, value in enumerate(task.choices)}

        self._renderers = []  # one for each choice
        for group in patterns:
            prompts = [parts for pattern in group for parts in prompts_of(pattern)]
            self._renderers.append(Renderer(prompts, self.fields, self.tokenizer, self.special_tokens, self.limit))
        self.template_tokens = max(renderer.template_tokens for renderer in self._renderers)
        self.demonstrator = None
        if pool is not None:
            example_patterns = example_patterns or patterns[0]
            self.demonstrator = Demonstrator(pool, example_patterns, self.tokenizer, self.special_tokens, self.limit)
        self.sets = self.demonstrator.sets if self.demonstrator else 1
        self.passes = len(self._renderers[0].prompts) * self.sets

        self.readability = Readability(self.tokenizer, self.special_tokens.unknown)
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
        return self.limit - int(self._render_queries([row], np.zeros(1, int)).sequences.input_ids.lengths.max())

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
            np.concatenate([rendered.too_long for rendered in by_choice])[row_order],
            choices,
        )

    def _count_template_content(self) -> Array:
        """Return the number of content tokens in each choice's first prompt when the fields are blank: [choices]."""
        rows = self.rows_of(["", " "])
        first_prompts = self._render_queries(rows, np.zeros(len(rows), int)).sequences.input_ids.take(
            np.arange(len(rows))
        )
        content, _ = self.readability.count_tokens(first_prompts)
        return content.reshape(-1, 2).max(axis=1)

    def _find_unreadable(self, rows: Sequence[Values], rendered: Rendered) -> Array:
        """Mark the rows of whose text, or of one of whose label words, the tokenizer reads nothing: [rows].

        A row whose first prompt has more content tokens than the bare template is readable. That clears nearly every
        row from the ids at hand, and only the other rows are tokenised again.
        """
        content, unknown = self.readability.count_tokens(rendered.sequences.input_ids.take(np.arange(len(rows))))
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
        prefixes = [tuple(self.special_tokens.opening)]
        if self.demonstrator is None or self.demonstrator.fixed:
            sequences = self.render(self.rows_of(["\x01a", "\u0142b"])).sequences
            for index in range(0, len(sequences), 2):
                first, second = sequences.input_ids.take(np.array([index, index + 1])).padded(self.limit)
                shared = int(np.argmax(first != second))
                # The last shared token may merge with another row's first characters.
                prefixes.append(tuple(first[: max(shared - 1, 0)].tolist()))
        return list(dict.fromkeys(prefixes))


def up_to_label(export: ModelDescription) -> PromptsOf:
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
        has_words = any(isinstance(part, TokenIds) or (isinstance(part, str) and part.strip()) for part in prompt)
        if field_names([pattern.parts[end:]]) or not has_words:
            raise ToolkitError(
                f"A causal model continues the text before {{label}}, so the template {pattern.source!r} needs its "
                "fields and some words there, as in 'Text: {text}\\nTopic: {label}'."
            )
        return [prompt]

    return prompts_of


class RunModel(Protocol):
    """Runs sequences through the model, in one precision."""

    def __call__(self, sequences: Sequences, words: Array | None = None, top: int = 1) -> Array:
        """Return the model's outputs at each output position: [positions, outputs].

        Args:
            sequences: The model's inputs.
            words: For a language model, the ids of the tokens whose logits are wanted.
            top: For the vocabulary head, how many of the likeliest of `words` to give.
        """


class Logits(NamedTuple):
    """A scorer's result for some rows."""

    values: Array  # [rows, labels]
    order_margins: Array | float = np.inf  # how near each logit came to filling its masks in another order


def log_sum_exp(values: Array, axis: int = -1) -> Array:
    """Return the log of the summed exponentials along an axis, without overflow."""
    if values.shape[axis] <= _MOST_FOLDED_TERMS:
        return np.logaddexp.reduce(values, axis=axis)
    terms = np.ascontiguousarray(np.moveaxis(values, axis, -1))  # The order of summing is then the same in any batch.
    largest = np.nan_to_num(terms.max(axis=-1), posinf=0, neginf=0)
    with np.errstate(divide="ignore", over="ignore"):
        return largest + np.log(np.exp(terms - largest[..., None]).sum(axis=-1))


def log_softmax(logits: Array) -> Array:
    """Return log-probabilities over the last axis."""
    return logits - log_sum_exp(logits)[..., None]


def batch_bias(logits: Array) -> Array:
    """Return what batch calibration subtracts: each label's mean log-probability over the rows, as [labels]."""
    return log_softmax(logits).mean(axis=0)


def mean_of(arrays: Array) -> Array:
    """Return the mean over the first axis, added up in order. numpy's own order depends on the other axes' sizes."""
    return reduce(np.add, arrays) / len(arrays)


class Scorer:
    """Renders rows to sequences, and turns the model's outputs for them into one logit for each label.

    The attributes declare what a scorer can do. Other code reads those, and never tests a scorer's type.

    Attributes:
        names: One name for each logit.
        prompts: The task's prompts for the model.
        output_head: The output head that the model's graph needs.
        logit_kind: What a logit is made from. Training computes the same quantity with gradients.
        problem: What the model was trained for, if it brings its own labels.
        allows_sigmoid: Whether its single output may be a logit, as the model does not say that it is a number.
        default_calibration: The calibration for a task that names none.
        independent: Whether each logit is a yes-or-no of its own, and not relative to the others.
        separable: Whether scoring some labels costs less than scoring all.
        reads_pairs: Whether the text and the label must stand on either side of a `{sep}`.
        none_is_a_class: Whether independent logits are instead the log-odds of each label against "none".
        roles: The models that it runs, by their roles in a backend.
        sample_rows: How many rows of a corpus it wants for `fit_head`, if it has a head.
        steps: About how many times `logits` calls `run`.
        runs_per_pass: About how many sequences it runs for each prompt.
    """

    names: list[str]
    prompts: Prompts
    output_head: OutputHead = "words"
    logit_kind: LogitKind = "class"
    problem: Problem | None = None
    default_calibration: Calibration = "none"
    allows_sigmoid = False
    independent = False
    separable = False
    reads_pairs = False
    none_is_a_class = False
    roles: tuple[str, ...] = (MAIN,)
    sample_rows = 0
    steps = 1
    runs_per_pass = 1.0
    _known_bias: Array | None = None  # of `content_free`, once a run has measured it or a bundle has given it
    _demonstration_bias: Array | None = None

    @property
    def cost(self) -> float:
        """About how many sequences a row needs."""
        return self.prompts.passes * self.runs_per_pass

    @property
    def int8_error(self) -> float:
        """A bound on how far int8 moves a margin, from the export's, or infinity. It is read after `prepare`."""
        return self.prompts.int8_errors.get(self.output_head, np.inf)

    @property
    def takes_shortlists(self) -> bool:
        """Whether scoring a shortlist of the labels can save work."""
        return self.separable

    def gains_from_shortlist(self, rendered: Rendered) -> Array:
        """Mark the rows for which a shortlist that grows in a few steps costs less than all labels at once: [rows]."""
        return np.full(len(rendered.too_long), self.takes_shortlists)

    def render(self, rows: Sequence[Values], like: Values | None = None) -> Rendered:
        """Render every prompt of every row.

        Args:
            rows: Each row's field values.
            like: A row whose demonstrations all rows get, or `NO_DEMONSTRATIONS`. By default each row's are chosen.

        Returns:
            The token ids, and which rows were shortened or cannot be scored.
        """
        return self.prompts.render(rows, like=like)

    def room(self, row: Values) -> int:
        """Return how many more tokens of text the row's longest prompt could hold."""
        return self.prompts.room(row)

    def fit_head(
        self,
        sample: Sequence[Values],
        backend: Backend,
        *,
        is_random: bool,
        examples: "CheckedRows | None" = None,
        show_step: ShowStep = no_progress,
    ) -> "AdaptiveHead | None":
        """Return what the scorer learns from a sample of a corpus, if it learns anything. A plan holds that."""
        return None

    def with_head(self, head: "AdaptiveHead | None") -> Self:
        """Return the scorer that follows what `fit_head` gave."""
        return self

    def use_label_vectors(self, vectors: Mapping[str, list[float]]) -> None:
        """Compare rows with the unit vectors that training found for the labels, if the method compares vectors."""

    def prepare(self, run: RunModel) -> None:
        """Work out what all rows share, unless that is done already. It precedes `logits`, and `run` is in fp32."""

    def logits(self, rendered: Rendered, wanted: Array, run: RunModel) -> Logits:
        """Score rendered rows.

        Args:
            rendered: What `render` gave.
            wanted: Marks the logits that are needed: [rows, labels].
            run: Runs sequences through the model.

        Returns:
            A logit for each row and label. Those that are not wanted may be NaN.
        """
        raise NotImplementedError

    def content_free(self, run: RunModel, *, with_demonstrations: bool = True) -> Array:
        """Measure how much the model favours each label when the row says nothing.

        For each prompt, the labels' probabilities are averaged over the empty inputs first, and normalised after.

        Args:
            run: Runs sequences in fp32.
            with_demonstrations: Whether the prompts hold the task's demonstrations, if it has any.

        Returns:
            Log-probabilities of shape [choices, labels], where a choice is a value of `template_by`.
        """
        self.prepare(run)
        texts = ("N/A", "", "[MASK]") if self.prompts.causal else ("N/A", "")
        rows = self.prompts.rows_of(texts)
        stand_ins: Sequence[Values | None] = [NO_DEMONSTRATIONS]
        if self.prompts.demonstrator and with_demonstrations:
            stand_ins = self.prompts.demonstrator.typical_rows() or [None]
        logs = np.concatenate([self._log_probabilities(self.render(rows, like), run) for like in stand_ins])
        by_text = logs.reshape(len(logs), -1, len(texts), len(self.names))  # [prompts, choices, texts, labels]
        return log_softmax(log_sum_exp(by_text, axis=2)).mean(axis=0)

    def content_free_bias(self, run: RunModel) -> Array:
        """Return `content_free`, which is measured once, for a model whose weights do not change."""
        if self._known_bias is None:
            self._known_bias = self.content_free(run)
        return self._known_bias

    def precomputed(self, made_for: str) -> Precomputed:
        """Return what fitting has worked out from the task alone, for a bundle to keep under this digest."""
        return Precomputed(made_for, [] if self._known_bias is None else self._known_bias.tolist())

    def use_precomputed(self, precomputed: Precomputed) -> None:
        """Take over what `precomputed` gave for the same task and models."""
        if precomputed.bias:
            self._known_bias = np.array(precomputed.bias)

    def demonstration_bias(self, run: RunModel) -> Array:
        """Return the part of the content-free bias that demonstrations bring, as [labels]. It is measured once."""
        if self._demonstration_bias is None:
            self._demonstration_bias = (self.content_free(run) - self.content_free(run, with_demonstrations=False))[0]
        return self._demonstration_bias

    def _log_probabilities(self, rendered: Rendered, run: RunModel) -> Array:
        """Return each label's log-probability: [prompts, rows, labels]."""
        everything = np.ones((len(rendered.too_long), len(self.names)), bool)
        return log_softmax(self.logits(rendered, everything, run).values)[None]

    @staticmethod
    def _run_passes(rendered: Rendered, needed: Array, run: RunModel, words: Array | None = None) -> Array:
        """Run the prompts marked in `needed` [passes, rows]. Returns [passes, rows, outputs], with NaN for the rest."""
        outputs = run(rendered.sequences.take(np.flatnonzero(needed)), words)
        grid = np.full((*needed.shape, outputs.shape[1]), np.nan)
        grid[needed] = outputs
        return grid

    def _run_rows(self, rendered: Rendered, wanted: Array, run: RunModel, words: Array | None = None) -> Array:
        """Run every prompt of each row that has a wanted label. Returns [passes, rows, outputs]."""
        return self._run_passes(rendered, np.tile(wanted.any(axis=1), (self.prompts.passes, 1)), run, words)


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
    for window, tokens in even_windows(prompts.tokenizer, row[column], room):
        yield with_text(window), tokens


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

    def logits(self, wanted: Array, run: RunModel) -> Logits:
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
