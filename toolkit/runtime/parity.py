"""The rows that a graph must reproduce before it labels anything, and how closely."""

from itertools import cycle, islice

from toolkit.runtime.export import Ending, Manifest, Precision, Reference, Replay

_LONG_ROW_TOKENS = 512  # TensorRT's attention changes to another kernel above 384 tokens.
# fp32's tolerance is 0.002 plus 0.0002 times the largest logit, so fp16's is 0.04 plus at least four fp16 steps of it.
_FP16_FACTOR = 20


def tolerance(replay: Replay, precision: Precision, ending: Ending) -> float:
    """How far a graph's logits may be from the reference rows'."""
    if precision == "fp32":
        return replay.exact_tolerance
    if precision == "fp16":  # `fast_tolerance` is measured in int8, which can be far less exact.
        return min(_FP16_FACTOR * replay.exact_tolerance, replay.fast_tolerance)
    if ending == "vocabulary":
        return max(replay.fast_tolerance, replay.head_tolerance)
    return replay.fast_tolerance


def long_row(manifest: Manifest) -> Reference:
    """Lengthen an export's first reference row with the text of all of them. The result has no logits yet."""
    rows = manifest.replay.rows
    text_start = len(manifest.framing.opening)
    # The first third of a reference row is plain text: any mask, separator or hypothesis comes later.
    text = [token for row in rows for token in row.ids[text_start : text_start + len(row.ids) // 3]]
    first = rows[0]
    missing = max(min(manifest.max_tokens, _LONG_ROW_TOKENS) - len(first.ids), 0)
    added = list(islice(cycle(text), missing))
    ids = first.ids[:text_start] + added + first.ids[text_start:]
    pick = first.pick + len(added) if first.pick else 0  # A classifier reads the first token.
    return Reference(ids, first.second + len(added), pick, [])
