"""Tokenise label words as they stand in their prompt."""

from collections.abc import Sequence

from tokenizers import Tokenizer

from toolkit.errors import ToolkitError
from toolkit.task.template import Part, Slot, Soft


def absorbed_blanks(tokenizer: Tokenizer) -> str | None:
    """What a label's word takes along from before the slot, for `rstrip`. A line break stays if it is a token."""
    broken, spaced = (tokenizer.encode(text, add_special_tokens=False).ids for text in ("a\nb", "a b"))
    return None if broken == spaced else " "


def soft_ids(soft: Soft, tokenizer: Tokenizer) -> list[int]:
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
    """The tokens that each word adds to the text before the slot. A word typed with a leading space keeps one."""
    before = ""
    for part in parts[: parts.index(Slot.LABEL)]:
        before = "" if part is Slot.SEP else before + (part if isinstance(part, str) else ".")  # "." for any field
    stem = before.rstrip(absorbed_blanks(tokenizer))
    spaced = [" " * (stem != before or word.startswith(" ")) + word.strip() if word.strip() else "" for word in words]
    texts = [stem, *(stem + word for word in spaced)]
    start, *whole = (encoding.ids for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False))
    return [
        ids[len(start) :] if ids[: len(start)] == start else tokenizer.encode(word, add_special_tokens=False).ids
        for word, ids in zip(spaced, whole, strict=True)
    ]
