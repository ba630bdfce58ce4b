"""Find the texts of which a tokenizer reads nothing, such as emoji or a script that its vocabulary lacks."""

from collections.abc import Sequence

import numpy as np
from tokenizers import Tokenizer

from toolkit.tokens import Array, Ragged

_BLOCK_CHARACTERS = 20_000  # A long text is tokenised a block at a time, until one block is readable.
_WORD_START = "\u2581"  # SentencePiece writes this token before an unknown word.
# Sentence punctuation and the entity markers. Beside unknown tokens they say nothing about what the text means.
_PUNCTUATION = (*".,!?@#\"'\u2026\u3001\u3002\uff01\uff0c\uff1f", "..", "...", "!!", "!!!", "??", "???")


class Readability:
    """Tells which texts a tokenizer can read.

    A text is unreadable if the tokenizer's normaliser leaves nothing of it, or if it becomes unknown tokens with
    nothing but sentence punctuation beside them.

    Args:
        tokenizer: The model's tokenizer.
        unknown_id: The id of its unknown token, or None if it has none.
    """

    def __init__(self, tokenizer: Tokenizer, unknown_id: int | None) -> None:
        self._tokenizer = tokenizer
        self._unknown_id = unknown_id
        self._word_start_id = tokenizer.token_to_id(_WORD_START)
        spellings = [prefix + mark for mark in _PUNCTUATION for prefix in ("", _WORD_START, "##")]
        candidates = (unknown_id, self._word_start_id, *map(tokenizer.token_to_id, spellings))
        empty_ids = [token_id for token_id in candidates if token_id is not None]
        # Indexed by token id. The last entry stands for every higher id.
        self._is_content = np.ones(max(empty_ids, default=0) + 2, bool)
        self._is_content[empty_ids] = False

    def count_tokens(self, sequences: Ragged) -> tuple[Array, Array]:
        """Count each sequence's content tokens and unknown tokens.

        Args:
            sequences: Token ids.

        Returns:
            The number of tokens that are neither unknown nor punctuation, and the number of unknown tokens, each
            of shape [sequences].
        """
        token_ids = sequences.flat()
        ends = np.cumsum(sequences.lengths)

        def count_marked(marked: Array) -> Array:
            # Searching the few marked positions is cheaper than summing over all tokens.
            return np.diff(np.searchsorted(np.flatnonzero(marked), ends), prepend=0)

        content = sequences.lengths - count_marked(~self._is_content.take(token_ids, mode="clip"))
        if self._unknown_id is None:
            return content, np.zeros_like(content)
        return content, count_marked(token_ids == self._unknown_id)

    def can_read(self, texts: Sequence[str]) -> bool:
        """Return whether the tokenizer reads anything of these texts, taken together."""
        seen: set[int | None] = set()
        for text in texts:
            for start in range(0, len(text), _BLOCK_CHARACTERS):
                block = text[start : start + _BLOCK_CHARACTERS].strip()
                token_ids = self._tokenizer.encode(block, add_special_tokens=False).ids
                if token_ids and self._is_content.take(token_ids, mode="clip").any():
                    return True
                seen.update(token_ids)
        return self._unknown_id not in seen and bool(seen - {self._word_start_id})
