"""Tokenise a label word as it stands in its prompt."""

from collections.abc import Callable, Sequence

from toolkit.task.template import Part, Slot


def text_before_label(parts: Sequence[Part]) -> str:
    """The text between the start of the segment and the label, with a full stop standing for each field."""
    text = ""
    for part in parts[: parts.index(Slot.LABEL)]:
        text = "" if part is Slot.SEP else text + (part if isinstance(part, str) else ".")
    return text


def word_ids(before: str, word: str, encode: Callable[[str], list[int]]) -> list[int]:
    """The tokens that the word adds to the text before it. A word typed with a leading space keeps one space."""
    stem = before.rstrip()
    spaced = " " * ((stem != before and not before.endswith("\n")) or word.startswith(" ")) + word.strip()
    stem_ids, ids = encode(stem), encode(stem + spaced)
    return ids[len(stem_ids) :] if ids[: len(stem_ids)] == stem_ids else encode(spaced)
