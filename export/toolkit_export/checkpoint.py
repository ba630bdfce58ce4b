"""Load a checkpoint in fp32, refusing one that would compute with weights it does not have."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import optimum.exporters.onnx.model_configs  # noqa: F401  (registers the architectures that Optimum can export)
import torch
import transformers
from optimum.exporters.tasks import TasksManager

from toolkit.errors import ToolkitError
from toolkit.runtime.export import Facts, Head, Problem
from toolkit.tokens import Framing
from toolkit_export import decoder, source

_HEADS: dict[Head, tuple[str, Any]] = {
    "masked-lm": ("fill-mask", transformers.AutoModelForMaskedLM),
    "classifier": ("text-classification", transformers.AutoModelForSequenceClassification),
    "causal-lm": ("text-generation", transformers.AutoModelForCausalLM),
    "sentence-encoder": ("feature-extraction", transformers.AutoModel),
}
_LONGEST_CAUSAL = 8192  # The graph holds a table of this many positions.
_SUITABLE = (
    "Use a masked language model (such as FacebookAI/roberta-base), an NLI model "
    "(such as MoritzLaurer/deberta-v3-base-zeroshot-v2.0), "
    "a GPT-2 or Llama-style model, or a tuned sequence classifier."
)


@dataclass(frozen=True)
class Checkpoint:
    model: Any
    tokenizer: Any
    head: Head
    pooling: Literal["mean", "first"]

    @property
    def facts(self) -> Facts:
        return Facts(
            model_type=self.model.config.model_type,
            head=self.head,
            classes=self.classes,
            problem=self.problem,
            pooling=self.pooling,
            max_tokens=self.max_tokens,
            vocabulary_size=self.model.config.vocab_size,
            past_shape=self.past_shape,
            framing=self.framing,
        )

    @property
    def past_shape(self) -> list[int]:
        return decoder.past_shape(self.model.config) if self.head == "causal-lm" else []

    @property
    def classes(self) -> list[str]:
        names = self.model.config.id2label
        return [str(names[column]) for column in range(len(names))] if self.head == "classifier" else []

    @property
    def problem(self) -> Problem:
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
        positions = getattr(self.model.config, "max_position_embeddings", 0) - self.first_position
        limits = [positions if positions > 0 else 512, self.tokenizer.model_max_length]
        if self.head == "causal-lm":
            limits += [_LONGEST_CAUSAL, getattr(self.model.config, "sliding_window", None) or _LONGEST_CAUSAL]
        return int(min(limits))

    @property
    def framing(self) -> Framing:
        if self.head == "causal-lm":
            letter = self.tokenizer("a")
            blank_line = self.tokenizer("a\n\nb", add_special_tokens=False)["input_ids"][1:-1]
            opening = letter["input_ids"][: letter.sequence_ids().index(0)]
            return Framing(opening, blank_line, [], False, None, self.tokenizer.unk_token_id)
        pair = self.tokenizer("a", "a", return_token_type_ids=True)
        ids, owners = pair["input_ids"], pair.sequence_ids()
        first, second = ([at for at, owner in enumerate(owners) if owner == segment] for segment in (0, 1))
        return Framing(
            opening=ids[: first[0]],
            separator=ids[first[-1] + 1 : second[0]],
            closing=ids[second[-1] + 1 :],
            typed="token_type_ids" in self.tokenizer.model_input_names and pair["token_type_ids"][second[0]] == 1,
            mask=self.tokenizer.mask_token_id,
            unknown=self.tokenizer.unk_token_id,
        )

    def tokenizer_definition(self) -> str:
        return definition_of(self.tokenizer)


def definition_of(tokenizer: Any) -> str:
    """The tokenizer, changed so that no text can spell a special token."""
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


def _head_of(model_type: str, architectures: list[str]) -> Head:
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


def _pooling(folder: Path) -> Literal["mean", "first"]:
    """How a sentence-transformers model pools its tokens. A plain encoder gets the mean."""
    paths = [folder / name for name in source.SENTENCE_FILES]
    steps, pooling = [json.loads(path.read_bytes() if path.exists() else "{}") for path in paths]
    modes = {key for key, chosen in pooling.items() if key.startswith("pooling_mode") and chosen}
    if "Dense" in str(steps) or modes not in (set(), {"pooling_mode_mean_tokens"}, {"pooling_mode_cls_token"}):
        raise ToolkitError("a sentence encoder must pool by the mean or the first token, with no further layer.")
    return "first" if "pooling_mode_cls_token" in modes else "mean"


def _with_classes(classes: Sequence[str], multi_label: bool) -> dict[str, Any]:
    return {
        "architectures": ["ForSequenceClassification"],
        "num_labels": len(classes),
        "id2label": dict(enumerate(classes)),
        "label2id": {name: at for at, name in enumerate(classes)},
        "problem_type": "multi_label_classification" if multi_label else "single_label_classification",
    }


def load_pretrained(
    folder: Path, settings: dict[str, Any], auto_class: Any, part: str, new: Sequence[str] = ()
) -> tuple[Any, Any]:
    """A frozen model and its tokenizer. Only weights whose names hold one of `new` may be absent or of another size."""
    if (folder / "adapter_config.json").exists():
        raise ToolkitError("it holds a PEFT adapter. Merge the adapter into its model, and save that.")
    config = transformers.AutoConfig.for_model(**settings)
    if hasattr(config, "reference_compile"):
        config.reference_compile = False
    options = {"config": config, "local_files_only": True, "trust_remote_code": False}
    how = {"attn_implementation": "eager", "dtype": torch.float32, "weights_only": True, "output_loading_info": True}
    try:
        model, loading = auto_class.from_pretrained(folder, ignore_mismatched_sizes=bool(new), **how, **options)
    except Exception as error:  # Each reader of weights has its own types.
        raise ToolkitError(
            f"its weights do not load as plain tensors that fit its config ({str(error)[:200]}). "
            "Download the model again, or save it as safetensors."
        ) from None
    absent = [*loading["missing_keys"], *loading["mismatched_keys"]]
    if missing := sorted(key for key in absent if not any(word in key for word in new)):
        raise ToolkitError(
            f"it has no complete {part}: the weights {', '.join(missing[:3])}{' and more' * (len(missing) > 3)} are "
            f"missing, so its scores would be random. {_SUITABLE}"
        )
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
    except Exception as error:  # A missing file surfaces as almost any type.
        raise ToolkitError(f"its tokenizer does not load ({error}). Save the tokenizer beside the model.") from None
    if not tokenizer.is_fast:
        raise ToolkitError(f"it needs a fast tokenizer (tokenizer.json). {_SUITABLE}")
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        raise ToolkitError("its tokenizer has tokens that the model lacks. Save the model's own tokenizer beside it.")
    return model.eval().requires_grad_(False), tokenizer


def load_checkpoint(
    folder: Path, encoder: bool = False, classes: Sequence[str] = (), multi_label: bool = False
) -> Checkpoint:
    """With `classes`, the model gets a classification head for them, which is yet to be trained."""
    settings = source.read_config(folder) | (_with_classes(classes, multi_label) if classes else {})
    model_type = settings["model_type"]
    head = "sentence-encoder" if encoder else _head_of(model_type, settings.get("architectures") or [])
    task, auto_class = _HEADS[head]
    try:
        tasks = TasksManager.get_supported_tasks_for_model_type(model_type, "onnx", library_name="transformers")
    except KeyError:
        tasks = {}
    if task not in tasks:
        raise ToolkitError(f"Optimum has no {task} export for models of type {model_type!r}. {_SUITABLE}")
    part = {"masked-lm": "masked-LM head", "classifier": "classification head"}.get(head, "set of weights")
    new = ("pooler", "classif", "head.") if classes else ("pooler",) * encoder
    model, tokenizer = load_pretrained(folder, settings, auto_class, part, new)
    if classes:  # An earlier head of the same size would tie its own classes to these.
        last = [module for module in model.modules() if isinstance(module, torch.nn.Linear)][-1]
        torch.nn.init.normal_(last.weight, std=0.02)
        torch.nn.init.zeros_(last.bias)
    if head == "masked-lm" and tokenizer.mask_token_id is None:
        raise ToolkitError(f"its tokenizer has no mask token, which cloze needs. {_SUITABLE}")
    checkpoint = Checkpoint(model, tokenizer, head, _pooling(folder) if encoder else "mean")
    if checkpoint.problem == "regression" and len(checkpoint.classes) > 1:
        raise ToolkitError(f"it predicts several numbers for a row, which is not a label. {_SUITABLE}")
    return checkpoint
