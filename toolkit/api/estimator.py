"""`TextClassifier`: a `Labeler` as a scikit-learn estimator."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d

from toolkit.api import bundles
from toolkit.api.examples import is_table
from toolkit.api.labeler import Labeler, label_task
from toolkit.api.pickling import with_loaded_models
from toolkit.corpus.frames import TableSource, column_name
from toolkit.corpus.source import StrPath, find_text_field
from toolkit.errors import UsageError
from toolkit.task.answers import plain
from toolkit.task.spec import Task
from toolkit.task.template import Unusable
from toolkit.tokens import Array

log = logging.getLogger(__name__)

_GOLD = "the label that y gives"  # a field's name, which no row of X has
_ROWS_TO_FIND_TEXT = 500


class InvalidInput(UsageError, ValueError):
    """Bad arguments to the estimator. Code that is written for scikit-learn expects a ValueError."""


class TextClassifier(ClassifierMixin, BaseEstimator):
    """Classifies texts from label names, from examples, or from both, as a scikit-learn estimator.

    Its copies share their loaded models, so cross-validation loads those once.

    Args:
        labels: The labels' names, or a mapping from each class, of any type, to the words that stand for it. By
            default, the classes are those in `y`. A list in sorted order also names the class numbers 0, 1 and so on.
        model: A Hugging Face model or a folder. By default the adaptive method is used, which alone learns from `y`.
        encoder: A sentence encoder for the adaptive method. `model` must then be an NLI model.
        template: The prompt, or several whose scores are averaged.
        text_field: The text's column, where `X` is a table or holds mappings.
        device: "auto", "cpu", "cuda", or chosen GPUs such as "cuda:0,1".
        threads: The CPU's workers. By default, one for each allowed core.
        exact: Whether to use fp32 alone.

    Attributes:
        classes_: The classes in sorted order, which is that of `predict_proba`'s columns.
        class_prior_: Each class's share of the examples, with one more counted for each.
        labeler_: The fitted `Labeler`.
        plan_: What it learned from `X`.

    Example:
        >>> TextClassifier(labels=["sports", "business"]).fit(texts).predict(["They won 3-2."])
        array(['sports'], dtype='<U8')
    """

    def __init__(
        self,
        labels: Sequence[str] | Mapping[Any, str | list[str]] | None = None,
        *,
        model: StrPath | None = None,
        encoder: StrPath | None = None,
        template: str | Sequence[str] | None = None,
        text_field: str | None = None,
        device: str = "auto",
        threads: int | None = None,
        exact: bool = False,
    ) -> None:
        self.labels = labels
        self.model = model
        self.encoder = encoder
        self.template = template
        self.text_field = text_field
        self.device = device
        self.threads = threads
        self.exact = exact

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.one_d_array = True
        tags.input_tags.two_d_array = tags.target_tags.required = False
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        """Adapt to some texts, and learn from those that have a class.

        Args:
            X: Texts, mappings, or a table.
            y: Each row's class, for up to 10,000 rows. None or NaN marks a row that has none. So does -1, where
                `labels` or the other values show that it is no class.

        Returns:
            This estimator.

        Raises:
            ValueError: `X` has no text, or `y` does not go with `X` or with `labels`.
            ToolkitError: A model cannot be loaded, or does not suit the task.
        """
        X = X if hasattr(X, "__len__") else list(X)
        targets = [] if y is None else _targets(y, self.labels)
        names, words = _classes(self.labels, list(dict.fromkeys(value for value in targets if value is not None)))
        task = label_task(words, self.model, self.encoder, self.template)
        rows, text_field = self._rows(X, task)
        check_consistent_length(rows, targets or None)
        read = task.reader(text_field)
        texts = list(map(read, rows))
        if all(isinstance(values, Unusable) for values in texts):
            raise InvalidInput(f"X has no text to fit to{f': {texts[0]}' if texts else ''}. Check X and `text_field`.")
        examples = [
            {**({text_field or task.fields[0]: row} if isinstance(row, str) else row), _GOLD: names[target]}
            for row, values, target in zip(rows, texts, targets, strict=False)
            if target is not None and not isinstance(values, Unusable)
        ]
        self.labeler_ = self._labeler(task, examples, text_field)
        self.plan_ = self.labeler_.fit(rows, text_field=text_field)
        self.classes_ = np.array(sorted(names))
        self._names = [names[value] for value in sorted(names)]
        counts = np.array([targets.count(value) + 1 for value in sorted(names)])
        self.class_prior_ = counts / counts.sum()
        self._text_field = text_field
        return self

    def predict_proba(self, X: Any) -> Array:
        """Return each row's probability of each of `classes_`. A row with no text gets `class_prior_`, with a warning.

        Raises:
            ValueError: No row of `X` can be scored, or the estimator is not fitted.
        """
        check_is_fitted(self)
        rows, text_field = self._rows(X, self.labeler_.task, self._text_field)
        probabilities = np.tile(self.class_prior_, (len(rows), 1))
        errors = []
        for position, prediction in enumerate(self.labeler_.label(rows, text_field=text_field, plan=self.plan_)):
            if prediction.scores is None:
                errors.append(prediction.error)
            else:
                probabilities[position] = [prediction.scores[name] for name in self._names]
        if errors and len(errors) == len(rows):
            raise InvalidInput(f"No row of X can be scored: {errors[0]}. Check X and `text_field`.")
        if errors:
            log.warning("%s rows get the classes' prior. In the first, %s.", f"{len(errors):,}", errors[0])
        return probabilities / probabilities.sum(axis=1, keepdims=True)  # The scores are rounded.

    def predict(self, X: Any) -> Array:
        """Return each row's likeliest class. See `predict_proba`."""
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def _labeler(self, task: Task, examples: list[dict[str, Any]], text_field: str | None) -> Labeler:
        if examples and not task.encoder and (task.model or task.template):
            log.warning("Only the adaptive method learns from y, so y just names the classes. To learn, add `encoder`.")
            examples = []
        checked = bundles.given_examples(examples, _GOLD, None, text_field) if examples else None
        assets = with_loaded_models(bundles.load_task(task, self.device, checked), self.device, self.threads)
        return Labeler(assets, device=self.device, threads=self.threads, exact=self.exact)

    def _rows(self, X: Any, task: Task, fitted_field: str | None = None) -> tuple[list[Any], str | None]:
        """Return the rows of `X` as texts or mappings, and the field that `{text}` reads in those."""
        text_field = fitted_field or self.text_field
        if is_table(X):
            source = TableSource(X)
            text_field = column_name(text_field)
            rows = list(source.rows())
            if text_field is None and len(source.frame.names) == len(task.fields) == 1:
                text_field = source.frame.names[0]
            text_field = find_text_field(source, rows[:_ROWS_TO_FIND_TEXT], task.fields, text_field)
            return [row.fields for row in rows], text_field
        if isinstance(X, str | bytes | Mapping) or not isinstance(X, Iterable):
            raise InvalidInput(f"X is a {type(X).__name__}. Give a list of texts, an array of them, or a table.")
        if getattr(X, "ndim", 1) > 1:
            return column_or_1d(X).tolist(), text_field
        return X.to_pylist() if hasattr(X, "to_pylist") else list(X), text_field


def _targets(y: Any, labels: Any) -> list[Any]:
    """Return each row's class as a Python value, or None for a row that has none."""
    values = column_or_1d(np.asarray(y, dtype=object), warn=True).tolist()
    values = [value.item() if isinstance(value, np.generic) else value for value in values]
    values = [None if _is_missing(value) else value for value in values]
    others = set(values) - {None, -1}
    if isinstance(labels, Mapping):
        marks_unlabelled = -1 not in labels
    elif labels is not None and others == {1} and -1 in values:
        raise InvalidInput("y holds -1 and 1. Give `labels` as a mapping, such as {-1: 'negative', 1: 'positive'}.")
    else:
        marks_unlabelled = labels is not None or any(isinstance(value, str) for value in others)
    return [None if marks_unlabelled and value == -1 else value for value in values]


def _is_missing(value: Any) -> bool:
    """NaN is unequal to itself, and pandas's NA answers a comparison with itself."""
    return value is None or (value == value) is not True


def _matched_by_name(labels: Sequence[Any], seen: list[Any]) -> dict[Any, str]:
    """Return the label's name for each class. A class keeps the spelling that `y` has, and a new one is added."""
    spellings = {plain(str(value)): value for value in seen}

    def class_of(label: Any) -> Any:
        return label if label in seen else spellings.get(plain(str(label)), label)

    names = {class_of(label): str(label) for label in labels}
    if added := sorted(set(seen) - set(names)):
        if len(added) == len(seen):
            raise InvalidInput(
                f"y holds {added[0]!r}, and none of `labels`. Give `labels` as a mapping from each class to its name."
            )
        log.warning("Adding the classes that only y has: %s.", ", ".join(map(repr, added)))
    return names | {value: str(value) for value in added}


def _matched_by_number(labels: Sequence[Any], seen: list[Any]) -> dict[Any, str]:
    """Return the label's name for each class number or truth value.

    `cross_val_predict` and `VotingClassifier` replace the names in `y` by their ranks in sorted order. Numbers are
    therefore ambiguous beside a list in any other order.
    """
    names = list(map(str, labels))
    if isinstance(seen[0], bool) and len(names) == 2:
        return {False: names[0], True: names[1]}
    if names != sorted(names):
        raise InvalidInput(
            "y holds class numbers, and `labels` is not in sorted order. If the numbers follow the list, give "
            "`dict(enumerate(labels))`. If scikit-learn made them from names, give `sorted(labels)`."
        )
    return dict(enumerate(names))


def _classes(labels: Any, seen: list[Any]) -> tuple[dict[Any, str], Any]:
    """Return each class's label name, and the labels as a task takes them. `seen` has the classes in `y`."""
    if isinstance(labels, str):
        raise InvalidInput("Give `labels` as a list, such as ['sports', 'business'].")
    if len({isinstance(value, str) for value in seen}) > 1:
        raise InvalidInput("y mixes texts with other values. Give classes of one type, and None for a row with none.")
    if labels is None:
        names = {value: str(value) for value in sorted(seen)}
    elif isinstance(labels, Mapping):
        names = {value: str(value) for value in labels}
    elif all(isinstance(value, str) for value in seen) or set(seen) <= set(labels):
        names = _matched_by_name(labels, seen)
    else:
        names = _matched_by_number(labels, seen)
    if unknown := [value for value in seen if value not in names]:
        raise InvalidInput(
            f"y holds {unknown[0]!r}, which `labels` does not name. Give `labels` as a mapping from each class to its "
            "name, such as {1: 'sports', 2: 'business'}."
        )
    if len(names) < 2:
        raise InvalidInput("There are fewer than two classes. Give `labels`, or a y with two or more.")
    if isinstance(labels, Mapping):
        return names, {names[value]: words for value, words in labels.items()}
    return names, list(names.values())
