"""`toolkit export BUNDLE` makes a trained bundle's graphs again, and no message advises losing its weights."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from tests.conftest import SENTIMENT, TEXTS, read_output, write_corpus
from tests.lessons import examples, train
from toolkit import Demonstrations, Labeler, Task, ToolkitError, export
from toolkit.cli import app


@pytest.fixture(scope="module")
def original(mlm, checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    shown = Demonstrations(str(write_corpus(folder / "pool.jsonl", examples(8))), encoder=checkpoint("bert"), sets=2)
    return train(Task(model=mlm, demonstrations=shown, **SENTIMENT), examples(12, seed=1), folder, steps=3)[0]


@pytest.fixture
def trained(original, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copytree(original, "tuned"))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def answers(bundle):
    return list(Labeler.from_bundle(bundle).label(TEXTS))


@pytest.mark.parametrize(
    "damaged", ["model/weights-fp32.bin", "model/export.json", "bundle.json", "demonstrations/encoder/cpu-fp32.onnx"]
)
def test_the_advised_command_mends_a_damaged_bundle(original, trained, damaged):
    (trained / damaged).write_bytes(b"")
    with pytest.raises(ToolkitError, match="is damaged.*`toolkit export") as refusal:
        answers(trained)
    assert "--overwrite" not in str(refusal.value)
    assert CliRunner().invoke(app, ["export", "tuned"]).exit_code == 0
    assert answers(trained) == answers(original)
    assert contents(trained / "training") == contents(original / "training")
    assert [path.name for path in Path().iterdir()] == ["tuned"]


def test_another_output_leaves_the_bundle_alone(original, trained):
    assert answers(export(trained, "copy")) == answers(original)
    assert contents(trained) == contents(original)
    with pytest.raises(ToolkitError, match="copy is a trained bundle"):
        export(trained, "copy")


@pytest.mark.parametrize(
    "damaged",
    ["training/checkpoint/model.safetensors", "training/training.json", "task.json", "demonstrations/pool.json"],
)
def test_damage_that_cannot_be_mended_changes_nothing(trained, damaged):
    with (trained / damaged).open("ab") as file:
        file.write(b" ")
    before = contents(trained)
    with pytest.raises(ToolkitError, match=f"{damaged} is damaged.*Copy the bundle again"):
        export(trained)
    assert contents(trained) == before


def test_a_bundle_without_tuned_weights_is_refused(bundle, trained):
    with pytest.raises(ToolkitError, match="not a trained bundle"):
        export(bundle)
    shutil.rmtree(trained / "training" / "checkpoint")
    with pytest.raises(ToolkitError, match="has no training/checkpoint"):
        export(trained)


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The trained bundle of release 0.3.0, which has no checksums of its tuned weights."""
    with tarfile.open(Path(__file__).parent / "released" / "0.3.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return Path("bundles/trained")


def test_a_released_bundle_is_rebuilt_with_its_answers(released):
    (released / "model" / "cpu-int8.onnx").unlink()
    Labeler.from_bundle(export(released), check_task_file=True).label_file("rows.jsonl", "out.jsonl")
    for row, expected in zip(read_output(Path("out.jsonl")), read_output(Path("answers/trained.jsonl")), strict=True):
        assert row["pred_scores"] == pytest.approx(expected["pred_scores"], abs=1e-4)
    assert json.loads((released / "bundle.json").read_text())["task_file"] == "../../cloze.toml"


def test_changed_weights_in_a_released_bundle_are_noticed(released):
    path = released / "training" / "checkpoint" / "model.safetensors"
    weights = {name: 1.1 * tensor for name, tensor in load_file(path).items()}
    save_file(weights, path, {"format": "pt"})
    with pytest.raises(ToolkitError, match="no longer gives the scores"):
        export(released)
