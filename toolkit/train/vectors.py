"""The learned vectors that a task calls for, and OptiPrompt's way of turning a template's words into them."""

from collections.abc import Iterator
from dataclasses import dataclass

from msgspec import structs
from tokenizers import Tokenizer

from toolkit.task.spec import OwnWords, Pattern, Task
from toolkit.task.template import Field, Part, Slot, Soft, merge_text, parse, unparse, word_ids


@dataclass(frozen=True)
class SoftEmbedding:
    """A learned embedding."""

    names: tuple[str, ...]  # of the tokens that stand for it
    start: list[int]  # It starts as the mean of these tokens' embeddings, or else at random.
    is_answer: bool = False


def _in_template(pattern: Pattern, tokenizer: Tokenizer) -> Iterator[SoftEmbedding]:
    for at, part in enumerate(pattern.parts):
        if isinstance(part, Soft):
            before = [Field("") if earlier is Slot.LABEL else earlier for earlier in pattern.parts[:at]]
            (tokens,) = word_ids([*before, Slot.LABEL], [part.words or ""], tokenizer)
            for number, start in enumerate([[token] for token in tokens] or [[]]):
                yield SoftEmbedding((part.token(number),), start)


def vectors_of(task: Task, tokenizer: Tokenizer) -> list[SoftEmbedding]:
    """Return the learned vectors in the task's templates and label words."""
    found: dict[tuple[str, ...], SoftEmbedding] = {}
    for pattern in task.all_patterns():
        found |= {vector.names: vector for vector in _in_template(pattern, tokenizer)}
        for word, *_ in pattern.candidates:
            if isinstance(word, Soft):
                (start,) = word_ids(pattern.parts, [word.words or ""], tokenizer)
                found[word.token(),] = SoftEmbedding((word.token(),), start, is_answer=True)
    return list(found.values())


def has_vectors(task: Task) -> bool:
    """Return whether a template or a label word has a `{soft}`."""
    texts = (parts for pattern in task.all_patterns() for parts in (pattern.parts, *pattern.candidates))
    return any(isinstance(part, Soft) for parts in texts for part in parts)


def _from_words(parts: tuple[Part, ...]) -> Iterator[Part]:
    for part in parts:
        if isinstance(part, str) and (words := part.strip()) and not {"{", "}"} & set(words):
            before, _, after = part.partition(words)
            yield from (before, Soft(words), after)
        else:
            yield part


def _at_random(parts: tuple[Part, ...], count: int) -> Iterator[Part]:
    """Yield the fields in their order, then the vectors, the slot and a full stop."""
    kept = [part for part in parts if isinstance(part, Field) or part is Slot.SEP]
    for at, part in enumerate(kept):
        if at and Slot.SEP not in (part, kept[at - 1]):
            yield " "
        yield part
    yield from [Soft(None)] * count
    yield from parse(" {label}.")


def softened(task: Task, default_template: str, random_vectors: int | None) -> Task:
    """Return the task with a vector for each of its templates' tokens, or with so many random vectors instead."""

    def rewrite(text: str) -> str:
        parts = parse(text)
        return unparse(merge_text(_at_random(parts, random_vectors) if random_vectors else _from_words(parts)))

    if isinstance(task.template, dict):
        return structs.replace(task, template={choice: rewrite(text) for choice, text in task.template.items()})
    listed = task.templates(default_template)
    return structs.replace(task, template=[OwnWords(rewrite(item.text), item.labels) for item in listed])
