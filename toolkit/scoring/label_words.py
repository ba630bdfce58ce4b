"""Refuse label words that a model's tokenizer cannot read, or cannot tell apart."""

from collections.abc import Hashable

from toolkit.errors import ToolkitError
from toolkit.scoring.prompts import Prompts
from toolkit.task.spec import Pattern
from toolkit.task.template import Part
from toolkit.task.words import word_ids


def check_label_words(prompts: Prompts, *, allow_unknown_tokens: bool) -> None:
    """Check the words of every label in every template.

    Args:
        prompts: The task's prompts for the model.
        allow_unknown_tokens: Whether a word may hold unknown tokens beside readable ones. An NLI model reads what it
            can of a hypothesis, but a language model would have to predict the unknown token.

    Raises:
        ToolkitError: If a word cannot be read, or if two labels have the same tokens in every template of a row.
    """
    for patterns in prompts.patterns:
        by_pattern = [_label_tokens(prompts, pattern, allow_unknown_tokens) for pattern in patterns]
        first_with_tokens: dict[Hashable, str] = {}
        for name in patterns[0].words:
            tokens = tuple(label_tokens[name] for label_tokens in by_pattern)
            first = first_with_tokens.setdefault(tokens, name)
            if first != name:
                raise ToolkitError(
                    f"The labels {first!r} and {name!r} have the same tokens, so the model cannot tell them apart. "
                    "Give them different words."
                )


def _label_tokens(prompts: Prompts, pattern: Pattern, allow_unknown_tokens: bool) -> dict[str, frozenset[Hashable]]:
    """Return the token ids of each label's words. A word with a field or a learned vector stands for itself."""
    texts = [text for text in map(_constant_text, pattern.candidates) if text is not None]
    token_ids = dict(zip(texts, word_ids(pattern.parts, texts, prompts.tokenizer), strict=True))

    def checked_tokens(name: str, word: tuple[Part, ...]) -> Hashable:
        text = _constant_text(word)
        if text is None:
            return word
        has_unknown = prompts.framing.unknown in token_ids[text]
        if (
            not token_ids[text]
            or not prompts.readability.can_read([text])
            or (has_unknown and not allow_unknown_tokens)
        ):
            raise ToolkitError(
                f"The word {text!r} of the label {name!r} has characters that the model's tokenizer does not know. "
                "Give the label another word under [labels], or use a model for its language."
            )
        return tuple(token_ids[text])

    return {name: frozenset(checked_tokens(name, word) for word in words) for name, words in pattern.words.items()}


def _constant_text(word: tuple[Part, ...]) -> str | None:
    return word[0] if len(word) == 1 and isinstance(word[0], str) else None
