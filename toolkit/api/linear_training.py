"""From a labelled file of any size to a linear bundle, with no pretrained model.

The labels are those in the file, up to 1,000, unless a task or class names fix them. The gold field may hold:

    "sports", 3 or true     One label. A class number is its own name unless it is given another.
    ["sports", "business"]  Any number of labels, so the bundle is multi-label.
    "sports, business"      Two labels if both also occur alone, or with `multi_label`. Otherwise it is one name.
    {"sports": 0.8}         Probabilities, such as `pred_scores`. A label that is left out has 0.
    [0.8, 0.2]              A probability for each class number.
    0.8                     The probability of class 1, against class 0.

Probabilities are scaled to add up to 1. They are multi-label, and left as they are, if a row's add up to over 1.5, if a
tenth of the rows' add up to over 1.05, or with `multi_label`. Rows with no text or no answer are passed over with a
warning, and so is `(none of these)` in a single-label file without a `none_label`.

The tokenizer is learned from the file: up to 60,000 words in lower case, and suffixes and characters for other words.
In scripts without spaces, each character is a word. The features are tokens, pairs of tokens, and character 3- to
5-grams, of a text's first 2,048 tokens. Label names count as examples.

Cross-validation has five folds up to 60,000 rows, and two above 100,000. The bundle's model is then fitted to all rows,
so it is usually a little more accurate than the printed figure. The labels likeliest to be wrong are those whose loss
most exceeds that of the held-out prediction. `training/training.json` has the lines of up to 1,000.

The file is read once, so it may be a pipe. Its rows wait in temporary files beside the output, which take about three
times the size of the texts. Memory holds the model, which grows to two million weights, one batch, and about 100 bytes
a row. Each process that labels with the bundle takes as much a row for the fingerprints.

A task is read only if it is named. It may set `labels`, `multi_label`, `none_label`, `max_tokens`, `long_text`, and a
`template` such as `{title}{sep}{text}`. Other keys are refused, as are the other methods' options.
"""

import logging
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import structs

from toolkit.api import examples as reading
from toolkit.api.held_out import HeldOut, Suspect
from toolkit.backends.export import LEARNED, LINEAR, ModelConfig, write_bundle
from toolkit.corpus.source import Source
from toolkit.distillation import vocabulary
from toolkit.distillation.active_learning import LABEL_WORDS_WEIGHT, MOST_LABELS
from toolkit.distillation.cross_validation import Validated, assign_folds, cross_validate
from toolkit.distillation.models import LINEAR_TOKENS, NgramReader, label_ngrams, label_texts
from toolkit.distillation.regression import Batch, Features
from toolkit.distillation.standalone import export_linear
from toolkit.errors import ToolkitError, UsageError, flag
from toolkit.evaluation.cases import excerpt
from toolkit.examples.gold import GoldColumn, stored_class_names
from toolkit.examples.spooled import Encoded, SpooledExamples
from toolkit.examples.targets import LabelCounter
from toolkit.reporting import Progress
from toolkit.scoring.certificate import Share
from toolkit.scoring.decisions import Decision, MultiLabel, SingleLabel
from toolkit.scoring.learned import Learned
from toolkit.storage import digest, local_stand_in, write_record
from toolkit.task.answers import Answers, ClassNames, class_codes, has_names, is_label_name, plain
from toolkit.task.spec import Task
from toolkit.task.template import Slot
from toolkit.tokens import Array, Ragged
from toolkit.train.data import check_class_counts

log = logging.getLogger(__name__)

_MODEL_NAME = "a linear model"
_TASK_KEYS = ("labels", "multi_label", "none_label", "template", "max_tokens", "long_text")
_IDF_POWER = 1.3  # Against 1, it gained half a point on news and emotions, and lost as much on question types.
_FLAGGED_KEYS = ("model", "encoder")


def train_linear(
    task: Task,
    task_file: Path | None,
    examples: Source | Iterable[Any],
    folder: Path,
    *,
    gold: str,
    class_names: ClassNames | None,
    text_field: str | None,
    seed: int,
    overwrite: bool,
    progress: bool,
) -> HeldOut:
    """Train a linear model on labelled rows, and write it as a bundle.

    Args:
        task: What the user said of the task, which may be nothing.
        task_file: The file that the task came from, if any.
        examples: The labelled rows, which are read once.
        folder: The bundle's folder.
        gold: The field of the labels or probabilities.
        class_names: The labels of the gold values 0, 1 and so on.
        text_field: The field that holds the text, if it has to be named.
        seed: Decides the folds.
        overwrite: Whether an earlier bundle may be replaced.
        progress: Whether to draw progress bars.

    Returns:
        What cross-validation showed.

    Raises:
        ToolkitError: The task has keys that do not apply, the rows cannot be learned from, or the output cannot be
            written.
    """
    _check_task(task)
    source = examples if isinstance(examples, Source) else None
    names = _known_names(task, source, gold, class_names)
    name, rows, read = reading.rows_to_read(examples, task, text_field, gold)
    # The system's temporary folder may be in memory, so the rows wait beside the output, in files that have no name.
    spool_folder = local_stand_in(folder).parent
    spool_folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        text_file, ngram_file = (stack.enter_context(tempfile.TemporaryFile(dir=spool_folder)) for _ in range(2))
        spooled = SpooledExamples(name, text_file)
        counter = LabelCounter(task.multi_label, MOST_LABELS)
        with Progress(None, 0, progress, "Reading") as bar:
            spooled.read(rows, read, gold, names, counter, bar.advance)
        answers = _answers(task, names or counter.names, counter.multi_label, name)
        is_multi_label = answers.task_kind == "multi-label"
        classes = list(answers.names if is_multi_label else answers.all_names)
        log.info("Found %s labels, %s for each row.", f"{len(classes):,}", "any number" if is_multi_label else "one")

        label_words = label_texts(task, classes)
        tokenizer = vocabulary.learn_tokenizer([*spooled.sample_texts(), *label_words], len(classes))
        config = _model_config(classes, is_multi_label, tokenizer.get_vocab_size())
        none_label = task.none_label if is_multi_label else None
        linear_task = structs.replace(task, model=_MODEL_NAME, labels=[], multi_label=False, none_label=none_label)
        reader = NgramReader(linear_task, config, tokenizer)
        with Progress(None, 0, progress, "Tokenising") as bar:
            column = GoldColumn(gold, answers, source, class_names)
            encoded = spooled.encode(reader, column, classes, ngram_file, bar.advance)
        _check_examples(encoded, classes, answers, name)

        weights = np.full(len(classes), LABEL_WORDS_WEIGHT, np.float32)
        label_rows = Batch(label_ngrams(tokenizer, label_words), np.eye(len(classes), dtype=np.float32), weights)
        pool = chain((Ragged.from_flat(batch.ngrams, batch.lengths) for batch in encoded.batches), [label_rows.ngrams])
        embed = partial(vocabulary.character_embeddings, tokenizer, len(classes))
        features = Features(pool, config.vocabulary_size, embed, _IDF_POWER)
        folds = assign_folds(encoded.fingerprints, seed)
        decision = MultiLabel(classes) if is_multi_label else SingleLabel(classes)
        with Progress(len(folds), 0, progress) as bar:
            found = cross_validate(features, encoded.batches, label_rows, folds, decision, config.problem, bar.advance)
        suspects = _suspects(found, decision, spooled, encoded.positions)
        held_out = _held_out(found, decision, int(folds.max()) + 1, suspects)

        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for part in ("export", "training"):
            (scratch / part).mkdir()
        export = export_linear(found.table, config, tokenizer, scratch / "export")
        record = scratch / "training" / LEARNED
        write_record(record, _record(task, seed, held_out, encoded.fingerprints))
        write_bundle(folder, export, linear_task, task_file, None, record, overwrite=overwrite)
    return held_out


def _check_task(task: Task) -> None:
    for key in task.given:
        if key not in _TASK_KEYS and getattr(task, key) != "":
            written = f"{flag(key)} (`{key}` in a task)" if key in _FLAGGED_KEYS else f"`{key}`"
            raise UsageError(f"{written} does not apply to --method linear, which needs no other model. Remove it.")
    patterns = task.patterns("{text}") if task.template else [[]]
    if len(patterns[0]) > 1 or any(Slot.LABEL in pattern.parts for pattern in patterns[0]):
        raise UsageError(
            "A prompt does not apply to --method linear. Remove the template, or give one that only names the fields "
            "to read, such as '{title}{sep}{text}'."
        )
    if task.has_row_words:
        raise UsageError("--method linear cannot take labels' words from a row's fields. Give plain names.")
    if len(task.labels) > MOST_LABELS:
        raise UsageError(f"--method linear takes at most {MOST_LABELS:,} labels. Merge some.")


def _known_names(task: Task, source: Source | None, gold: str, class_names: ClassNames | None) -> list[str]:
    """Return the labels that the user or the files' metadata name, if any do."""
    if task.labels:
        return list(task.labels)
    stored = (name for file in (source.files if source else ()) for name in stored_class_names(file, gold))
    names = class_codes(class_names).values() if has_names(class_names) else stored
    return list(dict.fromkeys(filter(is_label_name, names)))


def _answers(task: Task, names: list[str], multi_label: bool, source: str) -> Answers:
    names = [name for name in names if plain(name) != plain(task.none_label or "")]
    if not 0 < len(names) <= MOST_LABELS:
        raise ToolkitError(f"{source} has {len(names):,} labels. Give from 1 to {MOST_LABELS:,}, or check --gold.")
    return Answers("multi-label" if multi_label else "single-label", names, task.none_label)


def _model_config(classes: list[str], multi_label: bool, vocabulary_size: int) -> ModelConfig:
    return ModelConfig(
        model_type=LINEAR,
        head="classifier",
        classes=classes,
        problem="multi-label" if multi_label else "single-label",
        states_problem=True,
        pooling="mean",
        max_tokens=LINEAR_TOKENS,
        vocabulary_size=vocabulary_size,
        past_shape=[],
        special_tokens=vocabulary.SPECIAL_TOKENS,
    )


def _check_examples(encoded: Encoded, classes: list[str], answers: Answers, source: str) -> None:
    if not len(encoded.fingerprints) or (encoded.fingerprints == encoded.fingerprints[0]).all():
        raise ToolkitError(f"{source} has fewer than two different labelled texts. Add more, and better some hundreds.")
    totals = {name: total for name, total in zip(classes, encoded.class_totals.tolist(), strict=True) if total}
    if answers.task_kind == "multi-label" and {*totals.values()} <= {len(encoded.fingerprints)}:
        raise ToolkitError(
            f"Every row of {source} has the same labels. Add others. If a list such as [0, 1] is a no or a yes for "
            "each class, write it as [false, true]."
        )
    check_class_counts(totals, classes, answers.task_kind)


def _suspects(found: Validated, decision: Decision, spooled: SpooledExamples, positions: Array) -> list[Suspect]:
    contradicted = found.contradicted
    if not len(contradicted.rows):
        return []
    wanted = positions[contradicted.rows].tolist()
    rows = dict(spooled.at(wanted))
    given = decision.predictions(contradicted.given - 0.5)
    suspects = []
    for position, label, predicted in zip(wanted, given, decision.predictions(contradicted.logits), strict=True):
        row = rows[position]
        text = excerpt(row.values)
        suspects.append(Suspect(row.file, row.line, text, label.label, predicted.label, round(predicted.score or 0, 4)))
    return suspects


def _held_out(found: Validated, decision: Decision, folds: int, suspects: list[Suspect]) -> HeldOut:
    counts = zip(decision.names, found.found.tolist(), found.labelled.tolist(), strict=True)
    recall = {name: Share.of(np.arange(rows) < hits) for name, hits, rows in counts if rows}
    micro_f1 = None
    if isinstance(decision, MultiLabel):
        micro_f1 = float(2 * found.found.sum() / max(found.labelled.sum() + found.predicted.sum(), 1))
    return HeldOut(folds, Share.of(found.right), micro_f1, recall, suspects)


def _record(task: Task, seed: int, held_out: HeldOut, fingerprints: Array) -> dict[str, Any]:
    """Return the record of training. It has the suspects' lines without their texts, since a bundle is passed on."""
    suspects = [{key: value for key, value in asdict(row).items() if key != "text"} for row in held_out.suspects]
    settings = {"examples": len(fingerprints), "seed": seed, **vars(held_out), "suspects": suspects}
    learned = Learned(method=LINEAR, settings=settings, source_task=digest(task))
    # As Python strings, a million fingerprints would take 100 MB.
    seen = np.unique(fingerprints).astype(">u8").tobytes().hex(",", 8).replace(",", '","')
    return dict(msgspec.to_builtins(learned)) | {"seen": msgspec.Raw(f'["{seen}"]')}
