"""What a run's summary says of its examples: the cross-validated accuracy, its bias, and whether more would pay.

The accuracy is from five folds, with Wilson's 95% interval. It needs ten examples, and where labels compete it is of at
most 1,000. More checking is said to pay while held-out accuracy is at least a point higher than with half the examples,
and in any case below 100 examples or five for each label. That difference is itself uncertain by a few points.
"""

import math

from toolkit.scoring.head import Checked, Validation

_LABELS_SHOWN = 6
_ENOUGH_EXAMPLES, _ENOUGH_PER_LABEL = 100, 5  # With fewer, the gain from more is too uncertain to advise stopping.
_LEAST_GAIN = 0.01
_Z = 1.96


def summary_lines(checked: Checked, label_count: int) -> dict[str, str]:
    """Return the lines for a summary, by their names.

    Args:
        checked: What a head records of its examples.
        label_count: The number of the task's labels.
    """
    examples = f"{len(checked.answers):,} checked rows"
    if lacking := checked.lacking:
        more = f" and {len(lacking) - _LABELS_SHOWN:,} more" if len(lacking) > _LABELS_SHOWN else ""
        examples += f"; there is none for {', '.join(lacking[:_LABELS_SHOWN])}{more}"
    if checked.tuned_encoder:
        return {"examples": examples}
    accuracy = "too few examples to estimate it"
    if checked.validation:
        accuracy = f"{_estimate(checked.validation)}\n{_bias(checked)}"
    return {"examples": examples, "accuracy": accuracy, "next": _advice(checked, label_count)}


def _estimate(validation: Validation) -> str:
    """The interval is Wilson's."""
    rows, accuracy = validation.rows, validation.accuracy
    centre = (accuracy * rows + _Z**2 / 2) / (rows + _Z**2)
    arm = _Z * math.sqrt(accuracy * (1 - accuracy) * rows + _Z**2 / 4) / (rows + _Z**2)
    return f"{accuracy:.0%} ({abs(centre - arm):.0%} to {centre + arm:.0%}) by cross-validation on {rows:,} examples"


def _bias(checked: Checked) -> str:
    if checked.chosen:
        cause = f"This is biased low for the corpus: {checked.chosen:,} of the examples were chosen for being hard."
    else:
        cause = "This is biased a little low if they are random rows, and high if they were picked as clear cases."
    return f"{cause}\nFor the corpus's own accuracy, check and evaluate a `toolkit sample --for measuring`."


def _advice(checked: Checked, label_count: int) -> str:
    count = len(checked.answers)
    pays = "more checking is likely to pay"
    how = "Choose rows with `toolkit sample --for learning`."
    if checked.validation is None:
        return f"{pays}, since there are few examples.\n{how}"
    gain = f"the second half of the examples changed held-out accuracy by {100 * checked.validation.gain:+.1f} points"
    if checked.validation.gain >= _LEAST_GAIN:
        return f"{pays}: {gain}.\n{how}"
    if count < max(_ENOUGH_EXAMPLES, _ENOUGH_PER_LABEL * label_count):
        return f"{pays}, since {count:,} examples are few for {label_count:,} labels.\n{how}"
    return f"more checking is likely to pay little: {gain}."
