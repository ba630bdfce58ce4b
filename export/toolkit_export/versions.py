"""Read a checkpoint as the release of transformers that saved it would, or else refuse it.

Each major release silently ignores some settings that the other writes, and then computes other scores.
"""

from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, pre_tokenizers

from toolkit.errors import ToolkitError
from toolkit_export import files

INSTALLED_MAJOR = int(transformers.__version__.split(".")[0])

if INSTALLED_MAJOR < 5 and not hasattr(torch.jit, "script"):
    # torch 2.16 removed this decorator, which transformers 4 puts on plain functions as it imports DeBERTa.
    vars(torch.jit)["script"] = lambda function: function

# The model types whose version 5 settings `_as_version_4` is known to translate in full.
_TRANSLATED_TYPES = {
    *("albert", "bart", "bert", "camembert", "deberta-v2", "distilbert", "electra", "modernbert", "roberta"),
    *("xlm-roberta", "gpt2", "llama", "mistral", "qwen2", "qwen3", "t5"),
}
# The tokenizer classes that give token types, unless their settings list other inputs.
_TYPED_IN_5 = ("BertTokenizer", "ElectraTokenizer", "DebertaTokenizer", "DebertaV2Tokenizer")
_TYPED_ONLY_IN_4 = ("AlbertTokenizer", "RemBertTokenizer", "RoFormerTokenizer")
_GENERIC_IN_4 = "PreTrainedTokenizerFast"
_DEFINITION = "tokenizer.json"
_UNTYPED_INPUTS = ["input_ids", "attention_mask"]
_TYPED_INPUTS = ["input_ids", "token_type_ids", "attention_mask"]


def _saved_major(settings: dict[str, Any]) -> int | None:
    major = str(settings.get("transformers_version")).split(".")[0]
    return int(major) if major.isdecimal() else None


def _too_new(settings: dict[str, Any], unread: str) -> ToolkitError:
    major = max(_saved_major(settings) or 5, 5)
    saved_by = settings["transformers_version"] if _saved_major(settings) == major else major
    return ToolkitError(
        f"it was saved by transformers {saved_by}, and transformers {transformers.__version__} may misread {unread}. "
        f'Run `pip install "transformers>={major}"`, in an environment without the `optimum` extra.'
    )


def _modernbert_as_version_4(settings: dict[str, Any]) -> dict[str, Any]:
    translated = dict(settings)
    rope = translated.pop("rope_parameters", None) or {}
    for layer_type, key in (("full_attention", "global_rope_theta"), ("sliding_attention", "local_rope_theta")):
        if parameters := rope.get(layer_type):
            if parameters.get("rope_type", "default") != "default":
                raise _too_new(settings, "its `rope_parameters`")
            translated[key] = parameters["rope_theta"]
    period = settings.get("global_attn_every_n_layers", 3)
    for depth, layer_type in enumerate(settings.get("layer_types") or []):
        if (layer_type == "full_attention") != (depth % period == 0):
            raise _too_new(settings, "its `layer_types`")
    return translated


def _as_version_4(settings: dict[str, Any]) -> dict[str, Any]:
    if settings["model_type"] not in _TRANSLATED_TYPES:
        raise _too_new(settings, f"its settings for a model of type {settings['model_type']!r}")
    if settings["model_type"] == "modernbert":
        return _modernbert_as_version_4(settings)
    translated = dict(settings)
    if rope := dict(translated.pop("rope_parameters", None) or {}):
        if "rope_theta" not in rope or rope.get("partial_rotary_factor", 1) != 1:
            raise _too_new(settings, "its `rope_parameters`")
        translated["rope_theta"] = rope.pop("rope_theta")
        translated["rope_scaling"] = None if rope.get("rope_type", "default") == "default" else rope
    if "scale_decoder_outputs" in settings:  # In version 4, T5 scales its outputs exactly if its embeddings are tied.
        translated["tie_word_embeddings"] = settings["scale_decoder_outputs"]
    return translated


def config_from(settings: dict[str, Any]) -> Any:
    """Return the installed release's configuration object for the settings of a config.json.

    Raises:
        ToolkitError: The installed release would not compute what the one that saved the settings does.
    """
    saved_major = _saved_major(settings) or 0
    if saved_major > max(INSTALLED_MAJOR, 5):
        raise _too_new(settings, "its settings")
    if INSTALLED_MAJOR == 4 and (saved_major == 5 or "rope_parameters" in settings):
        settings = _as_version_4(settings)
    try:
        return transformers.AutoConfig.for_model(**settings)
    except Exception as error:  # Each configuration class validates in its own way.
        raise ToolkitError(
            f"transformers {transformers.__version__} does not accept its config.json ({error}). Correct the file, or "
            "install the release that saved it."
        ) from None


def check_unused_weights(names: list[str], settings: dict[str, Any]) -> None:
    """Refuse a model whose unused weights show that the installed release has dropped a part of it."""
    if any("distance_embedding" in name for name in names):
        raise ToolkitError(
            f"it was saved by transformers {settings.get('transformers_version', 4)} with relative positions, which "
            f"transformers {transformers.__version__} ignores. Install the `optimum` extra, which brings version 4."
        )


def _version_5_tokenizer_in_4(folder: Path, stored: dict[str, Any], settings: dict[str, Any]) -> Any:
    """Version 5 leaves everything in tokenizer.json, parts of which version 4's own classes would overwrite."""
    class_name = str(stored.get("tokenizer_class")).removesuffix("Fast")
    if settings["model_type"] == "qwen2" and class_name != "Qwen2Tokenizer":
        raise _too_new(settings, "its tokenizer")  # Version 5 replaces any other class by that one.
    inputs = _TYPED_INPUTS if class_name in _TYPED_IN_5 else _UNTYPED_INPUTS
    options = {"model_input_names": stored.get("model_input_names", inputs)}
    if isinstance(extra_tokens := stored.get("extra_special_tokens"), list):
        options |= {"extra_special_tokens": {}, "additional_special_tokens": extra_tokens}
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder, local_files_only=True, **options)


def _restore_version_4(tokenizer: Any, folder: Path, stored: dict[str, Any]) -> None:
    """Undo what version 5 changes in a tokenizer that version 4 saved."""
    was_typed = type(tokenizer).__name__ in _TYPED_ONLY_IN_4 or stored.get("tokenizer_class") == _GENERIC_IN_4
    if was_typed and "model_input_names" not in stored:
        tokenizer.model_input_names = _TYPED_INPUTS
        tokenizer.init_kwargs["model_input_names"] = _TYPED_INPUTS  # These are saved with a trained model.
    # Each class of version 5 builds its usual pre-tokenizer, which lacks further steps such as splitting digits.
    if getattr(tokenizer, "is_fast", False) and (folder / _DEFINITION).is_file():
        pre_tokenizer = Tokenizer.from_file(str(folder / _DEFINITION)).pre_tokenizer
        if isinstance(pre_tokenizer, pre_tokenizers.Sequence):
            tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizer


def load_tokenizer(folder: Path, config: Any, settings: dict[str, Any]) -> Any:
    """Return the checkpoint's tokenizer, as it was in the release that saved it.

    Args:
        folder: The folder of the tokenizer's files.
        config: The model's configuration object.
        settings: The model's config.json.

    Raises:
        ToolkitError: The installed release would split texts in another way.
    """
    stored = files.read_settings(folder / files.TOKENIZER_CONFIG)
    from_version_5 = (
        "backend" in stored
        or stored.get("tokenizer_class") == "TokenizersBackend"
        or isinstance(stored.get("extra_special_tokens"), list)
    )
    if INSTALLED_MAJOR == 4 and from_version_5 and (folder / _DEFINITION).is_file():
        return _version_5_tokenizer_in_4(folder, stored, settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder, config=config, local_files_only=True, trust_remote_code=False
    )
    if INSTALLED_MAJOR >= 5 and not from_version_5 and (_saved_major(settings) or 0) < 5:
        _restore_version_4(tokenizer, folder, stored)
    return tokenizer
