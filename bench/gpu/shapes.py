"""Checkpoints with random weights at real models' shapes, and corpora for them. Needs no network."""

import random
from pathlib import Path

import torch
import transformers
from tokenizers import AddedToken, ByteLevelBPETokenizer, processors

from bench.shared.data import CHECKOUT, read_rows, write_rows
from toolkit import ToolkitError
from toolkit.scoring.embedding import ENGLISH_ENCODER
from toolkit.task.spec import DEFAULT_MODEL
from toolkit_export.families.decoder import MODEL_TYPES
from toolkit_export.source import locate

EXAMPLES = CHECKOUT / "examples" / "requests.jsonl"
_ROBERTA = {"model_type": "roberta", "vocab_size": 50265, "max_position_embeddings": 514, "type_vocab_size": 1}
_LARGE = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}
_BASE = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072}
_SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 256}
ENCODER = "e5-base-v2"
SHAPES = {
    "roberta-base": _ROBERTA | _BASE,
    "deberta-v3-base": _BASE
    | {
        "model_type": "deberta-v2",
        "vocab_size": 128100,
        "relative_attention": True,
        "position_buckets": 256,
        "pos_att_type": ["p2c", "c2p"],
        "share_att_key": True,
        "norm_rel_ebd": "layer_norm",
        "position_biased_input": False,
        "pooler_hidden_size": 768,
        "id2label": {0: "entailment", 1: "not_entailment"},
        "label2id": {"entailment": 0, "not_entailment": 1},
    },
    "roberta-large": _ROBERTA | _LARGE,
    "modernbert-base": _BASE
    | {"model_type": "modernbert", "vocab_size": 50368, "num_hidden_layers": 22, "intermediate_size": 1152},
    "qwen2.5-0.5b": {
        "model_type": "qwen2",
        "vocab_size": 151936,
        "hidden_size": 896,
        "num_hidden_layers": 24,
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
        "intermediate_size": 4864,
        "tie_word_embeddings": True,
    },
    ENCODER: _BASE | {"model_type": "bert", "vocab_size": 30522},
}
PUBLISHED = {
    "roberta-base": "FacebookAI/roberta-base",
    "deberta-v3-base": DEFAULT_MODEL,
    "roberta-large": "FacebookAI/roberta-large",
    "modernbert-base": "answerdotai/ModernBERT-base",
    "qwen2.5-0.5b": "Qwen/Qwen2.5-0.5B",
    ENCODER: ENGLISH_ENCODER,
}
WORDS = ["weather", "music", "flight", "recipe"]


def _tokenizer(is_causal: bool) -> transformers.PreTrainedTokenizerFast:
    special = {"cls": "<s>", "pad": "<pad>", "sep": "</s>", "unk": "<unk>", "mask": "<mask>"}
    trained = ByteLevelBPETokenizer()
    texts = [" " + row["text"] for row in read_rows(EXAMPLES)] + ["This example is about. It was"] * 9
    # As in RoBERTa, the mask takes in the space before it.
    added = [AddedToken(token, lstrip=role == "mask", special=True) for role, token in special.items()]
    trained.train_from_iterator(texts, min_frequency=1, special_tokens=added, show_progress=False)
    if not is_causal:
        trained.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    tokens = {f"{role}_token": token for role, token in special.items()}
    names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, model_input_names=names, **tokens)


def cached_checkpoint(name: str) -> Path | None:
    """The published model's folder, if it has been downloaded already."""
    try:
        return locate(PUBLISHED[name], offline=True, encoder=name == ENCODER)
    except ToolkitError:
        return None


def write_checkpoint(folder: Path, name: str, small: bool) -> None:
    """Save a model of `SHAPES` with random weights. `small` gives it two narrow layers and a small vocabulary."""
    is_causal = SHAPES[name]["model_type"] in MODEL_TYPES
    tokenizer = _tokenizer(is_causal)
    shape = SHAPES[name] | {"pad_token_id": tokenizer.pad_token_id}
    if small:
        shape |= _SMALL | {"pooler_hidden_size": _SMALL["hidden_size"], "vocab_size": len(tokenizer)}
    torch.manual_seed(0)
    kind = transformers.AutoModelForSequenceClassification if _is_nli(name) else transformers.AutoModelForMaskedLM
    if is_causal:
        kind = transformers.AutoModelForCausalLM
    kind.from_config(transformers.AutoConfig.for_model(**shape)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def template_for(name: str) -> str:
    """The template with which a model of `SHAPES` scores `WORDS`."""
    return "{text}{sep}This example is about {label}." if _is_nli(name) else "{text} It was {label}."


def _is_nli(name: str) -> bool:
    return "id2label" in SHAPES[name]


def write_corpus(path: Path, words: int, shortest: int, longest: int) -> Path:
    """Distinct rows of random words, about `words` in all. Each word is about one token."""
    chance = random.Random(0)
    vocabulary = [word for row in read_rows(EXAMPLES) for word in row["text"].split() if word.isalpha()]
    lengths = [chance.randint(shortest, longest) for _ in range(2 * words // (shortest + longest))]
    return write_rows(path, ({"text": " ".join(chance.choices(vocabulary, k=length))} for length in lengths))
