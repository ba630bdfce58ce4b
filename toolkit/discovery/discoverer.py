"""Run the models on a sample, and put together its groups."""

from dataclasses import replace
from functools import partial

import numpy as np

from toolkit.backends.base import ENCODER, Backend
from toolkit.discovery.clustering import cluster, reduced
from toolkit.discovery.keywords import keywords_of_groups
from toolkit.discovery.label_fit import find_confusions, judge_groups, spelling_cosines
from toolkit.discovery.results import EXAMPLES, Confusion, Discovery, Group, group_name
from toolkit.discovery.sampling import TextSample
from toolkit.errors import ToolkitError
from toolkit.pipeline.predictor import Predictor
from toolkit.reporting import Progress
from toolkit.scoring.adaptive import Adaptive, PairScorer, fitting_precision
from toolkit.scoring.embedding import Embedder
from toolkit.scoring.head import AdaptiveHead
from toolkit.scoring.head_fitting import Sample
from toolkit.scoring.tiers import Plan
from toolkit.task.spec import Task
from toolkit.task.template import parse
from toolkit.tokens import Array

_GROUPS_PER_LABEL, _SPARE_GROUPS = 1.2, 4  # With labels, there is room for subjects that have none.
_FEWEST_GROUPS = 10
# Confusions are counted among the sample's first rows, as far as so many passes of the NLI model reach.
_FEWEST_CONFUSION_ROWS, _CONFUSION_ROWS_PER_LABEL, _CONFUSION_PASSES = 300, 40, 1500


class Discoverer:
    """Embeds a sample at once. Each public method then gives its groups.

    Args:
        sample: The rows.
        embedder: The sentence encoder.
        backend: Runs the models, and keeps their outputs.
        group_count: How many groups to find. With None, the rows decide.
        progress: Hears of embedded rows, and of the later steps.

    Raises:
        ToolkitError: The encoder can read none of the rows.
    """

    def __init__(
        self, sample: TextSample, embedder: Embedder, backend: Backend, group_count: int | None, progress: Progress
    ) -> None:
        self._group_count = group_count
        self._progress = progress
        rows = len(sample.rows)
        inputs = embedder.render(sample.texts)
        encode = partial(backend.run, precision=fitting_precision(rows, backend, [ENCODER]), model=ENCODER)
        vectors = embedder.vectors(inputs, partial(encode, on_batch=lambda share: progress.advance(share * rows)))
        readable = np.flatnonzero(~inputs.unreadable & np.isfinite(vectors).all(axis=1))
        if not len(readable):
            raise ToolkitError("The encoder can read none of the texts. Name one for their script with --encoder.")
        self._sample = sample.take(readable)
        self._texts = self._sample.texts
        self._vectors = vectors[readable]
        self._points = reduced(self._vectors)

    def without_labels(self, encoder_name: str) -> Discovery:
        """Return the groups, the largest first."""
        groups = cluster(self._points, self._group_count)
        groups.sort(key=lambda members: -self._sample.counts[members].sum())
        return self._discovery(self._describe(groups, set()), [], {}, (encoder_name,))

    def with_labels(self, predictor: Predictor) -> Discovery:
        """Return the groups, the worst fitted first, and the confusions of an adaptive predictor's labels."""
        task, scorer, backend = predictor.assets.task, predictor.method.scorer, predictor.backend
        assert isinstance(scorer, Adaptive)
        rows, names = self._sample.rows, scorer.names
        head = predictor.assets.head or predictor.fit_head(rows, backend, show_step=self._progress.show_step)
        assert head is not None
        self._progress.show_step("judging the groups")
        fewest = max(int(_GROUPS_PER_LABEL * len(names)) + _SPARE_GROUPS, _FEWEST_GROUPS)
        groups = cluster(self._points, self._group_count, fewest)

        precision = fitting_precision(len(rows), backend, scorer.roles)
        run = partial(backend.run, precision=precision)
        labels = _descriptions(task)
        group_texts = [" ".join(self._texts[index] for index in members) for members in groups]
        fit = judge_groups(
            groups,
            Sample(self._vectors, *scorer.embed_labels(backend)),
            head.linear(self._vectors),
            partial(PairScorer(task, predictor.assets.export).log_odds, rows, run=run),
            spelling_cosines(group_texts, [words or name.replace("_", " ") for name, words in labels.items()]),
        )
        order = np.argsort(-fit.misfit, kind="stable")
        described = self._describe([groups[number] for number in order], set(names))
        judged = [
            replace(group, label=names[fit.nearest[number]], fits=bool(fit.fits[number]))
            for number, group in zip(order, described, strict=True)
        ]
        confusions = []
        if not task.multi_label:
            is_fitted = np.ones(len(rows), bool)
            for number in np.flatnonzero(~fit.fits):
                is_fitted[groups[number]] = False
            plan = Plan(predictor.method.log_prior.tolist(), precision, head=head, audit_share=0.0)
            confusions = self._confusions(predictor, plan, head, np.flatnonzero(is_fitted))
        return self._discovery(judged, confusions, labels, task.models)

    def _confusions(self, predictor: Predictor, plan: Plan, head: AdaptiveHead, indices: Array) -> list[Confusion]:
        names = predictor.method.scorer.names
        wanted = max(_FEWEST_CONFUSION_ROWS, _CONFUSION_ROWS_PER_LABEL * len(names))
        indices = indices[indices < min(wanted, _CONFUSION_PASSES / max(head.passes, 0.1))]
        if not len(indices):
            return []
        predictions = predictor.predict([self._sample.rows[index] for index in indices], plan).predictions
        return find_confusions([self._texts[index] for index in indices], predictions, names)

    def _describe(self, groups: list[Array], taken_names: set[str]) -> list[Group]:
        counts = self._sample.counts
        described = []
        for members, keywords in zip(groups, keywords_of_groups(self._texts, counts, groups), strict=True):
            centroid = counts[members] @ self._points[members]
            typical = members[np.argsort(-self._points[members] @ centroid, kind="stable")[:EXAMPLES]]
            name = group_name(keywords, taken_names)
            taken_names.add(name)
            share = float(counts[members].sum() / counts.sum())
            described.append(Group(name, keywords, share, [self._texts[index] for index in typical]))
        return described

    def _discovery(
        self, groups: list[Group], confusions: list[Confusion], labels: dict[str, str], models: tuple[str, ...]
    ) -> Discovery:
        return Discovery(groups, confusions, labels, int(self._sample.counts.sum()), self._sample.unusable, models)


def _descriptions(task: Task) -> dict[str, str]:
    """Return each label's words as one plain text, which is empty where the name stands for itself."""
    descriptions = {}
    for name, words in task.label_words.items():
        plain_words = ("".join(map(str, parse(word))) for word in ([words] if isinstance(words, str) else words))
        description = " or ".join(plain_words)
        descriptions[name] = "" if description == name.replace("_", " ").strip() else description
    return descriptions
