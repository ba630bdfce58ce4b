"""Tokenise label words as they stand in their prompt."""

from collections.abc import Sequence

from tokenizers import Tokenizer

from toolkit.errors import ToolkitError
from toolkit.task.template import Part, Slot, Soft


def absorbed_blanks(tokenizer: Tokenizer) -> str | None:
    """Return the characters before a slot that belong to the label's word, as an argument for `rstrip`.

    That is all whitespace (None) if the tokenizer reads a line break as a space, and otherwise spaces alone.
    """
    with_break, with_space = (tokenizer.encode(text, add_special_tokens=False).ids for text in ("a\nb", "a b"))
    return None if with_break == with_space else " "


def soft_ids(soft: Soft, tokenizer: Tokenizer) -> list[int]:
    """Look up the tokens that stand for learned vectors.

    Args:
        soft: A `{soft}` of a template or a label word.
        tokenizer: The trained model's tokenizer.

    Returns:
        One token id for each vector.

    Raises:
        ToolkitError: If the model was not trained with these vectors.
    """
    ids: list[int] = []
    while (token := tokenizer.token_to_id(soft.token(len(ids)))) is not None:
        ids.append(token)
    if not ids:
        raise ToolkitError(
            "The task has {soft}, which needs learned vectors. Learn them with `toolkit train --method soft`, and use "
            "the bundle that it writes."
        )
    return ids


def word_ids(parts: Sequence[Part], words: Sequence[str], tokenizer: Tokenizer) -> list[list[int]]:
    """Tokenise words in a template's slot.

    Args:
        parts: A parsed template with a `{label}`.
        words: The words. One that is typed with a leading space keeps it, whatever precedes the slot.
        tokenizer: The model's tokenizer.

    Returns:
        For each word, the token ids that it adds to the text before the slot. A word that would merge with that text
        is tokenised alone.
    """
    before = _text_before_slot(parts)
    context = before.rstrip(absorbed_blanks(tokenizer))
    spaced_words = [_with_leading_space(word, follows_space=context != before) for word in words]
    texts = [context, *(context + word for word in spaced_words)]
    context_ids, *whole_ids = (found.ids for found in tokenizer.encode_batch_fast(texts, add_special_tokens=False))
    start = len(context_ids)
    return [
        ids[start:] if ids[:start] == context_ids else tokenizer.encode(word, add_special_tokens=False).ids
        for word, ids in zip(spaced_words, whole_ids, strict=True)
    ]


def _text_before_slot(parts: Sequence[Part]) -> str:
    """Return the text from the last `{sep}` up to the slot, with a full stop for each field or learned vector."""
    text = ""
    for part in parts[: parts.index(Slot.LABEL)]:
        if part is Slot.SEP:
            text = ""
        else:
            text += part if isinstance(part, str) else "."
    return text


def _with_leading_space(word: str, *, follows_space: bool) -> str:
    stripped = word.strip()
    return f" {stripped}" if stripped and (follows_space or word.startswith(" ")) else stripped
