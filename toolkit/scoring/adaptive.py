"""The adaptive method: a head on a sentence encoder scores every label, and an NLI model the few that are in doubt.

The head is fitted before the first output, on a random sample of 40 rows for each label, from 2,048 to 8,192. Repeats
count once, and a sample of long texts ends at two million characters. It is fitted in the device's fast precision even
with `--exact`, so that such a run has the head of a default run. A CPU and a GPU therefore fit slightly different
heads, but a resumed run keeps its head.

A row's shortlist holds the labels whose logits lie within a band below the best. Their log-odds of entailment are added
to their logits, with weights that fade to zero at the band's edge. So a row's scores never jump, and the fast tier's
promise holds against the same plan in fp32.

With `none_label`, "none" competes with the labels. It wins where a row is far from its cluster and from its label's
words, and is not entailed, so each row costs at least one NLI pass.

With `multi_label`, ridge regression predicts the teacher's log-odds, and the NLI model judges each row's likeliest
labels: on average an eighth of them, and from 3.5 to 8. A label off the shortlist scores under 0.02, and the summary
estimates how many entailed labels the shortlists hold. The encoder then runs in fp32.

A task with no model gets entailment alone if it has a `template`, `calibration`, `template_by`, `spans`, `range`, label
words from the row, only one label, or `multi_label` with up to eight labels and no examples.

From 1,000 labels, their words are embedded in the fast precision. Above 4,096, the labels' own vectors make the head,
since a sample would hold too few rows of each. From 5,000, if the `hnsw` extra is installed on every worker, an HNSW
index finds each row's 80 nearest labels, and the others share one lower score that is estimated from 256 of them.
Search stays exact with a `prior`, with examples among competing labels, and under a frozen head.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, product
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from msgspec import structs

from toolkit.backends.base import ENCODER, MAIN, Backend
from toolkit.backends.export import Export, ModelDescription, Precision, Precomputed
from toolkit.errors import ToolkitError
from toolkit.reporting import ShowStep, no_progress
from toolkit.scoring import neighbours, similarity
from toolkit.scoring.embedding import Embedder, EncoderInputs
from toolkit.scoring.entailment import DEFAULT_TEMPLATE, Entailment
from toolkit.scoring.head import AdaptiveHead, Checked, MultiLabelHead, SingleLabelHead, shortlist_weights
from toolkit.scoring.learned import CheckedRows, fingerprint
from toolkit.scoring.scorer import FEW_ROWS, Logits, RunModel, Scorer, Windowed, mean_of
from toolkit.task.render import Rendered
from toolkit.task.spec import Pattern, Task
from toolkit.task.template import Values, row_key
from toolkit.tokens import Array, Sequences

if TYPE_CHECKING:
    from toolkit.scoring.head_fitting import Sample, Teacher

_SAMPLE_ROWS = 2048, 8192  # the fewest that are wanted, and the most
_SAMPLE_ROWS_PER_LABEL = 40
_SAMPLE_CHARACTERS = 2_000_000  # A sample of long texts ends here, once it has `_FEWEST_LONG_ROWS`.
_FEWEST_LONG_ROWS = 300
_FAST_FROM_ROWS = 200  # A smaller sample does not repay loading the fast graphs.
_FAST_FROM_LABELS = 1000  # Fewer labels are embedded in fp32.
_MOST_CLUSTERED_LABELS = _SAMPLE_ROWS[1] // 2  # With more, even the largest sample teaches next to nothing.
HNSW_FROM_LABELS = 5000  # With fewer, exact search is as fast.
_PAIRS_AT_ONCE = 2048
_FEWEST_SHORTLISTED_LABELS = 9  # With fewer independent labels, the encoder would cost about what it saves.
_WORD_FIELD = "adaptive_label_word"
_LABEL_TEXTS = ("This is about {}.", "{}")

Run = Callable[..., Array]  # `Backend.run`, with a precision


def why_unsuited(task: Task) -> str:
    """Return why the adaptive method cannot follow a task, or an empty string if it can."""
    if len(task.labels) < 2:
        return "it has fewer than two labels"
    if task.has_row_words:
        return "its labels' words come from each row"
    if task.calibration not in (None, "none"):
        return "it sets `calibration`"
    for key in ("template_by", "spans", "range", "demonstrations"):
        if getattr(task, key):
            return f"it sets `{key}`"
    return ""


def why_not_default(task: Task, has_examples: bool = False) -> str:
    """Return why a task that names no model is better served by entailment alone, or an empty string if it is not."""
    if task.template:
        return "it has its own template"
    if task.multi_label and len(task.labels) < _FEWEST_SHORTLISTED_LABELS and not has_examples:
        return "it judges a few labels, each on its own"
    return why_unsuited(task)


def fitting_precision(rows: int, backend: Backend, roles: Sequence[str]) -> Precision:
    """Return the precision in which the models with these roles read a sample of so many rows."""
    fast = backend.device.fast
    return fast if rows >= _FAST_FROM_ROWS and all(backend.supports(fast, role) for role in roles) else "fp32"


def _plain_words(pattern: Pattern) -> list[list[str]]:
    return [["".join(map(str, word)).strip() for word in words] for words in pattern.words.values()]


def _reporting(run: Run, expected: float, step: str, show_step: ShowStep) -> Run:
    """Return a `run` that shows a step, with the share of the expected number of sequences that has been run."""
    done = 0.0

    def run_and_report(sequences: Sequences, *arguments: object) -> Array:
        def on_batch(share: float) -> None:
            nonlocal done
            done += share * len(sequences)
            show_step(f"{step} {min(done / expected, 1):.0%}")

        return run(sequences, *arguments, on_batch=on_batch)

    return run_and_report


class PairScorer:
    """Scores chosen pairs of a row and a label with an NLI model, and renders no others.

    Each pair is given to `Entailment` as a row of its own, with the label's word in a further field.

    Args:
        task: A task whose labels have fixed words.
        export: The NLI model.
    """

    def __init__(self, task: Task, export: ModelDescription) -> None:
        self._reads_windows = task.long_text != "truncate"
        self._templates = []
        for pattern in task.patterns(DEFAULT_TEMPLATE)[0]:
            labels = {"any": f"{{{_WORD_FIELD}}}"}
            pair_task = structs.replace(task, template=pattern.source, labels=labels, multi_label=True, none_label=None)
            scorer = Entailment(pair_task, export)
            scorer.independent = task.multi_label  # This decides how a long text's windows are pooled.
            columns = [task.fields.index(name) for name in pair_task.fields[:-1]]
            self._templates.append((scorer, columns, _plain_words(pattern)))

    def log_odds(self, rows: Sequence[Values], wanted: Array, run: RunModel) -> Array:
        """Return the log-odds of entailment for each label's best word, averaged over the task's templates.

        Args:
            rows: Each row's field values.
            wanted: Marks the pairs to score, among the first rows: [rows, labels].
            run: Runs sequences through the NLI model.

        Returns:
            An array of the same shape, with 0 for the other pairs.
        """
        pairs = np.argwhere(wanted).tolist()
        log_odds = np.zeros(wanted.shape)
        for start in range(0, len(pairs), _PAIRS_AT_ONCE):
            chunk = pairs[start : start + _PAIRS_AT_ONCE]
            by_template = []
            for scorer, columns, words in self._templates:
                pair_rows = [
                    (*(rows[row][column] for column in columns), word) for row, label in chunk for word in words[label]
                ]
                windowed = Windowed(scorer, pair_rows, self._reads_windows)
                by_word = windowed.logits(np.ones((len(pair_rows), 1), bool), run).values[:, 0]
                word_counts = np.array([len(words[label]) for _, label in chunk])
                by_template.append(np.maximum.reduceat(by_word, np.cumsum(word_counts) - word_counts))
            log_odds[tuple(np.transpose(chunk))] = mean_of(np.array(by_template))
        return log_odds


@dataclass(frozen=True, kw_only=True)
class _RenderedRows(Rendered):
    """Rows as the encoder reads them. The NLI model's prompts are rendered once the shortlists are known."""

    rows: Sequence[Values]
    inputs: EncoderInputs
    vectors: dict[int, Array] = field(default_factory=dict)  # in fp32, of the rows that have been embedded in that


class _Embedded(NamedTuple):
    """Rows that the encoder can read, their vectors, and what asks the NLI model about them."""

    rows: list[Values]
    vectors: Array
    teacher: "Teacher"


class Adaptive(Scorer):
    """Scores rows under a head, which `fit_head` fits to a corpus and `with_head` puts in place.

    Args:
        task: A task with labels.
        export: An NLI model.
        encoder: A sentence encoder.

    Raises:
        ToolkitError: If the task does not suit the method or the NLI model.
    """

    logit_kind = "entailment"
    reads_pairs = True
    roles = (MAIN, ENCODER)
    steps = 2

    def __init__(self, task: Task, export: ModelDescription, encoder: Export) -> None:
        if reason := why_unsuited(task):
            raise ToolkitError(f"The adaptive method cannot follow this task: {reason}. Remove `encoder`.")
        self.names = list(task.labels)
        self.independent = task.multi_label or task.none_label is not None
        self.none_is_a_class = self.independent and not task.multi_label
        self.separable = task.multi_label
        self.sample_rows = int(np.clip(_SAMPLE_ROWS_PER_LABEL * len(self.names), *_SAMPLE_ROWS))
        if len(self.names) > _MOST_CLUSTERED_LABELS:
            self.sample_rows = _SAMPLE_ROWS[0]
        self._task = task
        self._entailment = Entailment(task, export)
        self.prompts = self._entailment.prompts
        self._passes_per_label = self.prompts.passes / len(self.names)
        self._pairs = PairScorer(task, export)
        self._embedder = Embedder(encoder, windows=task.long_text != "truncate", max_tokens=task.max_tokens)
        self._log_prior = np.log([(task.prior or {}).get(name, 1.0) for name in self.names])
        self._label_vectors: tuple[Array, float] | None = None  # with the encoder's scale for cosines
        self._head: AdaptiveHead | None = None
        self._head_for_few: tuple[tuple[bool, CheckedRows | None], AdaptiveHead] | None = None  # with its arguments

    @property
    def cost(self) -> float:
        """About how many sequences a row needs."""
        return 1 + self._passes_per_label * (self._head.passes if self._head else 4 if self.separable else 1)

    def with_head(self, head: AdaptiveHead | None) -> Self:
        """Return a copy that scores rows under this head."""
        other = copy(self)
        other._head = head
        return other

    def fit_head(
        self,
        sample: Sequence[Values],
        backend: Backend,
        *,
        is_random: bool,
        examples: CheckedRows | None = None,
        show_step: ShowStep = no_progress,
    ) -> AdaptiveHead:
        """Fit a head to a sample of a corpus.

        The models run in the device's fast precision, whatever the plan's will be. So a run in fp32 has the same head
        as a default run.

        Args:
            sample: The rows. Repeats count once.
            backend: Runs both models.
            is_random: Whether the rows are drawn from the whole corpus, and are not just its first.
            examples: Rows with their right answers, if there are any.
            show_step: Hears which model is at work, and how far it has come.
        """
        rows = self._affordable(list(dict.fromkeys(sample)))
        if len(rows) > FEW_ROWS:
            return self._fit_to_rows(rows, backend, is_random, examples, show_step)
        # So few rows teach nothing, and all such calls share one head.
        if self._head_for_few is None or self._head_for_few[0] != (is_random, examples):
            self._head_for_few = (is_random, examples), self._fit_to_rows([], backend, is_random, examples, show_step)
        return self._head_for_few[1]

    def _fit_to_rows(
        self, rows: list[Values], backend: Backend, is_random: bool, examples: CheckedRows | None, show_step: ShowStep
    ) -> AdaptiveHead:
        from toolkit.scoring import head_fitting

        precision = fitting_precision(len(rows) + len(examples.rows if examples else ()), backend, self.roles)
        # Under the exports' bounds a small job too is answered in int8, from the outputs that fitting leaves.
        if rows and backend.device.fast == "int8" and max(super().int8_error, self._embedder.int8_error) < np.inf:
            precision = fitting_precision(_FAST_FROM_ROWS, backend, self.roles)
        embed = partial(self._embed, backend=backend, precision=precision, show_step=show_step)
        embedded = embed(rows)
        vectors_of = head_fitting.Sample(embedded.vectors, *self.embed_labels(backend, show_step), is_random)
        if examples:
            head = self._fit_to_examples(embedded, vectors_of, examples, embed(examples.rows))
        else:
            head = self._fit_to_sample(vectors_of, embedded.teacher)
        show_step("")
        return structs.replace(head, uses_hnsw=self._suits_hnsw(head))

    def _suits_hnsw(self, head: AdaptiveHead) -> bool:
        """The search knows neither biases nor priors, which could favour a label that is far from the row."""
        has_biases = any(head.linear.biases) or self._task.prior
        return len(self.names) >= HNSW_FROM_LABELS and not has_biases and neighbours.has_hnswlib()

    def _embed(self, rows: list[Values], backend: Backend, precision: Precision, show_step: ShowStep) -> _Embedded:
        vectors = np.zeros((0, self._embedder.dimensions), np.float32)
        if rows:
            inputs = self._embedder.render(list(map(" ".join, rows)))
            encode = partial(backend.run, precision="fp32" if self.separable else precision, model=ENCODER)
            encode_and_report = _reporting(encode, len(inputs.sequences), "embedding rows", show_step)
            vectors = self._embedder.vectors(inputs, encode_and_report)
            usable = np.flatnonzero(~inputs.unreadable & np.isfinite(vectors).all(axis=1))
            rows, vectors = [rows[index] for index in usable], vectors[usable]

        def teacher(wanted: Array) -> Array:
            tokens = [self.prompts.tokens(row, self._task.long_text != "truncate") for row in rows[: len(wanted)]]
            pairs = wanted.sum(axis=1) @ np.ceil(np.divide(tokens, self.prompts.limit))
            run = partial(backend.run, precision=precision)
            run_and_report = _reporting(run, pairs * self._passes_per_label, "asking the NLI model", show_step)
            return self._pairs.log_odds(rows, wanted, run_and_report)

        return _Embedded(rows, vectors, teacher)

    def _fit_to_sample(self, sample: "Sample", teacher: "Teacher") -> AdaptiveHead:
        from toolkit.scoring import head_fitting

        if self._task.multi_label:
            return head_fitting.fit_multi_label(sample, teacher)
        return head_fitting.fit_single_label(
            sample, teacher, has_none=self.none_is_a_class, learns_shares=not self._task.prior
        )

    def _fit_to_examples(
        self, corpus: _Embedded, sample: "Sample", examples: CheckedRows, embedded: _Embedded
    ) -> AdaptiveHead:
        """Improve the sample's head by the examples that the encoder could read, and record all their answers."""
        from toolkit.scoring import example_fitting

        answers = [examples.answers[fingerprint(row)] for row in embedded.rows]
        given = [{*answer} if isinstance(answer, list) else {answer} for answer in answers]
        targets = np.array([[name in names for name in self.names] for names in given], bool)
        targets = targets.reshape(len(answers), len(self.names))
        no_rows = sample._replace(vectors=sample.vectors[:0])
        needs_teacher = self.independent or not example_fitting.are_plentiful(targets)
        head = self._fit_to_sample(sample if needs_teacher else no_rows, corpus.teacher)

        validation = None
        vectors_of = example_fitting.ExampleVectors(embedded.vectors, targets)
        if answers and isinstance(head, MultiLabelHead):
            head, validation = example_fitting.improve_multi_label(head, vectors_of, embedded.teacher)
        elif answers and isinstance(head, SingleLabelHead):
            # The start of a stream may be one-sided, which would pull the clusters away from their examples.
            is_other = [sample.is_random and fingerprint(row) not in examples.answers for row in corpus.rows]
            others = sample._replace(vectors=sample.vectors[np.array(is_other, bool)])
            head, validation = example_fitting.improve_single_label(head, others, vectors_of, embedded.teacher)
        lacking = list(compress(self.names, ~targets.any(axis=0)))
        return structs.replace(
            head,
            description=f"fitted to {len(answers):,} examples and {len(corpus.rows):,} rows of the corpus",
            unfit_share=0.0,  # The examples may show that a label fits rows which its words do not.
            checked=Checked(examples.answers, validation, lacking, examples.added, examples.chosen),
        )

    @staticmethod
    def _affordable(rows: list[Values]) -> list[Values]:
        """Return the rows in the random order of their hashes, and fewer of them if they are long."""
        rows = sorted(rows, key=row_key)
        characters = np.cumsum([sum(map(len, row)) for row in rows])
        return rows[: max(int(np.searchsorted(characters, _SAMPLE_CHARACTERS)), _FEWEST_LONG_ROWS)]

    def embed_labels(self, backend: Backend, show_step: ShowStep = no_progress) -> tuple[Array, float]:
        """Return the labels' unit vectors, [labels, dimensions], and the encoder's scale from cosines to logits."""
        if self._label_vectors is None:
            encode = partial(backend.run, precision="fp32", model=ENCODER)
            texts: list[list[str]] = [[] for _ in self.names]
            for pattern in self.prompts.patterns[0]:
                for label_texts, words in zip(texts, _plain_words(pattern), strict=True):
                    label_texts += [text.format(word) for text, word in product(_LABEL_TEXTS, words)]
            fast = backend.device.fast
            is_fast = len(self.names) >= _FAST_FROM_LABELS and backend.supports(fast, ENCODER)
            encode_labels = partial(encode, precision=fast if is_fast else "fp32")
            encode_and_report = _reporting(encode_labels, sum(map(len, texts)), "embedding labels", show_step)
            vectors = similarity.embed_labels(self._embedder, texts, encode_and_report)
            self._label_vectors = vectors, similarity.logit_scale(self._embedder, encode)
        return self._label_vectors

    def precomputed(self, made_for: str) -> Precomputed:
        assert self._label_vectors is not None
        vectors, scale = self._label_vectors
        return Precomputed(made_for, label_vectors=vectors.astype("<f4").tobytes(), cosine_scale=scale)

    def use_precomputed(self, precomputed: Precomputed) -> None:
        vectors = np.frombuffer(precomputed.label_vectors, "<f4").reshape(len(self.names), -1)
        self._label_vectors = vectors, precomputed.cosine_scale

    @property
    def int8_error(self) -> float:
        assert self._head is not None
        return self._head.margin_error(self._embedder.int8_error, super().int8_error)

    def render(self, rows: Sequence[Values], like: Values | None = None) -> Rendered:
        inputs = self._embedder.render(list(map(" ".join, rows)))
        unreadable = inputs.unreadable.copy()
        for index in np.flatnonzero(unreadable).tolist():
            unreadable[index] = not self.prompts.readability.can_read(rows[index])
        nowhere = np.zeros(len(rows), bool)
        choices = np.zeros(len(rows), int)
        return _RenderedRows(
            inputs.sequences, inputs.shortened, nowhere, choices, unreadable=unreadable, rows=rows, inputs=inputs
        )

    def logits(self, rendered: Rendered, wanted: Array, run: RunModel) -> Logits:
        assert isinstance(rendered, _RenderedRows)
        assert self._head is not None
        indices = np.flatnonzero(wanted.any(axis=1))
        values = np.full(wanted.shape, np.nan)
        if isinstance(self._head, MultiLabelHead):
            values[indices] = self._independent_logits(self._head, rendered, indices, wanted[indices], run)
        else:
            values[indices] = self._competing_logits(self._head, rendered, indices, run)
        return Logits(values)

    def _competing_logits(self, head: SingleLabelHead, rendered: _RenderedRows, indices: Array, run: Run) -> Array:
        inputs = rendered.inputs.take(indices)
        vectors = self._embedder.vectors(inputs, partial(run, model=ENCODER))
        logits = head.logits(vectors)
        weights = np.nan_to_num(shortlist_weights(logits + self._log_prior, head.band))
        # A row that only the NLI model can read, such as one of emoji, is left to that.
        logits[inputs.unreadable] = 0
        weights[inputs.unreadable] = 1
        rows = [rendered.rows[index] for index in indices]
        return head.combine(vectors, logits, weights, self._pairs.log_odds(rows, head.needs_entailment(weights), run))

    def _independent_logits(
        self, head: MultiLabelHead, rendered: _RenderedRows, indices: Array, wanted: Array, run: Run
    ) -> Array:
        """The encoder runs in fp32 for every tier, since a label's place on a shortlist may decide its answer."""
        missing = np.setdiff1d(indices, list(rendered.vectors))
        encode = partial(run, model=ENCODER, precision="fp32")
        rendered.vectors.update(
            zip(missing, self._embedder.vectors(rendered.inputs.take(missing), encode), strict=True)
        )
        vectors = np.array([rendered.vectors[index] for index in indices])
        logits = head.logits(vectors)
        listed = head.shortlists(logits) | rendered.inputs.unreadable[indices, None]
        rows = [rendered.rows[index] for index in indices]
        log_odds = np.where(listed, self._pairs.log_odds(rows, listed & wanted, run), head.unlisted(logits))
        return head.corrected(vectors, log_odds)

    def content_free(self, run: RunModel, *, with_demonstrations: bool = True) -> Array:
        """Measure how much the NLI model favours each label when the row says nothing. See `Scorer.content_free`."""
        return self._entailment.content_free(run)
