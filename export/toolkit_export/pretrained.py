"""Load a model's weights and its tokenizer with transformers, running no code that comes with them or from a hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from toolkit.errors import ToolkitError
from toolkit_export import files, versions

SUITABLE = (
    "Use a masked language model (such as FacebookAI/roberta-base), an NLI model "
    "(such as MoritzLaurer/deberta-v3-base-zeroshot-v2.0), "
    "a GPT-2 or Llama-style model, or a tuned sequence classifier."
)


@contextmanager
def quietly() -> Iterator[None]:
    """Hide transformers' progress bars, and its notes on unused and new weights, which we check ourselves."""
    verbosity = transformers.logging.get_verbosity()
    had_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        if had_bars:
            transformers.logging.enable_progress_bar()


@quietly()
def load_model(folder: Path, settings: dict[str, Any], auto_class: Any) -> tuple[Any, list[str]]:
    """Load a model in fp32.

    Args:
        folder: The checkpoint's folder.
        settings: Its vetted config.json.
        auto_class: The class of transformers that picks the architecture.

    Returns:
        The model, and the names of its weights that are random because the folder lacks them or has another size.

    Raises:
        ToolkitError: The files do not load.
    """
    config = versions.config_from(settings)
    if hasattr(config, "reference_compile"):
        config.reference_compile = False
    try:
        model, report = auto_class.from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            attn_implementation="eager",
            local_files_only=True,
            trust_remote_code=False,
            use_kernels=False,  # By default, transformers fetches kernels from the hub and runs them.
            weights_only=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except Exception as error:  # Each reader of weights has its own types.
        raise ToolkitError(
            f"its weights do not load as plain tensors that fit its config ({str(error)[:200]}). "
            "Download the model again, or save it as safetensors."
        ) from None
    versions.check_unused_weights(list(report["unexpected_keys"]), settings)
    # Version 5 gives each mismatched name with its two shapes.
    mismatched = [entry if isinstance(entry, str) else entry[0] for entry in report["mismatched_keys"]]
    return model, sorted([*report["missing_keys"], *mismatched])


def refuse_random_weights(names: list[str], part: str, remedy: str = SUITABLE) -> None:
    """Raise a ToolkitError that says that the model's `part` is incomplete, if there are any `names`."""
    if names:
        listed = ", ".join(names[:3]) + (" and more" if len(names) > 3 else "")
        raise ToolkitError(
            f"it has no complete {part}: the weights {listed} are missing or of another size, so its scores would be "
            f"random. {remedy}"
        )


@quietly()
def load_tokenizer(folder: Path, model: Any, settings: dict[str, Any]) -> Any:
    """Load the tokenizer in `folder` for a model whose config.json is `settings`.

    Raises:
        ToolkitError: It does not load, exists only as Python code, or does not fit the model.
    """
    if not files.matching(folder, files.VOCABULARY):  # Version 5 would make up a tokenizer that knows no words.
        raise ToolkitError("it has no tokenizer files. Save the tokenizer beside the model.")
    try:
        tokenizer = versions.load_tokenizer(folder, model.config, settings)
    except ToolkitError:
        raise
    except Exception as error:  # A missing file surfaces as almost any type.
        raise ToolkitError(f"its tokenizer does not load ({error}). Save the tokenizer beside the model.") from None
    if not getattr(tokenizer, "is_fast", False):
        raise ToolkitError(
            f"its tokenizer, {type(tokenizer).__name__}, exists only as Python code, and labelling needs one that the "
            "`tokenizers` library can run (a tokenizer.json). Choose a model that has such a fast tokenizer."
        )
    # A tokenizer class may add special tokens of its own. No text spells those, and a causal model's prompt has none.
    surplus = set(range(model.get_input_embeddings().num_embeddings, len(tokenizer)))
    is_causal = type(model).__name__.endswith(("ForCausalLM", "LMHeadModel"))
    if surplus - (set(tokenizer.all_special_ids) - set(tokenizer("a")["input_ids"]) if is_causal else set()):
        raise ToolkitError("its tokenizer has tokens that the model lacks. Save the model's own tokenizer beside it.")
    return tokenizer


@quietly()
def save_pretrained(folder: Path, model: Any, tokenizer: Any) -> None:
    """Write a checkpoint that transformers loads, with its weights as safetensors."""
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
