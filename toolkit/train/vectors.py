"""The learned vectors that a task calls for, and OptiPrompt's way of turning a template's words into them."""

from collections.abc import Iterator
from dataclasses import dataclass

from msgspec import structs
from tokenizers import Tokenizer

from toolkit.task.spec import OwnWords, Pattern, Task
from toolkit.task.template import Field, Part, Slot, Soft, merge_text, parse, unparse, word_ids


@dataclass(frozen=True)
class Vector:
    names: tuple[str, ...]  # of the tokens that stand for it
    start: list[int]  # It starts as the mean of these tokens' embeddings, or else at random.
    is_answer: bool = False


def _in_template(pattern: Pattern, tokenizer: Tokenizer) -> Iterator[Vector]:
    for at, part in enumerate(pattern.parts):
        if isinstance(part, Soft):
            before = [Field("") if earlier is Slot.LABEL else earlier for earlier in pattern.parts[:at]]
            (tokens,) = word_ids([*before, Slot.LABEL], [part.words or ""], tokenizer)
            for number, start in enumerate([[token] for token in tokens] or [[]]):
                yield Vector((part.token(number),), start)


def vectors_of(task: Task, tokenizer: Tokenizer) -> list[Vector]:
    found: dict[tuple[str, ...], Vector] = {}
    for pattern in task.all_patterns():
        found |= {vector.names: vector for vector in _in_template(pattern, tokenizer)}
        for word, *_ in pattern.candidates:
            if isinstance(word, Soft):
                (start,) = word_ids(pattern.parts, [word.words or ""], tokenizer)
                found[word.token(),] = Vector((word.token(),), start, is_answer=True)
    return list(found.values())


def has_vectors(task: Task) -> bool:
    patterns = task.all_patterns()
    return any(isinstance(p, Soft) for own in patterns for parts in (own.parts, *own.candidates) for p in parts)


def _from_words(parts: tuple[Part, ...]) -> Iterator[Part]:
    for part in parts:
        if isinstance(part, str) and (words := part.strip()) and not {"{", "}"} & set(words):
            before, _, after = part.partition(words)
            yield from (before, Soft(words), after)
        else:
            yield part


def _at_random(parts: tuple[Part, ...], count: int) -> Iterator[Part]:
    """The fields in their order, then the vectors, the slot and a full stop."""
    kept = [part for part in parts if isinstance(part, Field) or part is Slot.SEP]
    for at, part in enumerate(kept):
        yield from (" ", part) if at and Slot.SEP not in (part, kept[at - 1]) else (part,)
    yield from [Soft(None)] * count
    yield from parse(" {label}.")


def softened(task: Task, default_template: str, random_vectors: int | None) -> Task:
    """The task with vectors in place of its templates' words."""

    def rewrite(text: str) -> str:
        parts = parse(text)
        return unparse(merge_text(_at_random(parts, random_vectors) if random_vectors else _from_words(parts)))

    if isinstance(task.template, dict):
        return structs.replace(task, template={choice: rewrite(text) for choice, text in task.template.items()})
    listed = task.templates(default_template)
    return structs.replace(task, template=[OwnWords(rewrite(item.text), item.labels) for item in listed])
