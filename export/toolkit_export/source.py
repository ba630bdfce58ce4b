"""Find a checkpoint's files, and vet its configuration before any library reads it.

A model is a folder that `save_pretrained` wrote, `owner/name` on the Hub, or `owner/name@revision` with a tag, a branch
or all 40 digits of a commit. A cached model costs no request, so it follows the Hub only once the new commit is named
or `hf download` has fetched it.

A LoRA adapter is merged with its base model, and the result is cached. PEFT does not save a classifier's class names,
so they are `LABEL_0`, `LABEL_1` and so on, unless the base model has as many names or `model.config.save_pretrained`
wrote them beside the adapter.

A checkpoint gets the scores of the major release of transformers that saved it, or is refused with the release to
install. Also refused are a checkpoint that lacks its head's weights or has a weight that is not finite, a configuration
that names attention kernels to fetch or a quantisation method, and a tokenizer that exists only as Python code, as for
BERTweet, PhoBERT and FlauBERT. `pytorch_model.bin` is read as plain tensors.
"""

import logging
from pathlib import Path
from typing import Any

from toolkit.errors import ToolkitError
from toolkit.extras import require_modules
from toolkit.storage import cached, checksums, digest
from toolkit_export import files, hub, process

log = logging.getLogger("toolkit.export")

# Keys that make transformers fetch or run code, or read files other than the ones we fingerprint.
_IMPLEMENTATION_KEYS = {
    *("attn_implementation", "_attn_implementation", "_attn_implementation_internal"),
    *("experts_implementation", "_experts_implementation", "_experts_implementation_internal"),
}
_REFUSED_KEYS = {
    *("quantization_config", "trust_remote_code", "configuration_files", "transformers_weights"),
    "megatron_config",  # PEFT then imports whichever module the adapter names.
}


def fingerprint(folder: Path) -> dict[str, str]:
    """Return the checksums of the files that decide what the model computes."""
    return checksums(folder, files.matching(folder, files.SETTINGS) + files.weight_files(folder))


def locate(model: str, offline: bool = False, encoder: bool = False) -> Path:
    """Return the folder of a checkpoint. A hub model is downloaded, and a LoRA adapter merged, on first use.

    Args:
        model: A folder, `owner/name`, or `owner/name@revision`.
        offline: Make no request, whatever the cache holds.
        encoder: Whether the checkpoint is to be a sentence encoder.

    Raises:
        ToolkitError: The model cannot be had, or is not a checkpoint.
    """
    folder = Path(model) if Path(model).is_dir() else hub.fetch(model, offline, encoder)
    weights = files.weight_files(folder)
    if files.is_adapter(folder) and weights:
        return _merged_adapter(model, folder, offline, encoder)
    if not (folder / files.CONFIG).is_file() or not weights:
        raise files.not_a_checkpoint(model)
    return folder


def is_sentence_encoder(model: str) -> bool:
    """Say whether sentence-transformers saved a model with a pooling layer, and it is no classifier.

    Args:
        model: A folder, `owner/name`, or `owner/name@revision`.

    Raises:
        ToolkitError: The model cannot be had, or is not a checkpoint.
    """
    folder = locate(model)
    architectures = str(read_config(folder).get("architectures"))
    if "ForSequenceClassification" in architectures:
        return False
    if "For" not in architectures and "LMHead" not in architectures:
        # A model with no head is of no other use, and transformers may have cached it without its pooling layer.
        folder = locate(model, encoder=True)
    return (folder / files.POOLING).is_file()


def revision_of(model: str) -> str | None:
    """Return the commit of a hub model that has been located, or None for a folder. This makes no request."""
    snapshot = None if Path(model).is_dir() else hub.cached_snapshot(model)
    return snapshot.name if snapshot else None


def _base_model(name: str, adapter: Path, settings: dict[str, Any]) -> str:
    """The model that an adapter was trained on. Like PEFT, this takes a path from the working folder first."""
    base = settings.get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise ToolkitError(
            f"{name} does not name its base model. Set `base_model_name_or_path` in its adapter_config.json."
        )
    for folder in (Path(base), adapter / base, adapter.resolve().parent / base):
        if files.is_adapter(folder):
            raise ToolkitError(f"The base of {name}, {base}, is an adapter too. Merge that one, and name the result.")
        if folder.is_dir():
            return str(folder)
    return f"{base}@{settings['revision']}" if settings.get("revision") else base


def _merged_adapter(name: str, adapter: Path, offline: bool, encoder: bool) -> Path:
    """A plain checkpoint in the cache, made of a LoRA adapter and its base model."""
    if not files.weight_files(adapter)[0].startswith("adapter_model."):
        raise ToolkitError(f"{name} holds both a whole model and an adapter. Keep each in a folder of its own.")
    settings = _read_vetted(adapter / files.ADAPTER_CONFIG)
    if settings.get("peft_type") != "LORA":
        raise ToolkitError(
            f"{name} is a PEFT adapter of type {settings.get('peft_type')}, and only LoRA is read. If PEFT can merge "
            "it, save the result of `merge_and_unload()` and name that."
        )
    require_modules(f"The adapter {name}", "export", ["peft"])
    base_name = _base_model(name, adapter, settings)
    try:
        base = Path(base_name) if Path(base_name).is_dir() else hub.fetch(base_name, offline, encoder)
        if files.is_adapter(base) or not (base / files.CONFIG).is_file() or not files.weight_files(base):
            raise files.not_a_checkpoint(base_name)
    except ToolkitError as error:
        raise ToolkitError(f"{name} is an adapter for `base_model_name_or_path` {base_name}. {error}") from None
    further = (files.ADAPTER_CONFIG, *files.SENTENCE_FILES)
    both = [fingerprint(folder) | checksums(folder, files.matching(folder, further)) for folder in (adapter, base)]

    def merge(target: Path) -> None:
        log.info("Merging %s into %s. This happens once.", name, base_name)
        process.run_task(f"Cannot merge {name}", "merge", adapter, base, target)

    def read(folder: Path) -> Path:
        if not files.is_whole(folder):
            raise files.not_a_checkpoint(str(folder))
        return folder

    return cached("merged", digest(both), merge, read)


def _read_vetted(path: Path) -> dict[str, Any]:
    def vet(pairs: dict[str, Any]) -> dict[str, Any]:
        for key, value in pairs.items():
            chooses_kernel = key in _IMPLEMENTATION_KEYS and value not in (None, "eager", "sdpa")
            if chooses_kernel or (key in _REFUSED_KEYS and value):
                raise ToolkitError(
                    f"{path} sets {key!r}, which could make transformers load code or files from elsewhere. "
                    "Remove that key from a copy of the model, or choose another model."
                )
        return {key: value for key, value in pairs.items() if key not in _IMPLEMENTATION_KEYS | _REFUSED_KEYS}

    settings = files.read_json(path, object_hook=vet)
    return settings if isinstance(settings, dict) else {}


def read_config(folder: Path) -> dict[str, Any]:
    """Return the checkpoint's configuration, with nothing in it that could make transformers run code.

    Raises:
        ToolkitError: The file is damaged, or asks for code or for files from elsewhere.
    """
    path = folder / files.CONFIG
    config = _read_vetted(path)
    if not isinstance(config.get("model_type"), str):
        raise ToolkitError(f"{path} has no `model_type`. Save the model again with `save_pretrained`.")
    return config
