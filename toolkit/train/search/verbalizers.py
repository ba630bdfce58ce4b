"""Candidate label words for a fixed template."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs

from toolkit.errors import ToolkitError
from toolkit.examples.labelled import Labelled
from toolkit.scoring.method import default_template
from toolkit.scoring.scorer import Prompts, up_to_label
from toolkit.task.answers import Answers
from toolkit.task.spec import Task
from toolkit.task.template import word_ids
from toolkit.train.search import assignments
from toolkit.train.search.candidates import Candidate, ZeroShotEvaluator

_ROWS_AT_ONCE = 256


def _whole_words(prompts: Prompts) -> dict[int, str]:
    """Return the tokens that begin a word and are all letters, each as a task file would spell it."""
    tokenizer = prompts.tokenizer
    parts = prompts.patterns[0][0].parts
    pieces = tokenizer.decode_batch([[token] for token in range(tokenizer.get_vocab_size())])
    words = list(dict.fromkeys(word for piece in pieces if (word := piece.strip().lstrip("▁")).isalpha()))
    bare, spaced = (word_ids(parts, [space + word for word in words], tokenizer) for space in ("", " "))
    return {
        ids[0]: word if plain == ids else " " + word
        for word, plain, ids in zip(words, bare, spaced, strict=True)
        if len(ids) == 1 and ids[0] != prompts.special_tokens.unknown
    }


def label_words(
    task: Task, examples: Sequence[Labelled], zero_shot: ZeroShotEvaluator, top_k: int, count: int, beam: int | None
) -> list[Candidate]:
    """Search the vocabulary for the label words that do best zero-shot.

    Args:
        task: A task with one template.
        examples: Some examples of every label.
        zero_shot: The masked LM.
        top_k: How many of its likeliest words each class may take.
        count: The number of candidates to return.
        beam: The number of partial assignments to keep.

    Raises:
        ToolkitError: The task has several templates, or a template with its own words.
    """
    export = zero_shot.export
    answers = Answers.of(task)
    names = list(task.labels)
    patterns = task.patterns(default_template(task, export.manifest))
    if len(patterns[0]) > 1 or any(template.labels for template in task.templates("")):
        raise ToolkitError("Label words are searched for one template. Give a single one, with no words of its own.")
    prompts = Prompts(task, export, patterns, up_to_label(export))
    spelling = _whole_words(prompts)
    rows = [example.values for example in examples]
    tokens = np.array(list(spelling), np.int32)
    chunks = []
    with zero_shot.running("vocabulary") as run:
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            queries = prompts.render(rows[start : start + _ROWS_AT_ONCE]).sequences
            chunks.append(run(replace(queries, targets=np.broadcast_to(tokens, (len(queries), 1, len(tokens))))))
    logs = np.concatenate(chunks)[:, : len(tokens)]

    classes = np.array([names.index(answers.classes(example.answer)[0]) for example in examples])
    words = assignments.likeliest(logs, classes, max(top_k, len(names)))  # enough for each class to have its own
    if answers.task_kind == "regression":
        best, scores = assignments.by_correlation(
            logs, np.array([example.answer for example in examples]), words, count
        )
    else:
        best, scores = assignments.by_accuracy(logs, classes, words, count, beam)
    candidates = []
    for assignment, score in zip(best, scores.tolist(), strict=True):
        labels = dict(zip(names, map(spelling.get, tokens[assignment].tolist()), strict=True))
        candidates.append(Candidate(structs.replace(task, labels=labels), score))
    return candidates
