"""Load a checkpoint in fp32, refusing one that would compute with weights it does not have."""

import inspect
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import normalizers

from toolkit.backends.export import Head, ModelConfig, Problem
from toolkit.errors import ToolkitError
from toolkit.tokens import SpecialTokens
from toolkit_export import pretrained, source
from toolkit_export.chat import read_chat_format
from toolkit_export.families import decoder
from toolkit_export.pretrained import SUITABLE
from toolkit_export.sentence import SentenceSettings, read_sentence_settings

AUTO_CLASSES: dict[Head, Any] = {
    "masked-lm": transformers.AutoModelForMaskedLM,
    "classifier": transformers.AutoModelForSequenceClassification,
    "causal-lm": transformers.AutoModelForCausalLM,
    "sentence-encoder": transformers.AutoModel,
}
# The text models that can be traced. Some other types fetch kernels or run a hub's code as soon as they are built.
_MODEL_TYPES = {
    *("albert", "bart", "bert", "big_bird", "bigbird_pegasus", "bloom", "camembert", "convbert", "data2vec-text"),
    *("deberta", "deberta-v2", "distilbert", "electra", "esm", "flaubert", "gemma", "gemma2", "gemma3", "gemma3_text"),
    *("gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox", "gptj", "ibert", "layoutlm", "layoutlmv3", "lilt", "llama"),
    *("longformer", "markuplm", "mbart", "megatron-bert", "mistral", "mobilebert", "modernbert", "mpnet", "mpt"),
    *("nystromformer", "opt", "perceiver", "phi", "phi3", "qwen2", "qwen3", "qwen3_moe", "rembert", "roberta"),
    *("roformer", "smollm3", "squeezebert", "xlm", "xlm-roberta"),
}
_LONGEST_CAUSAL = 8192  # The graph holds a table of this many positions.


@dataclass(frozen=True)
class Checkpoint:
    """A loaded model.

    Attributes:
        model: The transformers model, frozen and in fp32.
        tokenizer: Its transformers tokenizer.
        head: What the model is used as.
        sentence: How it embeds a text, if it is a sentence encoder.
    """

    model: Any
    tokenizer: Any
    head: Head
    sentence: SentenceSettings

    @property
    def model_config(self) -> ModelConfig:
        """What an export records about the model."""
        return ModelConfig(
            model_type=self.model.config.model_type,
            head=self.head,
            classes=self.classes,
            problem=self.problem,
            pooling=self.sentence.pooling,
            prompt=self.sentence.prompt,
            states_problem=self.model.config.problem_type is not None,
            max_tokens=self.max_tokens,
            vocabulary_size=self.model.config.vocab_size,
            past_shape=self.past_shape,
            special_tokens=self.special_tokens,
            chat=read_chat_format(self.tokenizer, self.model.config.model_type) if self.head == "causal-lm" else None,
        )

    @property
    def averages(self) -> bool:
        """Whether its sentence vector, or what its classifier reads, is the mean of its tokens' states."""
        if self.head == "classifier":
            return self.model.config.model_type == "modernbert" and self.model.config.classifier_pooling == "mean"
        return self.head == "sentence-encoder" and self.sentence.pooling == "mean"

    @property
    def past_shape(self) -> list[int]:
        """The shape of one token's keys and values in a causal model, and empty for any other."""
        return decoder.past_shape(self.model.config) if self.head == "causal-lm" else []

    @property
    def classes(self) -> list[str]:
        """The names of a classifier's outputs, and empty for any other model."""
        names = self.model.config.id2label
        return [str(names[column]) for column in range(len(names))] if self.head == "classifier" else []

    @property
    def problem(self) -> Problem:
        """What a classifier was trained for. A single output counts as regression."""
        stated = self.model.config.problem_type
        if stated == "multi_label_classification":
            return "multi-label"
        return "regression" if stated == "regression" or len(self.classes) == 1 else "single-label"

    @property
    def first_position(self) -> int:
        """RoBERTa and its kin number positions from after the padding id."""
        table = getattr(getattr(self.model.base_model, "embeddings", None), "position_embeddings", None)
        padding = getattr(table, "padding_idx", None)
        return 0 if padding is None else padding + 1

    @property
    def max_tokens(self) -> int:
        """The longest sequence that the model, its tokenizer and its graph all allow."""
        positions = getattr(self.model.config, "max_position_embeddings", 0) - self.first_position
        limits = [positions if positions > 0 else 512, self.sentence.max_tokens or self.tokenizer.model_max_length]
        if self.head == "causal-lm":
            limits += [_LONGEST_CAUSAL, getattr(self.model.config, "sliding_window", None) or _LONGEST_CAUSAL]
        return int(min(limits))

    @property
    def special_tokens(self) -> SpecialTokens:
        """The tokens around and between texts, found by tokenising a short pair."""
        if self.head == "causal-lm":
            letter = self.tokenizer("a")
            blank_line = self.tokenizer("a\n\nb", add_special_tokens=False)["input_ids"][1:-1]
            opening = letter["input_ids"][: letter.sequence_ids().index(0)]
            return SpecialTokens(opening, blank_line, [], False, None, self.tokenizer.unk_token_id)
        pair = self.tokenizer("a", "a", return_token_type_ids=True)
        ids = pair["input_ids"]
        segments = pair.sequence_ids()
        first = [position for position, segment in enumerate(segments) if segment == 0]
        second = [position for position, segment in enumerate(segments) if segment == 1]
        # DistilBERT takes no token types, though BERT's tokenizer, which it may have, gives them.
        takes_types = "token_type_ids" in inspect.signature(type(self.model).forward).parameters
        gives_types = "token_type_ids" in self.tokenizer.model_input_names and pair["token_type_ids"][second[0]] == 1
        return SpecialTokens(
            opening=ids[: first[0]],
            separator=ids[first[-1] + 1 : second[0]],
            closing=ids[second[-1] + 1 :],
            typed=takes_types and gives_types,
            mask=self.tokenizer.mask_token_id,
            unknown=self.tokenizer.unk_token_id,
        )

    def tokenizer_definition(self) -> str:
        """Return the tokenizer as `definition_of` gives it."""
        return definition_of(self.tokenizer)


def definition_of(tokenizer: Any) -> str:
    """Return a transformers tokenizer as the text of a tokenizer.json in which no text can spell a special token."""
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    definition["post_processor"] = None
    special = set(tokenizer.all_special_ids)
    for token in definition["added_tokens"]:
        token["special"] |= token["id"] in special
    if definition["model"]["type"] == "Unigram":
        # Here special tokens are also ordinary pieces. This score makes any other split the likelier one.
        pieces = definition["model"]["vocab"]
        for token in definition["added_tokens"]:
            if token["special"] and token["id"] < len(pieces):
                pieces[token["id"]][1] = -1e4
    return json.dumps(definition, ensure_ascii=False)


def check_model_type(model_type: str) -> None:
    """Raise a ToolkitError unless models of this type can be exported."""
    if model_type not in _MODEL_TYPES:
        raise ToolkitError(f"models of type {model_type!r} cannot be exported. {SUITABLE}")


def head_of(model_type: str, architectures: list[str]) -> Head:
    """Return the kind of head that a config.json with this `model_type` and these `architectures` describes."""
    if any("ForSequenceClassification" in name for name in architectures):
        return "classifier"
    if model_type in decoder.MODEL_TYPES:
        return "causal-lm"
    if any("ForCausalLM" in name for name in architectures):
        known = ", ".join(decoder.MODEL_TYPES)
        raise ToolkitError(
            f"causal models of type {model_type!r} are not supported. Choose one of these types: {known}."
        )
    return "masked-lm"


def _with_classes(classes: Sequence[str], multi_label: bool) -> dict[str, Any]:
    return {
        "architectures": ["ForSequenceClassification"],
        "num_labels": len(classes),
        "id2label": dict(enumerate(classes)),
        "label2id": {name: index for index, name in enumerate(classes)},
        "problem_type": "multi_label_classification" if multi_label else "single_label_classification",
    }


def load_pretrained(
    folder: Path, settings: dict[str, Any], auto_class: Any, part: str, new: Sequence[str] = ()
) -> tuple[Any, Any]:
    """Load a frozen model and its tokenizer.

    Args:
        folder: The checkpoint's folder.
        settings: Its vetted config.json.
        auto_class: The class of transformers that picks the architecture.
        part: What an error says is incomplete, if weights are missing.
        new: Only weights whose names hold one of these may be absent or of another size.

    Raises:
        ToolkitError: The model or its tokenizer does not load whole.
    """
    model, random_weights = pretrained.load_model(folder, settings, auto_class)
    pretrained.refuse_random_weights([name for name in random_weights if not any(word in name for word in new)], part)
    return model.eval().requires_grad_(False), pretrained.load_tokenizer(folder, model, settings)


def load_checkpoint(
    folder: Path, encoder: bool = False, classes: Sequence[str] = (), multi_label: bool = False
) -> Checkpoint:
    """Load a checkpoint for exporting or training.

    Args:
        folder: The checkpoint's folder.
        encoder: Take the model as a sentence encoder, whatever its head.
        classes: Give the model a new classification head for these, which is yet to be trained.
        multi_label: Whether that head's classes are independent.

    Raises:
        ToolkitError: The checkpoint is damaged, or of a kind that gives no labels.
    """
    settings = source.read_config(folder) | (_with_classes(classes, multi_label) if classes else {})
    model_type = settings["model_type"]
    head = "sentence-encoder" if encoder else head_of(model_type, settings.get("architectures") or [])
    check_model_type(model_type)
    if head == "masked-lm" and transformers.CONFIG_MAPPING[model_type] not in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        raise ToolkitError(f"models of type {model_type!r} have no masked-LM head. {SUITABLE}")
    part = {"masked-lm": "masked-LM head", "classifier": "classification head"}.get(head, "set of weights")
    new: tuple[str, ...] = ()
    if classes:
        new = ("pooler", "classif", "head.")
    elif encoder:
        new = ("pooler",)
    model, tokenizer = load_pretrained(folder, settings, AUTO_CLASSES[head], part, new)
    if classes:  # An earlier head of the same size would tie its own classes to these.
        last = [module for module in model.modules() if isinstance(module, torch.nn.Linear)][-1]
        torch.nn.init.normal_(last.weight, std=0.02)
        torch.nn.init.zeros_(last.bias)
    if head == "masked-lm" and tokenizer.mask_token_id is None:
        raise ToolkitError(f"its tokenizer has no mask token, which cloze needs. {SUITABLE}")
    sentence = read_sentence_settings(folder) if encoder else SentenceSettings()
    if sentence.lowercase:
        backend = tokenizer.backend_tokenizer
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
    checkpoint = Checkpoint(model, tokenizer, head, sentence)
    if checkpoint.problem == "regression" and len(checkpoint.classes) > 1:
        raise ToolkitError(f"it predicts several numbers for a row, which is not a label. {SUITABLE}")
    return checkpoint
