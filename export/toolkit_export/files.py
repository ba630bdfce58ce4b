"""The files that make up a checkpoint's folder."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from toolkit.errors import ToolkitError

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
MODULES = "modules.json"
POOLING = "1_Pooling/config.json"
SENTENCE_CONFIG = "sentence_bert_config.json"
PROMPTS = "config_sentence_transformers.json"
SENTENCE_FILES = (MODULES, POOLING, SENTENCE_CONFIG, PROMPTS)

# The rest are glob patterns.
VOCABULARY = ("tokenizer.json", "vocab.*", "spiece.model", "spm.model", "sentencepiece*.model", "tokenizer.model")
TOKENIZER = (*VOCABULARY, "tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "merges.txt")
SETTINGS = (CONFIG, MODULES, POOLING, *TOKENIZER, CHAT_TEMPLATE)
WEIGHTS = (  # one group for each way to store them, in order of preference
    ("model.safetensors", "model.safetensors.index.json", "model-*.safetensors"),
    ("pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*.bin"),
    ("adapter_model.safetensors",),
    ("adapter_model.bin",),
)


def matching(folder: Path, patterns: Sequence[str]) -> list[str]:
    """Return the relative names of the folder's files that match any of the patterns."""
    paths = (path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    return list(dict.fromkeys(path.relative_to(folder).as_posix() for path in paths))


def weight_files(folder: Path) -> list[str]:
    """Return the names of the files that hold the weights, with their index if they are sharded."""
    return next(filter(None, (matching(folder, patterns) for patterns in WEIGHTS)), [])


def is_adapter(folder: Path) -> bool:
    """Say whether PEFT saved the folder."""
    return (folder / ADAPTER_CONFIG).is_file()


def is_whole(folder: Path) -> bool:
    """Say whether a downloaded folder has a vocabulary and every shard of its weights."""
    weights = weight_files(folder)
    if not weights or "-" in weights[0]:  # A shard comes first only where the index is missing.
        return False
    if weights[0].endswith(".index.json"):
        shards = read_settings(folder / weights[0]).get("weight_map", {}).values()
        if not set(shards) <= set(weights):
            return False
    return is_adapter(folder) or bool(matching(folder, VOCABULARY))


def read_json(path: Path, **options: Any) -> Any:
    """Return a JSON file's value. `options` go to `json.loads`.

    Raises:
        ToolkitError: The file is not JSON.
    """
    try:
        return json.loads(path.read_bytes(), **options)
    except (ValueError, RecursionError) as error:
        raise ToolkitError(f"{path} is not valid JSON ({error}). Save or download the model again.") from None


def read_settings(path: Path) -> dict[str, Any]:
    """Return the object in a JSON file, or an empty one if there is no such file.

    Raises:
        ToolkitError: The file holds anything else.
    """
    settings = read_json(path) if path.is_file() else {}
    if not isinstance(settings, dict):
        raise ToolkitError(f"{path} does not hold a JSON object. Save or download the model again.")
    return settings


def not_a_checkpoint(model: str) -> ToolkitError:
    """Return the error for a folder or a repository that holds no model."""
    return ToolkitError(
        f"{model} is not a transformers checkpoint: it needs config.json and either model.safetensors or "
        "pytorch_model.bin, or else the two files of a LoRA adapter. Name a folder written by `save_pretrained`, or "
        "a Hugging Face model."
    )
