"""Search for a task's label words or its template."""

import logging
import os
from collections import Counter
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import structs

from toolkit.api import examples as reading
from toolkit.api.bundles import StrPath, examples_path
from toolkit.api.examples import Rows
from toolkit.backends.devices import check_device_name
from toolkit.errors import ToolkitError, UsageError
from toolkit.examples.labelled import Labelled
from toolkit.reporting import Printed, shows_progress
from toolkit.storage import local_path
from toolkit.task.answers import Answers, ClassNames
from toolkit.task.spec import Task, given_task, model_of
from toolkit.train import measure
from toolkit.train.data import TrainingData, split
from toolkit.train.options import Options, Preset
from toolkit.train.search.candidates import Candidate, ZeroShotEvaluator
from toolkit.train.search.verbalizers import label_words
from toolkit.train.vectors import has_vectors

log = logging.getLogger(__name__)

Target = Literal["verbalizer", "template"]
_MOST_SHOTS = 64  # of each class; a search on more would take hours and find the same


@dataclass(frozen=True)
class Search(Printed):
    """The result of a search.

    Attributes:
        target: What was searched for.
        candidates: The prompts, from best to worst.
        measure: The name of the metric that their scores are.
    """

    target: Target
    candidates: list[Candidate]
    measure: str

    @property
    def best(self) -> Task:
        """The task with the best prompt."""
        return self.candidates[0].task

    def _prompt(self, task: Task) -> str:
        if self.target == "template":
            return " | ".join(template.text for template in task.templates("(the default)"))
        words = [str(words[0][0]).strip() for words in task.all_patterns()[0].words.values()]
        return " / ".join([*words[:12], "..."] if len(words) > 12 else words)

    def __str__(self) -> str:
        lines = [f"rank  zero-shot    dev  steps  {self.target} ({self.measure})"]
        for rank, candidate in enumerate(self.candidates, 1):
            tuned = f"{'':12}" if candidate.dev is None else f"{candidate.dev:5.3f}  {candidate.steps:5}"
            mark = "  (given)" if candidate.given else ""
            lines.append(f"{rank:4}  {candidate.zero_shot:9.3f}  {tuned}  {self._prompt(candidate.task)}{mark}")
        return "\n".join(lines)


def _check_task(task: Task, target: Target) -> None:
    if target == "template" and (len(task.fields) > 2 or task.spans):
        raise ToolkitError(
            "Templates are searched for one text or a pair. Give a template that reads one or two fields."
        )
    unsuited = [key for key in ("multi_label", "none_label", "template_by") if key in task.given]
    if unsuited or len(task.labels) < 2 or task.has_row_words or has_vectors(task):
        raise ToolkitError(
            "A search needs a task that gives one of two or more labels, with fixed words and no {soft}"
            f"{f'; this one has `{unsuited[0]}`' if unsuited else ''}. Change the task."
        )


def _data(
    known: list[Labelled], dev: list[Labelled] | None, task: Task, options: Options, reranks: bool
) -> TrainingData:
    """Without dev examples, a rerank takes half of each class's."""
    answers = Answers.of(task)
    counts = Counter(answers.classes(example.answer)[0] for example in known)
    if absent := [name for name in task.labels if not counts[name]]:
        raise ToolkitError(f"There is no example of {absent[0]!r}. A search needs some of every label.")
    shots = options.shots or (16 if options.published else _MOST_SHOTS)
    data = split(
        known,
        dev,
        task,
        answers,
        Options(method="finetune", shots=shots, seed=options.seed),
        notices=bool(options.shots),
    )
    if reranks and dev is None and not options.shots:
        drawn = sorted([*data.train, *data.dev], key=lambda example: answers.classes(example.answer))
        groups = [list(group) for _, group in groupby(drawn, lambda example: answers.classes(example.answer))]
        train, rest = ([example for group in groups for example in group[half::2]] for half in (0, 1))
        data = TrainingData(train, rest)
    log.info("Searching on %d examples%s.", len(data.train), f", with {len(data.dev)} more for dev" if reranks else "")
    if reranks and not data.dev:
        raise ToolkitError("No examples are left for dev. Give more, or --dev FILE, or use --no-rerank.")
    return data


def _write_task(task: Task, task_file: Path | None, output: Path) -> None:
    """Paths in a task are relative to its file."""
    import tomli_w

    def moved(path: str | Path) -> str:
        if isinstance(path, str) and not Path(path).is_dir():
            return path  # It is a name on the hub.
        return Path(os.path.relpath(path, output.parent)).as_posix()

    keys: dict[str, Any] = {"model": "", **msgspec.to_builtins(task)}  # The model is the file's first key.
    keys["model"] = moved(model_of(task.model, task_file))
    if settings := task.demonstrations:
        keys["demonstrations"]["examples"] = moved(examples_path(settings, task_file))
        keys["demonstrations"]["encoder"] = moved(model_of(settings.encoder, task_file))
    output.write_text(tomli_w.dumps(keys), encoding="utf-8")


def search_prompts(
    target: Target,
    task: Task | StrPath,
    examples: Rows,
    output: StrPath | None = None,
    *,
    dev: Rows | None = None,
    shots: int | None = None,
    seed: int = 13,
    preset: Preset = "laptop",
    candidates: int | None = None,
    rerank: bool = True,
    steps: int | None = None,
    beam: int | None = None,
    top_k: int = 100,
    generator: str = "google-t5/t5-base",
    gold: str = "label",
    class_names: ClassNames | None = None,
    text_field: str | None = None,
    device: str = "auto",
    threads: int | None = None,
    overwrite: bool = False,
    progress: bool | None = None,
) -> Search:
    """Find better label words or a better template for a task, as LM-BFF does.

    The task must give one label or a number, with fixed words. At most 64 examples of a class are used unless `shots`
    says otherwise. By default 12 candidates are ranked, and templates have a beam of 30. The preset "paper" ranks 100,
    tunes each for 1,000 steps, and has a beam of 100 and 16 examples of a class.

    For label words, the untuned model scores its vocabulary once for each example, and each class keeps the whole words
    with the highest summed log-probability. Assignments of distinct words are ranked by accuracy (for a number,
    Pearson's correlation) and then by likelihood. That is exhaustive for two or three classes of 16 examples, and
    beyond that a beam adds one class at a time.

    For templates, T5 fills the gaps on both sides of each example's own label word, with at most 18 tokens. One beam
    search is shared by 48 examples, or under "paper" by up to 10,000 divided by the beam.

    To rerank, each candidate is fine-tuned for a quarter of the usual steps and scored on dev. The best third are tuned
    for half the steps, and the best two for all of them. The winner was chosen by its dev score, which therefore
    flatters. Zero-shot scores are uncalibrated, so the written task has `calibration = "none"` unless the given one set
    another.

    Args:
        target: "verbalizer" for label words, or "template".
        task: A task for a masked LM, or its file.
        examples: Labelled rows, with some of every label.
        output: A task file to write the best prompt to.
        dev: Labelled rows to rank the prompts by. By default, half of the examples.
        shots: How many examples of each class to use.
        seed: The seed of that draw and of training.
        preset: "laptop", or "paper" for the published settings.
        candidates: How many prompts to keep from the zero-shot ranking.
        rerank: Whether to rank those by fine-tuning with each.
        steps: The steps of the longest fine-tuning.
        beam: The width of the beam search.
        top_k: How many of its likeliest words each class may take.
        generator: The T5 model that writes templates.
        gold: The field of the examples' labels.
        class_names: The labels of the gold values 0, 1 and so on.
        text_field: The field that holds the text, if it has to be named.
        device: "auto", "cpu" or "cuda".
        threads: The CPU's threads.
        overwrite: Whether an existing output may be replaced.
        progress: Whether to draw progress bars. By default, in a terminal or a notebook.

    Returns:
        The prompts with their scores, the given one among them.

    Raises:
        ToolkitError: The task, the model or the examples do not suit a search, or the output exists.

    Example:
        >>> toolkit.search_prompts("verbalizer", "task.toml", "few.jsonl").best
    """
    from toolkit_export import cache, source

    progress = shows_progress(progress)
    options = Options(method="finetune", preset=preset, seed=seed, shots=shots, steps=steps)
    options.check()
    check_device_name(device)
    if target not in ("verbalizer", "template"):
        raise UsageError(f"Cannot search for {target!r}. Choose verbalizer or template.")
    if min(count for count in (candidates, beam, top_k) if count is not None) < 1:
        raise UsageError("The numbers of candidates, beams and words must be at least 1.")
    output = None if output is None else local_path(output)
    if output is not None and (Path(output).is_dir() or not Path(output).parent.is_dir()):
        raise ToolkitError(f"Cannot write {output}. Name a file in a folder that exists.")
    if output is not None and Path(output).exists() and not overwrite:
        raise ToolkitError(f"{output} already exists. Add --overwrite to replace it, or choose another with -o.")
    given, task_file = given_task(task)
    given = given.with_default_model()
    _check_task(given, target)
    searched = structs.replace(given, demonstrations=None, calibration=given.calibration or "none")
    answers = Answers.of(given)
    known, held_out = (
        None if rows is None else reading.labelled(rows, searched, answers, text_field, gold, class_names)
        for rows in map(reading.opened, (examples, dev))
    )
    data = _data(known or [], held_out, searched, options, rerank)
    model = model_of(searched.model, task_file)
    zero_shot = ZeroShotEvaluator(cache.cached_export(model), device, threads)
    if zero_shot.export.manifest.head != "masked-lm":
        raise ToolkitError(
            f'A search needs a masked LM, and {given.model} is not one. Set `model = "FacebookAI/roberta-base"`.'
        )
    first = Candidate(searched, zero_shot.evaluate(searched, data.train)[0], given=True)

    from toolkit.train import hardware
    from toolkit.train.job import load_network
    from toolkit.train.search import rerank as reranking
    from toolkit.train.search.templates import TemplateGenerator, written_templates

    processor = hardware.torch_device(device)
    count = candidates or (100 if options.published else 12)
    with hardware.session(processor, threads, seed):
        if target == "verbalizer":
            found = label_words(searched, data.train, zero_shot, top_k, count, beam)
        else:
            t5 = TemplateGenerator(generator, source.locate(model_of(generator, None)), processor)
            found = written_templates(t5, searched, data, zero_shot, options, beam, progress)
            del t5
        found = [*[candidate for candidate in found[:count] if candidate.task != searched], first]
        if rerank:
            found = reranking.rerank(
                load_network(searched.model, source.locate(model), processor), found, data, options, progress
            )
        else:
            found.sort(key=lambda candidate: -candidate.zero_shot)
    with_demonstrations = [
        replace(candidate, task=structs.replace(candidate.task, demonstrations=given.demonstrations))
        for candidate in found
    ]
    result = Search(target, with_demonstrations, measure.NAMES[answers.task_kind])
    if output is not None:
        _write_task(result.best, task_file, Path(output))
    return result
