"""Draw the papers' few-shot splits from a larger file of examples."""

from collections import Counter
from collections.abc import Hashable, Sequence

from toolkit.storage import digest


def _shuffled(lines: Sequence[int], seed: int) -> list[int]:
    """Return positions in an order that depends on each example's own line, so that dropping one moves no other."""
    return sorted(range(len(lines)), key=lambda at: digest([seed, lines[at]]))


def per_class(
    lines: Sequence[int], classes: Sequence[Sequence[Hashable]], shots: int, seed: int
) -> tuple[list[int], list[int]]:
    """Return positions of `shots` examples of each class to train on, and of as many more for dev.

    An example with several classes is taken while any of them is short.
    """
    splits: tuple[list[int], list[int]] = [], []
    counts: tuple[Counter[Hashable], ...] = Counter(), Counter()
    for at in _shuffled(lines, seed):
        for split, count in zip(splits, counts, strict=True):
            if any(count[name] < shots for name in classes[at]):
                split.append(at)
                count.update(classes[at])
                break
    return splits


def in_all(lines: Sequence[int], classes: Sequence[Sequence[Hashable]], total: int, seed: int) -> list[int]:
    """Return positions of `total` examples, shared among the classes as evenly as they allow."""
    seen: Counter[Hashable] = Counter()
    turns = {}
    for at in _shuffled(lines, seed):
        turns[at] = min(seen[name] for name in classes[at])
        seen.update(classes[at])
    return sorted(turns, key=turns.__getitem__)[:total]


def every_nth(lines: Sequence[int], classes: Sequence[Sequence[Hashable]], n: int, seed: int) -> list[int]:
    """Return the positions of every nth example of each class, in random order. A class with fewer gives none."""
    seen: Counter[Hashable] = Counter()
    taken = []
    for at in _shuffled(lines, seed):
        first_class = next(iter(classes[at]), None)
        seen[first_class] += 1
        if seen[first_class] % n == 0:
            taken.append(at)
    return taken
