"""Tiny random checkpoints of each family, with tokenizers of the three kinds."""

import string

import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from toolkit_export.samples import TEXTS

WORDS = "great terrible good bad okay sports business politics Yes No It was This example is about slow Category"
TRAINING = [*TEXTS, *[WORDS, " " + WORDS, *WORDS.split()] * 30]
NLI = ("entailment", "neutral", "contradiction")


def _wrap(tokenizer, names, types, pair):
    start, end, pad, unknown, mask = names
    tokenizer.add_special_tokens([AddedToken(name, lstrip=name == mask, normalized=False) for name in names])
    ids = [(name, tokenizer.token_to_id(name)) for name in (start, end)]
    tokenizer.post_processor = processors.TemplateProcessing(f"{start} $A {end}", pair, ids)
    inputs = ["input_ids", *["token_type_ids"] * types, "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        **{"cls_token": start, "sep_token": end, "pad_token": pad, "unk_token": unknown, "mask_token": mask},
        model_input_names=inputs,
    )


BERT_NAMES = ["[CLS]", "[SEP]", "[PAD]", "[UNK]", "[MASK]"]
BERT_PAIR = "[CLS] $A [SEP] $B:1 [SEP]:1"
ROBERTA_NAMES = ["<s>", "</s>", "<pad>", "<unk>", "<mask>"]
ROBERTA_PAIR = "<s> $A </s> </s> $B </s>"
COMMON = sorted({*WORDS.split(), *(word for text in TEXTS for word in text.split() if word.isalpha()), "unhelpful"})
LETTERS = string.ascii_letters + string.digits + string.punctuation


def wordpiece(types=True):
    pieces = dict.fromkeys([*BERT_NAMES, *LETTERS, *("##" + letter for letter in LETTERS), *COMMON])
    tokenizer = Tokenizer(models.WordPiece({piece: at for at, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFC(), pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return _wrap(tokenizer, BERT_NAMES, types, BERT_PAIR)


def byte_level(single=None):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    trainer = trainers.BpeTrainer(
        vocab_size=700, special_tokens=ROBERTA_NAMES, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(TRAINING, trainer)
    tokenizer.decoder = decoders.ByteLevel()
    wrapped = _wrap(tokenizer, ROBERTA_NAMES, False, ROBERTA_PAIR)
    if single:
        wrapped.backend_tokenizer.post_processor = processors.TemplateProcessing(single, special_tokens=[("<s>", 0)])
    return wrapped


def unigram(names=BERT_NAMES, pair=BERT_PAIR, types=True):
    pieces = [(name, 0.0) for name in names] + [(c, -9.0) for c in "▁" + LETTERS] + [("▁" + w, -5.0) for w in COMMON]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=3))
    tokenizer.normalizer, tokenizer.pre_tokenizer = (
        normalizers.Sequence([normalizers.Replace("\n", " "), normalizers.Strip()]),
        pre_tokenizers.Metaspace(),
    )
    return _wrap(tokenizer, names, types, pair)


SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
DEBERTA = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "pooler_hidden_size": 32}
FAMILIES = {
    "bert": ("bert", wordpiece, SHAPE),
    "roberta": ("roberta", byte_level, SHAPE | {"type_vocab_size": 1}),
    "xlm-roberta": ("xlm-roberta", lambda: unigram(ROBERTA_NAMES, ROBERTA_PAIR, False), SHAPE),
    "distilbert": ("distilbert", lambda: wordpiece(False), {"dim": 32, "n_layers": 2, "n_heads": 2, "hidden_dim": 64}),
    "albert": ("albert", unigram, SHAPE | {"embedding_size": 16}),
    "electra": ("electra", wordpiece, SHAPE | {"embedding_size": 16}),
    "modernbert": ("modernbert", byte_level, SHAPE | {"local_attention": 16, "reference_compile": False}),
    "deberta-v3": (
        "deberta-v2",
        unigram,
        SHAPE
        | DEBERTA
        | {"position_buckets": 32, "share_att_key": True, "norm_rel_ebd": "layer_norm", "position_biased_input": False},
    ),
    "deberta-unshared": ("deberta-v2", unigram, SHAPE | DEBERTA | {"max_relative_positions": 20, "type_vocab_size": 2}),
    "deberta-v2": ("deberta-v2", unigram, SHAPE | DEBERTA | {"position_buckets": 32, "conv_kernel_size": 3}),
    "bart": (
        "bart",
        byte_level,
        {"d_model": 32, "init_std": 0.2}
        | {
            f"{side}_{key}": n
            for side in ("encoder", "decoder")
            for key, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 64))
        },
    ),
}
GROUPED = SHAPE | {"num_attention_heads": 4, "num_key_value_heads": 2}
CAUSAL = {
    "gpt2": ("gpt2", lambda: byte_level("$A"), {"n_embd": 32, "n_layer": 2, "n_head": 2}),
    "llama": ("llama", lambda: byte_level("<s> $A"), GROUPED),
    "mistral": ("mistral", lambda: byte_level("<s> $A"), GROUPED | {"sliding_window": 200}),
    "qwen2": ("qwen2", lambda: byte_level("$A"), GROUPED),
    "qwen3": ("qwen3", lambda: byte_level("$A"), GROUPED | {"head_dim": 16}),
}


def save(folder, family, classes=None, change=None, **settings):
    """A language model, or a classifier where classes are given."""
    model_type, make_tokenizer, shape = (FAMILIES | CAUSAL)[family]
    tokenizer = make_tokenizer()
    special = {
        f"{name}_token_id": getattr(tokenizer, f"{own}_token_id")
        for name, own in (("pad", "pad"), ("bos", "cls"), ("eos", "sep"))
    }
    labels = {"id2label": dict(enumerate(classes))} if classes else {}
    options = {"vocab_size": len(tokenizer), "max_position_embeddings": 256, "initializer_range": 0.2}
    options |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}  # So small a model learns badly with it.
    config = transformers.AutoConfig.for_model(model_type, **options | special | shape | labels | settings)
    torch.manual_seed(0)
    kind = transformers.AutoModelForSequenceClassification if classes else transformers.AutoModelForMaskedLM
    model = (transformers.AutoModelForCausalLM if family in CAUSAL else kind).from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # Zero biases and unit gains would hide a misplaced one.
                parameter += 0.1 * torch.randn_like(parameter)
        if change:
            change(model)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
