"""Merge a LoRA adapter into its base model through PEFT."""

import re
import shutil
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from toolkit.errors import ToolkitError
from toolkit_export import files, pretrained, source
from toolkit_export.checkpoint import AUTO_CLASSES, check_model_type, head_of

_LABEL_KEYS = ("id2label", "label2id", "num_labels", "problem_type")
_OUTPUT_LAYER = re.compile(r"\.(classifier|score|out_proj)\.weight$")
_PREFIX = "base_model.model."  # of every name in an adapter's weights


def _classifier_settings(settings: dict[str, Any], adapter: Path, weights: dict[str, torch.Tensor]) -> dict[str, Any]:
    """The base model's settings with the adapter's classes, which PEFT does not save: their number is its head's."""
    named = source.read_config(adapter) if (adapter / files.CONFIG).is_file() else settings
    labels = {key: named[key] for key in _LABEL_KEYS if key in named}
    sizes = [len(tensor) for name, tensor in weights.items() if _OUTPUT_LAYER.search(name)]
    if sizes and sizes[-1] != len(labels.get("id2label") or range(2)):
        labels = {"num_labels": sizes[-1]}
    return {key: value for key, value in settings.items() if key not in _LABEL_KEYS} | labels


def _auto_class(config: Any, settings: dict[str, Any]) -> Any:
    """The kind of model that the adapter was trained on."""
    if config.task_type == "SEQ_CLS":
        return AUTO_CLASSES["classifier"]
    if config.task_type == "CAUSAL_LM":
        return AUTO_CLASSES["causal-lm"]
    if config.task_type == "FEATURE_EXTRACTION":
        return transformers.AutoModel
    if config.task_type:
        raise ToolkitError(f"it was trained for {config.task_type}, which gives no label. {pretrained.SUITABLE}")
    # Without a task type, PEFT notes the model's class. A name such as BertModel is that of a model with no head.
    class_name = str((config.auto_mapping or {}).get("base_model_class", ""))
    if class_name.endswith("Model") and "LMHead" not in class_name:
        return transformers.AutoModel
    architectures = [class_name] if class_name else settings.get("architectures") or []
    return AUTO_CLASSES[head_of(settings["model_type"], architectures)]


def _copy_from_either(
    adapter: Path, base: Path, target: Path, patterns: tuple[str, ...], sign: tuple[str, ...]
) -> None:
    """Copy matching files from the adapter's folder if a file there matches `sign`, and else from the base's."""
    folder = adapter if files.matching(adapter, sign) else base
    for name in files.matching(folder, patterns):
        (target / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(folder / name, target / name)


@torch.no_grad()
def merge_adapter(adapter: Path, base: Path, target: Path) -> None:
    """Write the checkpoint that an adapter and its base model make together.

    Args:
        adapter: The folder that PEFT saved, whose settings `source.locate` has vetted.
        base: The base model's folder.
        target: An empty folder.

    Raises:
        ToolkitError: The two do not fit, or leave some weights random.
    """
    settings = source.read_config(base)
    check_model_type(settings["model_type"])
    config = peft.PeftConfig.from_pretrained(str(adapter))
    weights = peft.load_peft_weights(str(adapter), device="cpu")
    auto_class = _auto_class(config, settings)
    if auto_class is AUTO_CLASSES["classifier"]:
        settings = _classifier_settings(settings, adapter, weights)
    model, random_weights = pretrained.load_model(base, settings, auto_class)

    _copy_from_either(adapter, base, target, files.TOKENIZER, files.VOCABULARY)
    _copy_from_either(adapter, base, target, (files.CHAT_TEMPLATE,), (*files.VOCABULARY, files.CHAT_TEMPLATE))
    _copy_from_either(adapter, base, target, files.SENTENCE_FILES, (files.MODULES,))
    if auto_class is transformers.AutoModel:  # A sentence encoder does not use the pooler.
        random_weights = [name for name in random_weights if "pooler" not in name]
    pretrained.refuse_random_weights(
        [name for name in random_weights if _PREFIX + name not in weights],
        "set of weights",
        "Train the adapter with those layers in `modules_to_save`.",
    )
    try:
        wrapped = peft.get_peft_model(model, config)
        report = peft.set_peft_model_state_dict(wrapped, weights)
        unfitting = [*report.unexpected_keys, *(name for name in report.missing_keys if "lora_" in name)]
        if unfitting:
            raise ValueError(f"{unfitting[0]} is in only one of them")
        merged = wrapped.merge_and_unload(safe_merge=True)
    except (KeyError, RuntimeError, ValueError, NotImplementedError) as error:
        raise ToolkitError(
            f"the adapter does not fit its base model ({str(error)[:300]}). Check `base_model_name_or_path` in its "
            "adapter_config.json, or merge the two yourself and name the result."
        ) from None
    merged.save_pretrained(target)
