"""Fit a plan's calibration, fast tier and threshold on a sample of rows.

Fitting decides by counted work, never by the clock, so the same job gets the same plan.

The sample has up to 512 rows, or 2,048 short ones of one pass each, and its work is not repeated. The tiers are
compared on its closest calls and on a few other rows. The threshold is the lowest at which those errors and margins
predict 0.2% of changed answers, or from the largest sample 0.3%. A job uses fp32 alone if the reruns would leave
little saving, which on a CPU is from about half the work.

A job of under 512 rows (128 with many labels) fits no threshold on a CPU. An export records three standard deviations
of int8's error on 64 built-in prompts, and that bound is the threshold, scaled for phrases, cosines and the adaptive
head. It reruns more rows than a fitted one. On a GPU, with batch calibration, and with an export that has no bound, a
job below about 130 rows runs in fp32.
So does a command with at most 20 rows and 1,000 tokens for each model, which would not repay loading int8.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from toolkit.backends.base import Backend
from toolkit.backends.devices import Device
from toolkit.backends.export import Precision
from toolkit.errors import ToolkitError
from toolkit.scoring.decisions import Regression
from toolkit.scoring.method import Method
from toolkit.scoring.scorer import FEW_ROWS, batch_bias
from toolkit.scoring.tiers import LogitCache, Plan, close_calls
from toolkit.task.template import Values, row_key
from toolkit.tokens import Array

_CLOSEST_ROWS, _OTHER_ROWS = 32, 12  # compared with fp32 at the least
_FEWEST_ROWS = 32
_PAYBACK = 2  # The fast tier must save this many times the work of comparing it with fp32.
USUAL_ROWS, _MOST_ROWS, _SAMPLE_TOKENS = 512, 2048, 32_768
_TARGETS = 0.4, 0.6  # the share of the allowance that plans from those samples expect to use; the rest absorbs luck
_SCORE_ERROR = 0.025
_TOKENS_TO_REPAY_LOADING = 1000  # one int8 graph. Both times grow alike with the model's size.
_LARGEST_BOUND = 1.5  # in logits. With a larger error, most rows would be rerun, and the others' scores would be rough.
_MOST_WORK = 0.88  # The fast tier and its reruns may cost this share of running every row in fp32.


def sample_size(method: Method) -> int:
    """How many rows fitting wants. Their work is not repeated, but it comes before the first output."""
    return int(np.clip(4096 // method.scorer.cost, 128, USUAL_ROWS))


def largest_sample(method: Method) -> int:
    """Rows of one pass may be short enough for more of them, which fit a threshold more closely."""
    return max(_MOST_ROWS if method.scorer.cost == 1 else sample_size(method), method.scorer.sample_rows)


def affordable(method: Method, rows: Sequence[Values | str]) -> int:
    """How many of the largest sample's first rows to fit on."""
    tokens = np.cumsum([0 if isinstance(row, str) else method.scorer.prompts.tokens(row) for row in rows])
    return max(sample_size(method), int(np.searchsorted(tokens, _SAMPLE_TOKENS)))


def fit_plan(
    method: Method,
    sample: Sequence[Values],
    backend: Backend,
    advance: Callable[[float], object],
    *,
    why_exact: str,
    large: bool,
    known_offsets: Sequence[float] | None = None,
    is_only_job: bool = False,
) -> tuple[Plan, LogitCache | None]:
    """A plan for the corpus that the sample came from, and what was learned of the sampled rows on the way.

    `large` says that the corpus has more rows than the sample, and `is_only_job` that no other job will follow.
    """
    scorer, calibration = method.scorer, method.calibration if known_offsets is None else "none"
    offsets = np.array(known_offsets or np.tile(method.log_prior, len(scorer.prompts.patterns)))
    if calibration == "content-free":
        offsets = offsets - scorer.content_free_bias(partial(backend.run, precision="fp32")).ravel()
    distinct = {row_key(values): values for values in sample}
    if is_only_job and not large and not why_exact and _is_quicker_in_fp32(method, sample, backend):
        why_exact = "too few rows to repay loading int8"
    is_small = not large or len(distinct) < _FEWEST_ROWS
    if is_small and not why_exact and calibration != "batch" and (plan := _plan_from_bounds(method, offsets, backend)):
        return plan, None
    rows = np.inf if large else len(sample)
    reason = why_exact or _why_not_fast(method, rows, len(distinct), backend)
    if not sample or (reason and calibration != "batch"):
        return Plan(offsets.tolist(), reason=reason), None

    logit_cache = LogitCache(method, distinct, backend)
    first: Precision = "fp32" if calibration == "batch" else backend.device.fast
    logits = logit_cache.logits(first, logit_cache.everything, lambda share: advance(share * len(distinct)))
    if calibration == "batch":
        offsets = offsets - _batch_bias(logits)
    if reason:
        return Plan(offsets.tolist(), reason=reason), logit_cache
    return _fast_plan(method, logit_cache, offsets, backend.device), logit_cache


def _is_quicker_in_fp32(method: Method, rows: Sequence[Values], backend: Backend) -> bool:
    """Return whether int8 would save less on these rows than it takes to load, which fp32 does in almost no time."""
    scorer = method.scorer
    if backend.device.fast != "int8" or not scorer.prompts.int8_errors or len(rows) > FEW_ROWS:
        return False
    tokens = scorer.cost * sum(scorer.prompts.tokens(row, method.windows) for row in rows)
    return tokens < _TOKENS_TO_REPAY_LOADING * len(scorer.roles)


def _plan_from_bounds(method: Method, offsets: Array, backend: Backend) -> Plan | None:
    """Return a plan whose threshold is the exports' bound on int8's error, if they have one that suits the task.

    It depends on no row, so it costs nothing and holds for a job of any size. A fitted threshold reruns fewer rows.
    """
    scorer, decision = method.scorer, method.decision
    if backend.device.fast != "int8" or not scorer.prompts.int8_errors or not decision.tolerates_tiers:
        return None
    scorer.prepare(partial(backend.run, precision="fp32"))
    error = scorer.int8_error
    if not error <= _LARGEST_BOUND:
        return None
    if isinstance(decision, Regression):  # A number has no margins, so even the bound must be within the allowance.
        even = np.zeros((1, len(scorer.names)))
        if decision.difference(even + error * np.eye(*even.shape), even)[0] > decision.error_budget:
            return None
    return Plan(offsets.tolist(), "int8", error) if supports(method, "int8", backend) else None


def _batch_bias(logits: Array) -> Array:
    sound = logits[~np.isnan(logits).any(axis=1)]
    if len(sound) < _FEWEST_ROWS:
        raise ToolkitError(
            f"Batch calibration needs at least {_FEWEST_ROWS} different rows, and there are {len(sound)}. "
            'Label more rows at once, or set `calibration` to "content-free" or "none".'
        )
    return batch_bias(sound)


def _why_not_fast(method: Method, rows: float, distinct: int, backend: Backend) -> str:
    scorer = method.scorer
    fast = backend.device.fast
    exact_cost = backend.device.exact_cost
    if fast == "fp32":
        return "a linear student has one tier"
    compared = min(rows, _CLOSEST_ROWS + _OTHER_ROWS) * (min(2 / len(scorer.names), 1) if scorer.separable else 1)
    saved_work = rows * (exact_cost - 1)
    if distinct < _FEWEST_ROWS or saved_work < _PAYBACK * compared * exact_cost:
        return f"too few rows to repay fitting {fast}"
    if not method.decision.tolerates_tiers:
        return f"{fast} needs the task's `range` to judge its error"
    return "" if supports(method, fast, backend) else f"{fast} is not usable here"


def supports(method: Method, precision: Precision, backend: Backend) -> bool:
    """Return whether all of a method's models can be trusted in a precision on this backend."""
    return all(backend.supports(precision, role) for role in method.scorer.roles)


def largest_rerun_share(exact_cost: float) -> float:
    """The largest share of rows that can be rerun in fp32 while the fast tier still saves work."""
    return round(_MOST_WORK - 1 / exact_cost, 2)


def _fast_plan(method: Method, logit_cache: LogitCache, offsets: Array, device: Device) -> Plan:
    decision = method.decision
    fast = device.fast
    most_rerun = largest_rerun_share(device.exact_cost)
    unsuited = Plan(offsets.tolist(), reason=f"{fast} does not suit this model and task")
    shift = logit_cache.offsets(offsets)
    logits = logit_cache.logits(fast, logit_cache.everything) + shift
    sound = np.flatnonzero(~np.isnan(logits).any(axis=1))
    if len(sound) < max(len(logits) * (1 - most_rerun), 1):
        return unsuited
    logits, order_margins = logits[sound], logit_cache.order_margins[sound]
    margins = decision.margins(logits, logits)

    def exact(rows: Array, labels: Array | bool) -> Array:
        wanted = np.zeros_like(logit_cache.everything)
        wanted[sound[rows]] = labels
        found = (logit_cache.logits("fp32", logit_cache.widen(wanted)) + shift)[sound[rows]]
        return np.where(np.isnan(found), logits[rows], found)

    def margin_errors(rows: Array) -> Array:
        fast_margins: Array = margins[rows]
        nearest: Array = np.arange(margins.shape[1]) == fast_margins.argmin(axis=1)[:, None]
        labels = decision.involved(nearest, logits[rows])
        exact_margins = decision.margins(exact(rows, labels), logits[rows])
        changes: Array = exact_margins[nearest] - fast_margins[nearest]
        errors = np.abs(changes)
        # Where the order of filling masks was a close call, the cascade reruns the label whatever its margin.
        steady = np.where(labels, order_margins[rows], np.inf).min(axis=1) >= 3 * np.median(errors)
        return errors[steady] if steady.sum() >= _OTHER_ROWS else errors

    if np.isinf(margins).all():  # A number has no boundaries, only a mean error.
        rows = np.arange(min(len(logits), _CLOSEST_ROWS + _OTHER_ROWS))
        suits = decision.difference(logits[rows], exact(rows, True)).mean() <= 0.7 * decision.error_budget
        return Plan(offsets.tolist(), fast) if suits else unsuited

    target = float(np.interp(len(margins), (USUAL_ROWS, _MOST_ROWS), _TARGETS))
    threshold, error = fit_threshold(margins, margin_errors, target * decision.error_budget)
    rerun = close_calls(decision, logits, order_margins, threshold)
    rerun_share = rerun.mean() if method.scorer.separable else rerun.any(axis=1).mean()
    top = decision.scores(logits).max(axis=1)
    if rerun_share > most_rerun or (top * (1 - top)).mean() * error > _SCORE_ERROR:
        return unsuited
    return Plan(offsets.tolist(), fast, threshold)


def fit_threshold(margins: Array, errors_of: Callable[[Array], Array], flips_allowed: float) -> tuple[float, float]:
    """The threshold, and the mean error that it rests on.

    The tiers are compared on the closest calls, where errors count, and on a few other rows, in case errors are what
    made their margins wide. Rows below the first threshold will be rerun anyway, so they then refine it for free.
    """
    nearest = margins.min(axis=1)
    rows = np.union1d(np.argsort(nearest, kind="stable")[:_CLOSEST_ROWS], np.arange(len(nearest))[:_OTHER_ROWS])
    first = _threshold(margins, errors_of(rows), flips_allowed)
    errors = errors_of(np.union1d(rows, np.flatnonzero(nearest < first)))
    return _threshold(margins, errors, flips_allowed), float(errors.mean())


def _threshold(margins: Array, errors: Array, flips_allowed: float) -> float:
    """The lowest threshold at which few enough answers are expected to flip unnoticed.

    Margins near zero are spread about evenly. An error of size e, which points either way, flips those below e; so
    above a threshold t, the flips per row are density * mean(max(e - t, 0)) / 2.
    """
    ordered = np.sort(margins, axis=None)
    steps = np.array([8, 16, 32, 64]) * max(len(margins) // USUAL_ROWS, 1)
    counts = steps[steps <= len(ordered)] if len(ordered) >= steps[0] else np.array([len(ordered)])
    density = (counts / np.maximum(ordered[counts - 1], errors.mean() + 1e-9)).max() / len(margins)
    # Stretched copies stand in for the tail that a sample misses, which is less the more errors it has seen.
    doubt = min(np.sqrt((_CLOSEST_ROWS + _OTHER_ROWS) / len(errors)), 1)
    stretched = np.outer(1 + doubt * np.array([-0.2, 0, 0.25, 0.6]), errors).ravel()
    candidates = np.linspace(np.median(errors), stretched.max(), 200)
    flips = density * np.maximum(stretched - candidates[:, None], 0).mean(axis=1) / 2
    return float(candidates[np.argmax(flips <= flips_allowed)])
