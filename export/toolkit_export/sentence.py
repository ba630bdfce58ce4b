"""Read and write how a sentence-transformers model turns a text into a vector."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from toolkit.errors import ToolkitError
from toolkit_export import files

_POOLINGS: dict[str, Literal["mean", "first"]] = {
    "mean": "mean",
    "cls": "first",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_cls_token": "first",
}
_PLAIN_MODULES = ("Transformer", "Pooling", "Normalize")
# The E5 models were trained with this prompt, which their files do not state. So they are known by name.
_E5_NAME = re.compile(r"(^|--|multilingual-)e5-(small|base|large)(-v2|-unsupervised)?$")
_E5_PROMPT = "query: "


@dataclass(frozen=True)
class SentenceSettings:
    """The settings of a sentence encoder. A plain encoder has the defaults."""

    pooling: Literal["mean", "first"] = "mean"
    prompt: str = ""  # put before every text
    max_tokens: int | None = None
    lowercase: bool = False


def _pooling(settings: dict[str, object]) -> Literal["mean", "first"] | None:
    """sentence-transformers 6 names its modes in `pooling_mode`. Earlier releases have a flag for each."""
    modes = settings.get("pooling_mode")
    if modes is None:
        modes = [key for key, chosen in settings.items() if key.startswith("pooling_mode_") and chosen] or "mean"
    if isinstance(modes, list) and len(modes) == 1:
        (modes,) = modes
    return _POOLINGS.get(str(modes))


def _unstated_prompt(folder: Path) -> str:
    """In the hub's cache, a model's folder is models--OWNER--NAME/snapshots/COMMIT."""
    folder = folder.absolute()
    name = folder.parents[1].name if folder.parent.name == "snapshots" else folder.name
    return _E5_PROMPT if _E5_NAME.search(name) else ""


def read_sentence_settings(folder: Path) -> SentenceSettings:
    """Return the pooling, default prompt and length limit that sentence-transformers would use.

    An E5 model gets the prompt that its authors ask for.

    Raises:
        ToolkitError: The model computes its vectors in some other way.
    """
    modules = files.read_json(folder / files.MODULES) if (folder / files.MODULES).is_file() else []
    pooling_settings = files.read_settings(folder / files.POOLING)
    pooling = _pooling(pooling_settings)
    plain = isinstance(modules, list) and all(
        isinstance(module, dict) and str(module.get("type")).endswith(_PLAIN_MODULES) for module in modules
    )
    if pooling is None or not plain:
        raise ToolkitError(
            f"{folder}: a sentence encoder must pool by the mean or the first token, with no further layer. "
            "Choose one such as sentence-transformers/all-MiniLM-L6-v2."
        )
    prompts = files.read_settings(folder / files.PROMPTS)
    prompt = (prompts.get("prompts") or {}).get(prompts.get("default_prompt_name")) or _unstated_prompt(folder)
    if prompt and not pooling_settings.get("include_prompt", True):
        raise ToolkitError(
            f"{folder} leaves its prompt out of the pooling, which is not supported. Choose another encoder."
        )
    text_settings = files.read_settings(folder / files.SENTENCE_CONFIG)
    return SentenceSettings(
        pooling, prompt, text_settings.get("max_seq_length"), bool(text_settings.get("do_lower_case"))
    )


def write_sentence_settings(folder: Path, settings: SentenceSettings, width: int) -> None:
    """Add the files from which sentence-transformers reads these settings, for a model of this hidden size."""
    paths = {"Transformer": "", "Pooling": str(Path(files.POOLING).parent), "Normalize": "2_Normalize"}
    contents = {
        files.MODULES: [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate(paths.items())
        ],
        files.POOLING: {
            "word_embedding_dimension": width,
            "pooling_mode_mean_tokens": settings.pooling == "mean",
            "pooling_mode_cls_token": settings.pooling == "first",
        },
        files.SENTENCE_CONFIG: {"max_seq_length": settings.max_tokens, "do_lower_case": settings.lowercase},
        files.PROMPTS: {"prompts": {"query": settings.prompt}, "default_prompt_name": "query"},
    }
    for name, content in contents.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=2), encoding="utf-8")
