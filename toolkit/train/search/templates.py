"""Candidate templates for fixed label words, written by T5 around each example's own word."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from msgspec import structs

from toolkit.errors import ToolkitError
from toolkit.examples.labelled import Labelled
from toolkit.reporting import Advance, Progress
from toolkit.task.answers import Answers
from toolkit.task.spec import Task
from toolkit.task.template import Field, Slot, merge_text, unparse
from toolkit.tokens import plain_tokenizer
from toolkit.train import splits
from toolkit.train.data import TrainingData
from toolkit.train.hardware import has_bf16
from toolkit.train.options import Options
from toolkit.train.search.beams import Grammar, shared_beam_search
from toolkit.train.search.candidates import Candidate, ZeroShotEvaluator
from toolkit_export import checkpoint, source

log = logging.getLogger(__name__)

_LONGEST_TEMPLATE = 18
_LONGEST_TEXT = 256
_WRITING_EXAMPLES = 48
_MOST_DECODED = 10_000  # examples times beams; each holds up to a megabyte of t5-base's keys and values
Position = tuple[Field | None, Field | None]  # the fields before and after what is generated


def positions(task: Task) -> list[Position]:
    """Return where a template may be generated: between a pair of texts, or on either side of one."""
    fields = task.fields
    if len(fields) == 2:
        return [(Field(fields[0], ("trim_end",)), Field(fields[1], ("lower_first",)))]
    return [(Field(fields[0]), None), (None, Field(fields[0]))]


class TemplateGenerator:
    """A T5 model that generates templates.

    Raises:
        ToolkitError: The checkpoint in `folder` is no T5 model, or cannot be loaded.
    """

    def __init__(self, name: str, folder: Path, device: torch.device) -> None:
        settings = source.read_config(folder)
        if settings["model_type"] != "t5":
            raise ToolkitError(f"{name} is no T5 model, so it cannot write templates. Use google-t5/t5-base.")
        try:
            model, tokenizer = checkpoint.load_pretrained(
                folder, settings, transformers.AutoModelForSeq2SeqLM, "decoder"
            )
        except ToolkitError as error:
            raise ToolkitError(f"Cannot load {name}: {error}") from None
        self.model: Any = model.to(device)
        self.tokenizer = plain_tokenizer(checkpoint.definition_of(tokenizer))
        self.closing = tokenizer.eos_token_id
        first, second, third = tokenizer.convert_tokens_to_ids([f"<extra_id_{n}>" for n in range(3)])
        pieces = self.tokenizer.get_vocab()
        unwanted = {token for piece, token in pieces.items() if piece == "▁" or ".." in piece}
        banned = {*tokenizer.all_special_ids, *unwanted, *range(len(pieces), model.config.vocab_size)}
        ends = [third, self.closing]
        self.grammar = Grammar(first, second, ends, sorted(banned - {second, *ends}), pieces["."])

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def _input(self, task: Task, example: Labelled, position: Position, word: str) -> list[int]:
        before, after = (field and field.apply(example.values[task.fields.index(field.name)]) for field in position)
        size = 16 * _LONGEST_TEXT  # characters, so that a book is not tokenised whole
        start = self._encode(before[-size:])[-_LONGEST_TEXT:] if before else [self.grammar.stop]
        end = self._encode(after[:size])[:_LONGEST_TEXT] if after else []
        return [*start, self.grammar.first, *self._encode(word), self.grammar.second, *end, self.closing]

    def _template(self, tokens: list[int], position: Position) -> str:
        middle = tokens.index(self.grammar.second)
        before, after = position
        first, second = (
            "".join(self.tokenizer.id_to_token(token) or "" for token in span).replace("▁", " ")
            for span in (tokens[1:middle], tokens[middle + 1 : -1])
        )
        parts = [before, first + " ", Slot.LABEL, second, " " if after else None, after]
        return unparse(merge_text(part for part in parts if part is not None)).strip()

    def templates(self, task: Task, examples: Sequence[Labelled], beam: int, advance: Advance) -> Iterator[str]:
        """Yield the templates that are likeliest around the examples' label words, for each position in turn."""
        answers = Answers.of(task)
        words = task.all_patterns()[0].words
        spoken = [str(words[answers.classes(example.answer)[0]][0][0]).strip() for example in examples]
        for position in positions(task):
            inputs = [
                self._input(task, example, position, word) for example, word in zip(examples, spoken, strict=True)
            ]
            with torch.autocast(self.model.device.type, torch.bfloat16, has_bf16(self.model.device)):
                found = shared_beam_search(self.model, inputs, self.grammar, beam, _LONGEST_TEMPLATE, advance)
            yield from (self._template(tokens, position) for _, tokens in found)


def written_templates(
    generator: TemplateGenerator,
    task: Task,
    data: TrainingData,
    zero_shot: ZeroShotEvaluator,
    options: Options,
    beam: int | None,
    progress: bool,
) -> list[Candidate]:
    """Return the templates that the generator writes, best first by their zero-shot scores."""
    answers = Answers.of(task)
    examples = data.train
    paper = options.published
    beam = beam or (100 if paper else 30)
    classes = [answers.classes(example.answer) for example in examples]
    count = min(len(examples) if paper else max(_WRITING_EXAMPLES, len(task.labels)), max(_MOST_DECODED // beam, 2))
    few = [examples[at] for at in splits.in_all(range(len(examples)), classes, count, 0)]
    log.info("Writing templates around %d examples.", len(few))
    with Progress(len(few) * len(positions(task)), 0, progress) as bar:
        written = dict.fromkeys(generator.templates(task, few, beam, bar.advance))
    if not written:
        raise ToolkitError("The generator finished no template. Raise --beam, or choose another --generator.")
    if own_words := task.templates("")[0].labels:  # T5 wrote around these.
        task = structs.replace(task, labels=task.label_words | own_words)
    tasks = [structs.replace(task, template=template) for template in written]
    log.info("Scoring %d templates zero-shot.", len(tasks))
    scored = []
    with Progress(len(tasks) * len(examples), 0, progress) as bar:
        for tried in tasks:
            scored.append((zero_shot.evaluate(tried, examples), tried))
            bar.advance(len(examples))
    return [Candidate(tried, score) for (score, _), tried in sorted(scored, key=lambda pair: pair[0], reverse=True)]
