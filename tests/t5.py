"""A tiny random T5, for template search."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.lessons import FILLER


def tiny_t5(vocabulary, **settings):
    torch.manual_seed(0)
    shape = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=vocabulary, **shape, **settings)
    ).eval()


def save_t5(folder):
    special = ["<pad>", "</s>", "<unk>"]
    pieces = [*special, "▁", ".", "...", "▁{", "▁great", "▁terrible", *("▁" + word for word in FILLER[:2])]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=2))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    names = dict(zip(("pad_token", "eos_token", "unk_token"), special, strict=True))
    sentinels = [f"<extra_id_{n}>" for n in range(4)]
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, additional_special_tokens=sentinels, **names
    )
    wrapped.save_pretrained(folder)
    tiny_t5(len(wrapped) + 2, initializer_factor=0.3).save_pretrained(folder)
    return folder
