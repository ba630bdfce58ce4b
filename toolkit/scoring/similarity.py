"""Similarity scoring: a sentence encoder embeds each row once, and the label with the nearest vector wins.

The default templates are `{text}{sep}This is about {label}.` and `{text}{sep}{label}`. What stands before the last
`{sep}` is embedded for each row, and what follows it once for each label word, so neither that part nor a word may hold
a field. A label's vector is the normalised mean over its words and the templates. Templates that read the row
differently cost a pass each.

A logit is the cosine times `20 / (1 - c)`, where `c` is the encoder's mean cosine among eight built-in unrelated
sentences. That is about 60 for E5 and 21 for MiniLM. Of the values from 12 to 40, 20 gave a log loss near the lowest
for both on eight sets' training files. A score is still only a rough probability, which can be 20 points off.

An encoder keeps the pooling (mean or first token), default prompt and length limit that sentence-transformers saved.
The E5 models need the prompt `query: `, which their files do not state. They get it by their name, so a local copy's
folder must have the model's name, such as `e5-base-v2`.
"""

import threading
from collections.abc import Callable, Mapping
from itertools import chain

import numpy as np
from msgspec import structs

from toolkit.backends.base import MAIN
from toolkit.backends.export import Export, ModelDescription
from toolkit.errors import ToolkitError
from toolkit.scoring.cloze import check_label_words
from toolkit.scoring.embedding import Embedder, cosines, diameter, normalise
from toolkit.scoring.scorer import Logits, Prompts, RunModel, Scorer, mean_of, rows_by_choice
from toolkit.task.render import Rendered
from toolkit.task.spec import Pattern, Task
from toolkit.task.template import Field, Part, Slot, merge_text
from toolkit.tokens import Array, Sequences

DEFAULT_TEMPLATES = ("{text}{sep}This is about {label}.", "{text}{sep}{label}")

# The logit of a text's own vector, less that of an unrelated text's.
LOGIT_RANGE = 20.0
_UNRELATED_TEXTS = (
    "The ferry leaves the harbour at dawn.",
    "how do i reset my password",
    "Prices rose faster than wages last year.",
    "What a dull and overlong novel!",
    "Add the flour, then stir in two eggs.",
    "She sprained her ankle in the second half.",
    "Which planet has the most moons?",
    "The court adjourned the hearing until May.",
)


def logit_scale(embedder: Embedder, run: Callable[[Sequences], Array]) -> float:
    """Return the factor that turns an encoder's cosines into logits.

    Encoders use different parts of the range: unrelated texts have a cosine of about 0.7 under E5, and about 0 under
    most others. The factor makes that distance the same number of logits for every encoder.

    Args:
        embedder: The encoder.
        run: Runs sequences through it in fp32.
    """
    vectors = embedder.vectors(embedder.render(_UNRELATED_TEXTS), run)
    unrelated = cosines(vectors, vectors)[np.triu_indices(len(vectors), 1)].mean()
    return LOGIT_RANGE / max(1 - float(unrelated), 1e-3)


def embed_labels(embedder: Embedder, by_label: list[list[str]], run: Callable[[Sequences], Array]) -> Array:
    """Return the mean direction of each label's texts: [labels, dimensions]. `run` runs the encoder."""
    inputs = embedder.render([text for texts in by_label for text in texts])
    counts = np.array([len(texts) for texts in by_label])
    return normalise(np.add.reduceat(embedder.vectors(inputs, run), np.cumsum(counts) - counts))


def _row_parts(pattern: Pattern) -> tuple[Part, ...]:
    """Return what stands before the template's last `{sep}`, which is embedded for each row."""
    separators = [index for index, part in enumerate(pattern.parts) if part is Slot.SEP]
    parts = pattern.parts[: separators[-1]] if separators else ()
    if Slot.LABEL in parts or not any(isinstance(part, Field) for part in parts):
        raise ToolkitError(
            f"A sentence encoder reads the row and the label apart, so the template {pattern.source!r} needs its "
            f"fields before a {{sep}} and {{label}} after it, as in {DEFAULT_TEMPLATES[0]!r}."
        )
    return parts


def _label_texts(pattern: Pattern) -> list[list[str]]:
    """Return what stands after the template's last `{sep}`, for each word of each label."""
    start = len(_row_parts(pattern)) + 1
    filled = [[pattern.filled(word)[start:] for word in words] for words in pattern.words.values()]
    if not all(isinstance(part, str) for words in filled for parts in words for part in parts):
        raise ToolkitError(
            f"A sentence encoder reads each label once for all rows, so in {pattern.source!r} neither the labels' "
            "words nor the text after {sep} may hold a field or {soft}. Use an NLI model for this task."
        )
    return [["".join(map(str, parts)).strip() for parts in words] for words in filled]


def _texts_by_row_parts(patterns: list[Pattern]) -> dict[tuple[Part, ...], list[list[str]]]:
    """Gather each label's texts over the templates that read a row alike, which then share one pass."""
    gathered: dict[tuple[Part, ...], list[list[str]]] = {}
    for pattern in patterns:
        by_label = gathered.setdefault(_row_parts(pattern), [[] for _ in pattern.words])
        for texts, more in zip(by_label, _label_texts(pattern), strict=True):
            texts += more
    return gathered


def default_label_texts(task: Task) -> list[list[str]]:
    """Return the texts that stand for each of a task's labels under the default templates."""
    plain_task = Task(labels=task.labels, template=list(DEFAULT_TEMPLATES))
    (by_label,) = _texts_by_row_parts(plain_task.patterns(DEFAULT_TEMPLATES[0])[0]).values()
    return by_label


class Similarity(Scorer):
    """Gives each label the scaled cosine of the row's vector and the label's.

    A label's vector is the mean over its words and the task's templates. Where templates read the row differently,
    the row gets a pass for each reading, and the logits are averaged.

    Args:
        task: A task with labels.
        export: A sentence encoder.

    Raises:
        ToolkitError: If a template does not keep the row and the label apart, or a label word cannot be read.
    """

    logit_kind = "cosine"
    reads_pairs = True

    def __init__(self, task: Task, export: ModelDescription) -> None:
        assert isinstance(export, Export)  # Training never takes a model as a sentence encoder.
        if not task.template and not task.spans:
            task = structs.replace(task, template=list(DEFAULT_TEMPLATES))
        patterns = task.patterns(DEFAULT_TEMPLATES[0])
        self.names = list(task.labels)
        self._embedder = Embedder(export, MAIN)
        self._texts = [_texts_by_row_parts(group) for group in patterns]  # for each choice

        def prompts_of(pattern: Pattern) -> list[tuple[Part, ...]]:
            group = next(group for group in patterns if any(other is pattern for other in group))
            first_alike = next(other for other in group if _row_parts(other) == _row_parts(pattern))
            return [merge_text([export.manifest.prompt, *_row_parts(pattern)])] if first_alike is pattern else []

        self.prompts = Prompts(task, export, patterns, prompts_of)
        check_label_words(self.prompts, allow_unknown_tokens=True)
        self._label_vectors: list[list[Array]] = []  # for each choice and pass: [labels, dimensions]
        self._trained_vectors: Mapping[str, list[float]] = {}
        self._scale = 0.0
        self._preparing = threading.Lock()

    def use_label_vectors(self, vectors: Mapping[str, list[float]]) -> None:
        self._trained_vectors = vectors

    @property
    def int8_error(self) -> float:
        return super().int8_error * self._scale * max(map(diameter, chain.from_iterable(self._label_vectors)))

    def prepare(self, run: RunModel) -> None:
        with self._preparing:
            if not self._label_vectors:
                self._scale = logit_scale(self._embedder, run)
                self._label_vectors = [
                    [self._vectors_of(by_label, run) for by_label in by_pass.values()] for by_pass in self._texts
                ]

    def _vectors_of(self, by_label: list[list[str]], run: RunModel) -> Array:
        pairs = zip(self.names, embed_labels(self._embedder, by_label, run), strict=True)
        return np.array([self._trained_vectors.get(name, vector) for name, vector in pairs], np.float32)

    def logits(self, rendered: Rendered, wanted: Array, run: RunModel) -> Logits:
        vectors = normalise(self._run_rows(rendered, wanted, run))  # [passes, rows, dimensions]
        logits = np.empty(wanted.shape)
        for choice, rows in rows_by_choice(rendered.choice).items():
            passes = zip(vectors[:, rows], self._label_vectors[choice], strict=True)
            logits[rows] = self._scale * mean_of(np.array([cosines(*pair) for pair in passes]))
        return Logits(logits)
