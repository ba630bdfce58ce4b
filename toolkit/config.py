"""What a run is: its task, its models and every option, in a form that can be sent to a worker."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self

import msgspec

from toolkit.backends.base import ENCODER, MAIN
from toolkit.backends.devices import check_device_name
from toolkit.backends.engine import Engine
from toolkit.backends.export import REMEDY, Bundle, Export, OutputHead, Precomputed, local_bundle
from toolkit.errors import ToolkitError, UsageError
from toolkit.scoring.fill import FillOptions
from toolkit.scoring.head import AdaptiveHead
from toolkit.scoring.learned import FORMAT as LEARNED_FORMAT
from toolkit.scoring.learned import CheckedRows, Learned
from toolkit.scoring.pool import ExamplePool
from toolkit.storage import digest, read_record, remote
from toolkit.task.spec import Task, task_from


class OpenModels(NamedTuple):
    """The models that a task leaves open. They are chosen for each corpus, by its languages."""

    keys: tuple[str, ...]  # of the task: "model", "encoder" or both
    export: Callable[[str, bool], Export]  # gives a model by its name, and whether it is to be a sentence encoder


class ModelAssets(NamedTuple):
    """A task with the stored things that it needs, opened and verified."""

    task: Task
    export: Export
    pool: ExamplePool | None = None
    learned: Learned | None = None
    bundled: bool = False  # A run from a bundle opens no connection unasked.
    engines: dict[tuple[str, OutputHead], Engine] | None = None  # lets predictors on one device share loaded graphs
    bundle_url: Path | None = None  # where the models came from, if they are a copy in this machine's cache
    task_file: Path | None = None  # that a bundle on this machine was made from
    encoder: Export | None = None  # of the adaptive method
    head: AdaptiveHead | None = None  # that `export --corpus` has frozen
    open_models: OpenModels | None = None
    examples: CheckedRows | None = None  # that the adaptive method learns from
    is_yes_or_no: bool = False  # The task's labels are "true" and "false", and are given as booleans.
    precomputed: Precomputed | None = None  # that a bundle holds
    is_for_one_job: bool = False  # as in a command. That job alone must then repay the loading of a graph.

    @classmethod
    def from_bundle(cls, folder: Path) -> "ModelAssets":
        """Open a bundle, and verify its files. One in object storage is copied to the cache first.

        Raises:
            ToolkitError: The folder is no bundle, is damaged, or was made by a later release.
        """
        bundle = Bundle.open(local_bundle(folder))
        try:
            task = task_from(msgspec.json.decode(bundle.task)).with_default_model()  # Release 0.3 left that out.
        except ToolkitError as error:
            raise ToolkitError(f"{folder} holds a task that this release cannot read: {error}") from None
        pool = ExamplePool(bundle.pool_folder, task.demonstrations) if task.demonstrations else None
        learned = read_record(bundle.learned, Learned, LEARNED_FORMAT, REMEDY) if bundle.learned else None
        head = msgspec.json.decode(bundle.head, type=AdaptiveHead) if bundle.head else None
        assets = cls(task, bundle.export, pool, learned, bundled=True, encoder=bundle.encoder, head=head)
        assets = assets._replace(precomputed=bundle.precomputed)
        return assets._replace(bundle_url=folder) if remote(folder) else assets._replace(task_file=bundle.task_file)

    @property
    def exports(self) -> dict[str, Export]:
        """Every model, by its role."""
        encoder = self.pool.encoder if self.pool else self.encoder
        return {MAIN: self.export, ENCODER: encoder} if encoder else {MAIN: self.export}

    @property
    def prompts_digest(self) -> str:
        """A digest of the models, the task and any demonstrations."""
        models = [export.digest for export in self.exports.values()]
        return digest([models, self.task, self.pool and self.pool.identity])

    @property
    def training_rows(self) -> frozenset[str]:
        """The fingerprints of the labelled rows that the model or its head learns from."""
        checked = self.examples or (self.head.checked if self.head else None)
        seen = self.learned.seen if self.learned else frozenset()
        return seen.union(checked.answers) if checked else seen

    @property
    def fills(self) -> bool:
        """Whether the task has a masked LM fill its template, in place of choosing among labels."""
        return self.export.manifest.head == "masked-lm" and bool(self.task.template) and not self.task.labels


class RunConfig(msgspec.Struct, frozen=True, kw_only=True):
    """A task, the places of its models, and every option of `Labeler` and `Filler`.

    Raises:
        UsageError: The options contradict each other.
    """

    task: bytes  # as JSON, since pickling a Task would change its digest
    export_folder: Path  # within the bundle, if that has a URL
    pool_folder: Path | None = None  # likewise
    encoder_folder: Path | None = None  # likewise
    bundle_url: Path | None = None  # Each node downloads it to its own cache.
    learned: Learned | None = None
    head_digest: str | None = None  # of a frozen head. A worker gets that, and what examples taught, in the plan.
    examples_digest: str | None = None
    is_yes_or_no: bool = False
    fill: FillOptions | None = None
    min_score: float | None = None
    exact: bool = False
    show_demonstrations: bool = False
    agreement: float | None = None
    student: str | None = None
    device: str = "auto"
    threads: int | None = None
    ray: str | None = None

    def __post_init__(self) -> None:
        check_device_name(self.device)
        check_agreement(self.agreement, self.student, self.exact)
        if self.show_demonstrations and self.pool_folder is None:
            raise UsageError("The task has no [demonstrations] to show.")
        if self.ray is not None and self.device.startswith("cuda:"):
            raise UsageError("Ray gives each worker its GPU, so they cannot be chosen. Use --device cuda.")

    @classmethod
    def of(cls, assets: ModelAssets, **options: object) -> Self:
        """Describe a run of these assets with these options."""
        return cls(**_places(assets), **options)  # type: ignore[arg-type]

    def with_assets(self, assets: ModelAssets) -> Self:
        """Describe a run of other assets with the same options."""
        return msgspec.structs.replace(self, **_places(assets))

    def open_assets(self) -> ModelAssets:
        """Open and verify the models again, as a worker does."""
        task = task_from(msgspec.json.decode(self.task))
        root = local_bundle(self.bundle_url) if self.bundle_url else Path()
        pool = (
            ExamplePool(root / self.pool_folder, task.demonstrations)
            if self.pool_folder and task.demonstrations
            else None
        )
        encoder = Export.open(root / self.encoder_folder) if self.encoder_folder else None
        export = Export.open(root / self.export_folder)
        return ModelAssets(task, export, pool, self.learned, encoder=encoder, is_yes_or_no=self.is_yes_or_no)

    def identity(self, assets: ModelAssets) -> dict[str, object]:
        """Return all that decides a row's logits and answer, under names that an error message can use."""
        identity: dict[str, object] = {
            "model": assets.export.digest,
            "task": digest(assets.task),
            "minimum score": self.min_score,
        }
        if self.fill:
            identity["filling options"] = digest(self.fill)
        else:
            identity["--show-demonstrations setting"] = self.show_demonstrations
        if assets.pool:
            identity["demonstrations"] = assets.pool.identity
        if assets.encoder:
            identity["encoder"] = assets.encoder.digest
            identity["frozen head"] = self.head_digest
        if assets.encoder or self.examples_digest:
            identity["examples"] = self.examples_digest
        if self.is_yes_or_no:
            identity["kind of labels"] = "booleans"
        if self.learned:
            identity["learned offsets"] = self.learned.offsets
        return identity


def _places(assets: ModelAssets) -> dict[str, object]:
    """Return the fields of a `RunConfig` from which a worker opens these assets, or knows them."""

    def place(folder: Path) -> Path:
        return Path(folder.name) if assets.bundle_url else folder.resolve()

    return {
        "task": msgspec.json.encode(assets.task),
        "export_folder": place(assets.export.folder),
        "pool_folder": place(assets.pool.folder) if assets.pool else None,
        "encoder_folder": place(assets.encoder.folder) if assets.encoder else None,
        "bundle_url": assets.bundle_url,
        "learned": assets.learned,
        "is_yes_or_no": assets.is_yes_or_no,
        "head_digest": assets.head and assets.head.digest,
        "examples_digest": assets.examples and digest([assets.examples.rows, assets.examples.answers]),
    }


def check_agreement(agreement: float | None, student: str | None, exact: bool) -> None:
    """Raise UsageError unless these options go together."""
    if agreement is None:
        if student:
            raise UsageError("--student goes with --agreement. Add that, or make a student with `toolkit distill`.")
    elif not 0.5 <= agreement <= 0.9999:
        raise UsageError(
            f"The agreement is {agreement:g}. Give a share from 0.5 to 0.9999, such as 0.98; for all rows, use --exact."
        )
    elif exact:
        raise UsageError("--exact runs every row in fp32, which leaves nothing to agree on. Give one of the two.")
