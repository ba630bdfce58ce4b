"""Send a `Labeler` or a `Filler` to another process by its configuration, and load its models there just once."""

import os
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from toolkit.api.labeler import Filler, FillerOptions, LabelOptions, Runner
from toolkit.backends.engine import Engine
from toolkit.backends.export import OutputHead, Precomputed
from toolkit.config import ModelAssets, OpenModels, RunConfig
from toolkit.errors import ToolkitError
from toolkit.pipeline.predictor import Predictor
from toolkit.scoring.head import AdaptiveHead
from toolkit.scoring.learned import CheckedRows, Learned


class Description(NamedTuple):
    """All that decides a runner's answers. Equal runners give equal pickles, so a cache can use one as its key."""

    config: RunConfig
    digests: dict[str, str]  # of its exports, by their roles
    learned: bytes  # as JSON, whose sets are sorted
    head: bytes  # likewise
    examples: bytes  # likewise
    open_keys: tuple[str, ...]  # the models that the task leaves open
    bundled: bool
    precomputed: Precomputed | None


def describe(predictor: Predictor) -> Description:
    """Return what `restore` needs. It holds no weights."""
    assets = predictor.assets
    return Description(
        config=msgspec.structs.replace(predictor.config, learned=None),
        digests=_digests(assets),
        learned=msgspec.json.encode(assets.learned, order="deterministic"),
        head=msgspec.json.encode(assets.head),
        examples=msgspec.json.encode(assets.examples),
        open_keys=assets.open_models.keys if assets.open_models else (),
        bundled=assets.bundled,
        precomputed=assets.precomputed,
    )


def restore(kind: type[Runner], description: Description) -> Runner:
    """Make the runner that was described.

    Raises:
        ToolkitError: Its models are not at their paths, or have changed.
    """
    config = description.config
    try:
        assets = config.open_assets()
    except (ToolkitError, OSError) as error:
        raise ToolkitError(
            f"The pickled {kind.__name__} cannot load its models: {error} For other machines, use a bundle in a "
            "shared folder or in object storage."
        ) from None
    if _digests(assets) != description.digests:
        raise ToolkitError(
            f"The model in {config.bundle_url or config.export_folder} has changed since the {kind.__name__} was "
            "pickled. Put it back, or make a new one."
        )
    assets = assets._replace(
        learned=msgspec.json.decode(description.learned, type=Learned | None),
        head=msgspec.json.decode(description.head, type=AdaptiveHead | None),
        examples=msgspec.json.decode(description.examples, type=CheckedRows | None),
        open_models=_open_models(description.open_keys),
        bundled=description.bundled,
        precomputed=description.precomputed,
        bundle_url=config.bundle_url,
    )
    names = (FillerOptions if issubclass(kind, Filler) else LabelOptions).__annotations__
    options: Any = {name: getattr(config if hasattr(config, name) else config.fill, name) for name in names}
    return kind(with_loaded_models(assets, config.device, config.threads), **options)


def with_loaded_models(assets: ModelAssets, device: str, threads: int | None) -> ModelAssets:
    """Return assets whose graphs stay loaded for the next runner with the same models, until others replace them."""
    models = [(export.folder, export.digest) for export in assets.exports.values()]
    return assets._replace(engines=_engines(os.getpid(), device, threads, *models))


@lru_cache(maxsize=2)
def _engines(process: int, *key: object) -> dict[tuple[str, OutputHead], Engine]:
    """A forked process gets its own, since it inherits neither its parent's threads nor a usable GPU."""
    return {}


def _digests(assets: ModelAssets) -> dict[str, str]:
    return {role: export.digest for role, export in assets.exports.items()}


def _open_models(keys: tuple[str, ...]) -> OpenModels | None:
    if not keys:
        return None
    from toolkit_export.cache import cached_export

    return OpenModels(keys, cached_export)
