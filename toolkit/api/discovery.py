"""`discover`: from a corpus, and any labels, to its groups."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

from msgspec import structs

from toolkit.api.bundles import StrPath
from toolkit.api.examples import Rows, opened
from toolkit.api.labeler import Labeler
from toolkit.backends.base import ENCODER, Backend, OutputMemo
from toolkit.backends.devices import check_device_name
from toolkit.backends.engine import Engine, OnnxBackend
from toolkit.backends.export import Export
from toolkit.backends.replay import SampleCache
from toolkit.config import RunConfig
from toolkit.corpus.source import Source
from toolkit.corpus.writing import check_output, write_whole
from toolkit.discovery.discoverer import Discoverer
from toolkit.discovery.results import Discovery
from toolkit.discovery.sampling import TextSample, draw_sample
from toolkit.errors import UsageError
from toolkit.pipeline.predictor import Predictor
from toolkit.reporting import Progress, shows_progress
from toolkit.scoring.adaptive import why_unsuited
from toolkit.scoring.embedding import Embedder
from toolkit.scoring.languages import detect_languages
from toolkit.storage import as_path, remote
from toolkit.task.spec import Task

log = logging.getLogger(__name__)

MOST_ROWS, MOST_GROUPS = 10_000, 1000
_MOST_LABELS = 10_000
_UNLABELLED_ROWS = 2048


@dataclass(kw_only=True)
class DiscoveryJob:
    """What to read and write. Making one checks all that can be checked without a model. See `discover`."""

    corpus: Rows
    groups: int | None = None
    limit: int | None = None
    output: StrPath | None = None
    overwrite: bool = False
    text_field: str | None = None
    progress: bool = False

    def __post_init__(self) -> None:
        for name, given, most in (("limit", self.limit, MOST_ROWS), ("number of groups", self.groups, MOST_GROUPS)):
            if given is not None and not 1 <= given <= most:
                raise UsageError(f"The {name} is {given:,}; it must be from 1 to {most:,}.")
        self._rows = cast(Source | Iterable[Any], opened(self.corpus))
        if self.output is not None:
            if str(self.output) == "-":
                raise UsageError("The groups go to standard output, so -o needs a file, such as labels.txt.")
            source = self._rows if isinstance(self._rows, Source) else None
            check_output(as_path(self.output), source, self.overwrite, "-o")

    def without_labels(self, encoder: str | None, device: str, threads: int | None) -> Discovery:
        """Find the groups with a sentence encoder alone, by default that for the corpus's languages."""
        check_device_name(device)
        sample = draw_sample(self._rows, Task(), self.text_field, self.limit or _UNLABELLED_ROWS)
        name = encoder or detect_languages(sample.texts).encoder
        export = _encoder_export(name)
        engine = Engine.open(export, device, threads)
        log.info("Running %s on %s.", name, engine.device)
        with (
            OnnxBackend(engine, {ENCODER: engine}) as backend,
            _cached(backend, {ENCODER: export}) as memo,
            Progress(len(sample.rows), 0, self.progress) as progress,
        ):
            found = Discoverer(sample, Embedder(export), memo, self.groups, progress).without_labels(name)
        return self._write(found)

    def with_labels(self, given: Predictor) -> Discovery:
        """Find the groups, and judge them by a predictor's labels.

        Raises:
            UsageError: Its task has no fixed labels, or too many.
        """
        task = given.assets.task
        if task.has_row_words or task.range or len(given.method.scorer.names) < 2:
            raise UsageError("`discover` compares groups with two or more fixed labels. Give such labels, or none.")
        if len(task.labels) > _MOST_LABELS:
            raise UsageError(
                f"There are {len(task.labels):,} labels, and `discover` takes {_MOST_LABELS:,}. Give fewer."
            )
        size = self.limit or given.method.scorer.sample_rows or _UNLABELLED_ROWS
        sample = draw_sample(self._rows, task, self.text_field, size)
        predictor, sample = _as_adaptive(given.for_sample(sample.rows), sample)
        exports = predictor.assets.exports
        with (
            predictor.running() as running,
            _cached(running.backend, exports) as memo,
            Progress(len(sample.rows), 0, self.progress) as progress,
        ):
            discoverer = Discoverer(sample, Embedder(exports[ENCODER]), memo, self.groups, progress)
            found = discoverer.with_labels(predictor.on(memo))
        return self._write(found)

    def _write(self, found: Discovery) -> Discovery:
        if self.output is not None:
            write_whole(as_path(self.output), found.label_file().encode(errors="replace"))
            log.info("Wrote %s. Check its names, and then label with --labels @%s.", self.output, self.output)
        return found


def _encoder_export(name: str) -> Export:
    from toolkit_export.cache import cached_export

    return cached_export(name, encoder=True)


@contextmanager
def _cached(backend: Backend, exports: Mapping[str, Export]) -> Iterator[Backend]:
    """Yield a backend that shares the outputs for a sample with `label`, and with the next `discover`."""
    cache = SampleCache(backend, {role: export.digest for role, export in exports.items()})
    memo = OutputMemo(backend, load=cache.load)
    yield memo
    cache.save(memo)


def _as_adaptive(predictor: Predictor, sample: TextSample) -> tuple[Predictor, TextSample]:
    """Return a predictor of the same labels that has an NLI model and an encoder, and the rows as it reads them."""
    assets, task = predictor.assets, predictor.assets.task
    if assets.encoder:
        return predictor, sample
    if task.labels and assets.export.manifest.head == "classifier" and not why_unsuited(task):
        task = structs.replace(task, encoder=detect_languages(sample.texts).encoder)
        assets = assets._replace(task=task, encoder=_encoder_export(cast(str, task.encoder)), open_models=None)
        return Predictor(RunConfig.of(assets), assets, predictor.device), sample
    log.info("This task's method cannot tell that no label fits a row, so the default models judge its labels' names.")
    sample = sample._replace(rows=[(text,) for text in sample.texts])
    config = predictor.config
    default = Labeler.from_labels(predictor.method.scorer.names, device=config.device, threads=config.threads)
    return default.predictor.for_sample(sample.rows), sample


def discover(
    corpus: Rows,
    labels: Sequence[str] | Mapping[str, str | list[str]] | None = None,
    *,
    task: Task | StrPath | None = None,
    encoder: StrPath | None = None,
    groups: int | None = None,
    limit: int | None = None,
    output: StrPath | None = None,
    overwrite: bool = False,
    text_field: str | None = None,
    device: str = "auto",
    threads: int | None = None,
    progress: bool | None = None,
) -> Discovery:
    """Find the main groups in a random sample of a corpus, and with labels those that no label fits.

    Args:
        corpus: A path, a `Source`, a table, or an iterable of texts or mappings.
        labels: Names, or a mapping from each name to the words that stand for it.
        task: In place of `labels`: a task, a task file or a bundle's folder.
        encoder: The sentence encoder. By default, the one for the corpus's languages.
        groups: How many groups to find, if there are so many different rows. By default, the rows decide.
        limit: The sample's size, up to 10,000. By default it is 2,048, and with many labels up to 8,192.
        output: A label file to write. It holds the given labels, and one for each group that none of them fits.
        overwrite: Whether to replace an existing label file.
        text_field: The field that holds the text.
        device: "auto", "cpu", "cuda", or chosen GPUs such as "cuda:0,1".
        threads: CPU workers. By default, one for each allowed core.
        progress: Whether to draw a progress bar. By default, in a terminal or a notebook.

    Returns:
        The groups, each with keywords, its share and typical rows, and the labels that are confused.

    Raises:
        ToolkitError: The corpus cannot be read or has no text, a model cannot be loaded, or the options conflict.

    Example:
        >>> found = discover("corpus.jsonl", ["sports", "business"])
        >>> missing = [group.keywords for group in found.groups if not group.fits]
    """
    if task is not None and (labels is not None or encoder is not None):
        raise UsageError("A task brings its own labels and models. Leave out `labels` and `encoder`, or `task`.")
    job = DiscoveryJob(
        corpus=corpus,
        groups=groups,
        limit=limit,
        output=output,
        overwrite=overwrite,
        text_field=text_field,
        progress=shows_progress(progress),
    )
    if labels is not None:
        labeler = Labeler.from_labels(labels, encoder=encoder, device=device, threads=threads)
    elif task is None:
        return job.without_labels(None if encoder is None else str(encoder), device, threads)
    elif not isinstance(task, Task) and (remote(as_path(task)) or as_path(task).is_dir()):
        labeler = Labeler.from_bundle(task, device=device, threads=threads)
    else:
        labeler = Labeler.from_task(task, device=device, threads=threads)
    return job.with_labels(labeler.predictor)
