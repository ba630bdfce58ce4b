"""Fetch a model from the Hugging Face Hub, at a known commit. A model that is already cached costs no request."""

from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from toolkit.errors import ToolkitError
from toolkit.storage import cache_folder, digest
from toolkit_export import files

# The commits of the models that are used by default, so that a change on the hub changes no result.
PINNED_REVISIONS = {
    "MoritzLaurer/deberta-v3-base-zeroshot-v2.0": "8e7e5af5983a0ddb1a5b45a38b129ab69e2258e8",
    "MoritzLaurer/mDeBERTa-v3-base-mnli-xnli": "8adb042d524ecd5c26d3e3ba0e3fbcf7e2d0864c",
    "google-t5/t5-base": "a9723ea7f1b39c1eae772870f3b547bf6ef7e6c1",
    "intfloat/e5-base-v2": "f52bf8ec8c7124536f0efb74aca902b2995e5bcd",
    "intfloat/multilingual-e5-base": "d128750597153bb5987e10b1c3493a34e5a4502a",
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
}
TIMEOUT_SECONDS = 20


def split_revision(model: str) -> tuple[str, str]:
    """Split `owner/name@revision` into the repository and the revision, which defaults to its pin or to `main`."""
    repository, separator, revision = model.partition("@")
    if separator and not revision:
        raise ToolkitError(f"The model {model!r} has nothing after its @. Add a commit, tag or branch, or drop the @.")
    return repository, revision or PINNED_REVISIONS.get(repository, "main")


def cached_snapshot(model: str) -> Path | None:
    """Return the model's folder in the hub's cache, if it has one. The folder's name is the commit."""
    from huggingface_hub import try_to_load_from_cache

    repository, revision = split_revision(model)
    for name in (files.CONFIG, files.ADAPTER_CONFIG):
        with suppress(ValueError):  # The name is not one that the hub allows.
            path = try_to_load_from_cache(repository, name, revision=revision)
            if isinstance(path, str):
                return Path(path).parent
    return None


def fetch(model: str, offline: bool = False, encoder: bool = False) -> Path:
    """Return the folder of a hub model, downloading it unless the cache has it.

    Args:
        model: `owner/name`, or `owner/name@revision`.
        offline: Make no request, whatever the cache holds.
        encoder: Whether the sentence-transformers settings are needed too.

    Raises:
        ToolkitError: The model is not cached, and the hub cannot or will not give it.
    """
    snapshot = cached_snapshot(model)
    if snapshot is None or not files.is_whole(snapshot):
        if offline:
            raise ToolkitError(f"{model} is not downloaded, and a bundle fetches nothing unasked.")
        return _download(model)
    may_lack_files = not _has_sentence_settings(snapshot) if encoder else _may_lack_chat_template(model, snapshot)
    if may_lack_files and not offline:
        # Another program may have cached the model without these files, and only the hub can say whether there are any.
        with suppress(_Unreachable):
            repository, _ = split_revision(model)
            _download(f"{repository}@{snapshot.name}")
    return snapshot


class _Unreachable(ToolkitError):
    """The hub gave no answer about the model."""


def _download_marker(snapshot: Path) -> Path:
    """The file whose presence says that everything we read of this snapshot was downloaded."""
    return cache_folder("downloads", digest(str(snapshot)))


def _has_sentence_settings(snapshot: Path) -> bool:
    return _download_marker(snapshot).exists() or all((snapshot / name).exists() for name in files.SENTENCE_FILES)


def _may_lack_chat_template(model: str, snapshot: Path) -> bool:
    """Say whether a causal model was cached with no chat template, and with no note that the hub has none either."""
    from huggingface_hub import try_to_load_from_cache

    repository, _ = split_revision(model)
    return (
        not _download_marker(snapshot).exists()
        and "ForCausalLM" in str(files.read_settings(snapshot / files.CONFIG).get("architectures"))
        and "chat_template" not in files.read_settings(snapshot / files.TOKENIZER_CONFIG)
        and try_to_load_from_cache(repository, files.CHAT_TEMPLATE, revision=snapshot.name) is None
    )


def _wanted_files(names: Sequence[str]) -> list[str]:
    """The files to download. Weights come last, so an interrupted download never looks whole."""

    def matching(patterns: Sequence[str]) -> list[str]:
        return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]

    settings = matching((files.ADAPTER_CONFIG, *files.SETTINGS, *files.SENTENCE_FILES))
    return settings + next(filter(None, map(matching, files.WEIGHTS)), [])


def _download(model: str) -> Path:
    from huggingface_hub import hf_hub_download, model_info

    repository, revision = split_revision(model)
    try:
        info = model_info(repository, revision=revision, timeout=TIMEOUT_SECONDS)
        names = [file.rfilename for file in info.siblings or []]
        config = files.ADAPTER_CONFIG if files.ADAPTER_CONFIG in names else files.CONFIG
        if config not in names:
            raise files.not_a_checkpoint(model)
        # Fetching by the revision's own name makes the cache record its commit. The rest is fetched by that commit.
        snapshot = Path(hf_hub_download(repository, config, revision=revision)).parent
        for name in _wanted_files(names):
            hf_hub_download(repository, name, revision=snapshot.name)
    except ToolkitError:
        raise
    except Exception as error:  # Each release of the hub's client raises the types of another HTTP library.
        raise _explained(model, error) from None
    with suppress(OSError):
        marker = _download_marker(snapshot)
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
    return snapshot


def _explained(model: str, error: Exception) -> ToolkitError:
    """Turn a failed download into a message with the hub's reason and the remedy that fits it."""
    from huggingface_hub import errors

    repository, revision = split_revision(model)
    reason = " ".join(str(getattr(error, "server_message", None) or error).split())[:500] or type(error).__name__
    if isinstance(error, errors.GatedRepoError):
        return ToolkitError(
            f"The model {repository} is gated. The hub says: {reason}\nAccept its terms or ask for access at "
            f"https://huggingface.co/{repository}, and use a token of that account (`hf auth login`, or HF_TOKEN)."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return ToolkitError(
            f"The model {repository} has no revision {revision!r}. After the @, give one of its commits, tags or "
            "branches."
        )
    failure = f"The model {model!r} is not a folder, and could not be fetched from Hugging Face: {reason}\n"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return ToolkitError(f"{failure}Check the name. A private model needs `hf auth login`.")
    if isinstance(error, errors.OfflineModeIsEnabled):
        return _Unreachable(f"{failure}Download it once with a connection, or name a folder that holds it.")
    return _Unreachable(f"{failure}Check the name, the connection and the free disk space, and try again.")
