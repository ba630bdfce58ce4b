"""Find a checkpoint's files, and vet its configuration before any library reads it."""

import json
from pathlib import Path
from typing import Any

from tqdm import tqdm

from toolkit.errors import ToolkitError
from toolkit.storage import checksums

SENTENCE_FILES = ("modules.json", "1_Pooling/config.json")
_SETTINGS = (
    *SENTENCE_FILES,
    *("config.json", "tokenizer*.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.*", "merges.txt", "spiece.model", "spm.model", "sentencepiece*.model", "tokenizer.model"),
)
_SAFETENSORS = ("model.safetensors", "model.safetensors.index.json", "model-*.safetensors")
_TORCH_WEIGHTS = ("pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*.bin")

# Keys that make transformers fetch or run code, or read files other than the ones we fingerprint.
_ATTENTION_KEYS = {"attn_implementation", "_attn_implementation", "_attn_implementation_internal"}
_REFUSED_KEYS = {"quantization_config", "trust_remote_code", "configuration_files", "transformers_weights"}


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[str]:
    return [
        path.relative_to(folder).as_posix() for pattern in patterns for path in folder.glob(pattern) if path.is_file()
    ]


def weight_files(folder: Path) -> list[str]:
    return _matching(folder, _SAFETENSORS) or _matching(folder, _TORCH_WEIGHTS)


def fingerprint(folder: Path) -> dict[str, str]:
    """Checksums of the files that decide what the model computes."""
    return checksums(folder, _matching(folder, _SETTINGS) + weight_files(folder))


def locate(model: str, offline: bool = False) -> Path:
    """The folder of a local checkpoint or of a hub model, which is downloaded unless it is already at hand."""
    folder = Path(model) if Path(model).is_dir() else _download(model, offline)
    if not (folder / "config.json").is_file() or not weight_files(folder):
        raise ToolkitError(
            f"{model} is not a transformers checkpoint: it needs config.json and either model.safetensors or "
            "pytorch_model.bin. Name a folder written by `save_pretrained`, or a Hugging Face model."
        )
    return folder


class _NoBar(tqdm):
    """Hides the count of files, which shows even when nothing is fetched. Each download keeps its own bar."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*args, **options)


def _download(model: str, offline: bool) -> Path:
    from huggingface_hub import snapshot_download

    def fetch(patterns: tuple[str, ...]) -> Path:
        options: dict[str, Any] = {"allow_patterns": list(patterns), "tqdm_class": _NoBar, "local_files_only": offline}
        return Path(snapshot_download(model, **options))

    try:
        folder = fetch(_SETTINGS + _SAFETENSORS)
        return folder if _matching(folder, _SAFETENSORS) else fetch(_TORCH_WEIGHTS)
    except (OSError, ValueError) as error:
        if offline:
            raise ToolkitError(f"{model} is not downloaded, and a bundle fetches nothing unasked.") from None
        cause = str(error).strip().splitlines()[0]
        raise ToolkitError(
            f"The model {model!r} is not a folder, and could not be fetched from Hugging Face: {cause}\n"
            "Check the name and the connection. A private model needs `hf auth login`."
        ) from None


def read_config(folder: Path) -> dict[str, Any]:
    """The checkpoint's configuration, with nothing in it that could make transformers run code."""
    path = folder / "config.json"

    def vet(pairs: dict[str, Any]) -> dict[str, Any]:
        for key, value in pairs.items():
            if (key in _REFUSED_KEYS and value) or (key in _ATTENTION_KEYS and value not in (None, "eager", "sdpa")):
                raise ToolkitError(
                    f"{path} sets {key!r}, which could make transformers load code or files from elsewhere. "
                    "Remove that key from a copy of the model, or choose another model."
                )
        return {key: value for key, value in pairs.items() if key not in _ATTENTION_KEYS | _REFUSED_KEYS}

    try:
        config = json.loads(path.read_bytes(), object_hook=vet)
    except (ValueError, RecursionError) as error:
        raise ToolkitError(f"{path} is not valid JSON ({error}). Save or download the model again.") from None
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise ToolkitError(f"{path} has no `model_type`. Save the model again with `save_pretrained`.")
    return config
