"""Whether `discover` finds classes whose names are left out, and whether `label` then points to it.

python -m bench discovery DATA agnews [--split train]
python -m bench discovery DATA clinc150 --left-out 5 --draws 3

A group is of a class if more than half of its rows are. The models' outputs are kept in the cache of samples, so
only the first line takes long.
"""

import random
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

from bench.shared.data import NONE, read_rows
from bench.shared.report import print_table
from toolkit import Labeler, Task
from toolkit.api.bundles import load_task
from toolkit.api.discovery import DiscoveryJob
from toolkit.discovery.discoverer import Discoverer
from toolkit.pipeline.predictor import Predictor

ENGINES: dict = {}  # The runs share their loaded models.


def run(texts: list[str], classes: dict[str, str], names: list[str], limit: int | None) -> tuple[list, list, float]:
    """Return the groups, each one's class or None, and the share that `label` would report as unfit."""
    assets = load_task(Task(labels=names))._replace(engines=ENGINES)
    majorities, heads = [], []
    describe, fit_head = Discoverer._describe, Predictor.fit_head

    def describing(self, groups, taken_names):
        for members in groups:
            [(name, count)] = Counter(classes[self._texts[index]] for index in members).most_common(1)
            majorities.append(name if 2 * count > len(members) else None)
        return describe(self, groups, taken_names)

    def fitting(*arguments, **options):
        heads.append(fit_head(*arguments, **options))
        return heads[-1]

    with patch.object(Discoverer, "_describe", describing), patch.object(Predictor, "fit_head", fitting):
        found = DiscoveryJob(corpus=texts, limit=limit).with_labels(Labeler(assets).predictor)
    return found.groups, majorities, heads[0].unfit_share


def main(
    data: Path,
    name: str,
    split: str = "test",
    left_out: int = 1,
    draws: int = 0,
    limit: int | None = None,
    complete: bool = True,
) -> None:
    """Leave out each class in turn, or else so many seeded draws of classes. With `complete`, also none."""
    rows = read_rows(data / name / f"{split}.jsonl")
    classes = {row["text"].lstrip()[:2000]: row["label"] for row in rows}
    names = sorted(set(classes.values()) - {NONE})
    choices = [random.Random(seed).sample(names, left_out) for seed in range(draws)] or [[name] for name in names]

    def lines() -> Iterator[list[object]]:
        for missing in [*choices, *[[]] * complete]:
            given = [name for name in names if name not in missing]
            groups, majorities, unfit_share = run([row["text"] for row in rows], classes, given, limit)
            ranks = [majorities.index(name) + 1 if name in majorities else "none" for name in missing]
            unfit = [majority for group, majority in zip(groups, majorities, strict=True) if not group.fits]
            wrong = sum(majority in given for majority in unfit)
            places = ", ".join(f"{name} {rank}" for name, rank in zip(missing, ranks, strict=True))
            yield [places or "nothing", len(groups), len(unfit), wrong, f"{unfit_share:.1%}"]

    header = ["Left out, and its first group's rank", "Groups", "With no label", "Of those, of a given label"]
    print_table([*header, "Unfit rows for `label`"], lines())
