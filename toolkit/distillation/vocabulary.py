"""What a linear model with no teacher reads texts by: a tokenizer that is learned from the training rows."""

import re
import string
from collections.abc import Sequence

import numpy as np
from scipy import sparse
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from toolkit.tokens import Array, SpecialTokens

_UNKNOWN = "[UNK]"
_SEPARATOR = "[SEP]"
SPECIAL_TOKENS = SpecialTokens(opening=[], separator=[1], closing=[], typed=False, mask=None, unknown=0)

_CONTINUATION = "##"
_MOST_WORDS = 60_000
_MOST_WORD_WEIGHTS = 4_000_000  # With many labels there are fewer words, since each has a weight for every label.
_MOST_CHARACTER_WEIGHTS = 1_000_000
_LONGEST_WORD = 40
_LONGEST_SUFFIX = 4
_CHARACTER_NGRAMS = (3, 5)
# Thai, Lao, Burmese, Khmer, Japanese and Chinese put no spaces between words.
_UNSPACED = "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff]"
_LEAST_UNSPACED = 0.001  # the share of texts from which the slower split for those scripts is used


def learn_tokenizer(texts: Sequence[str], classes: int) -> Tokenizer:
    """Build a WordPiece tokenizer that keeps the texts' commonest words whole, in lower case.

    Any other word is split into a known word, suffixes and characters.

    Args:
        texts: A sample of the training texts.
        classes: The number of the model's classes.
    """
    tokenizer = Tokenizer(models.WordLevel(unk_token=_UNKNOWN))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    unspaced = re.compile(_UNSPACED)
    if sum(not text.isascii() and bool(unspaced.search(text)) for text in texts) >= _LEAST_UNSPACED * len(texts):
        each_character = pre_tokenizers.Split(Regex(_UNSPACED), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Whitespace(), each_character])
    size = min(_MOST_WORDS, _MOST_WORD_WEIGHTS // classes)
    tokenizer.train_from_iterator(texts, trainers.WordLevelTrainer(vocab_size=size, show_progress=False))

    words = sorted(word for word in tokenizer.get_vocab() if len(word) <= _LONGEST_WORD)
    characters = sorted({*string.ascii_lowercase, *string.digits, *string.punctuation}.union(*map(str.lower, texts)))
    suffixes = [word[-length:] for word in words for length in range(2, min(_LONGEST_SUFFIX + 1, len(word)))]
    continuations = [_CONTINUATION + piece for piece in [*characters, *suffixes]]
    tokens = dict.fromkeys([_UNKNOWN, _SEPARATOR, *words, *characters, *continuations])
    tokenizer.model = models.WordPiece({token: number for number, token in enumerate(tokens)}, unk_token=_UNKNOWN)
    return tokenizer


def character_embeddings(tokenizer: Tokenizer, classes: int, token_ids: Array) -> sparse.csr_array:
    """Embed tokens by the TF-IDF of their character n-grams, so that forms of one word share what is learned.

    Args:
        tokenizer: The model's tokenizer.
        classes: The number of the model's classes.
        token_ids: The tokens to embed.

    Returns:
        Rows of unit length, or of zeros where a token shares no n-gram with another: [tokens, n-grams].
    """
    from sklearn.feature_extraction.text import TfidfVectorizer

    vectorizer = TfidfVectorizer(
        analyzer="char_wb",
        ngram_range=_CHARACTER_NGRAMS,
        min_df=2,
        max_features=_MOST_CHARACTER_WEIGHTS // classes,
        dtype=np.float32,
    )
    try:
        return sparse.csr_array(vectorizer.fit_transform(map(tokenizer.id_to_token, token_ids.tolist())))
    except ValueError:  # No two tokens share an n-gram.
        return sparse.csr_array((len(token_ids), 0), dtype=np.float32)
