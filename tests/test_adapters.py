"""A LoRA adapter is merged with its base model, and scores as PEFT does."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from numpy.testing import assert_allclose

from tests import oracle
from tests.conftest import TEXTS
from toolkit import Labeler, Task, ToolkitError
from toolkit_export import adapters, process, source


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(process, "run_task", lambda failure, task, *paths: adapters.merge_adapter(*paths))


def save_adapter(folder, base, auto_class, task_type, modules, **options):
    """Write an adapter with random weights, and return the model that PEFT runs with it."""
    torch.manual_seed(1)
    config = peft.LoraConfig(task_type=task_type, r=2, target_modules=modules, init_lora_weights=False)
    model = peft.get_peft_model(auto_class.from_pretrained(base, **options), config).eval()
    model.save_pretrained(folder)
    return model


def save_classifier(folder, base, classes):
    auto_class = transformers.AutoModelForSequenceClassification
    return save_adapter(folder, base, auto_class, "SEQ_CLS", ["query"], num_labels=classes)


@torch.no_grad()
def logits_of(model, base, text):
    return model(**transformers.AutoTokenizer.from_pretrained(base)(text, return_tensors="pt")).logits[0]


def test_a_classifier_on_a_masked_lm_has_the_adapters_classes(mlm, tmp_path, monkeypatch):
    model = save_classifier(tmp_path, mlm, 3)
    found = list(Labeler.from_model(tmp_path, exact=True).label(TEXTS))
    assert list(found[0].scores) == ["LABEL_0", "LABEL_1", "LABEL_2"]
    expected = [logits_of(model, mlm, text).softmax(0) for text in TEXTS]
    assert_allclose(oracle.scores(found), expected, atol=1e-4)
    monkeypatch.delattr(process, "run_task")
    assert Labeler.from_model(tmp_path).labels == list(found[0].scores)


@pytest.mark.usefixtures("in_process")
def test_a_config_beside_the_adapter_names_the_classes(mlm, tmp_path):
    config = save_classifier(tmp_path, mlm, 2).config
    config.id2label = {0: "ham", 1: "spam"}
    config.save_pretrained(tmp_path)
    assert Labeler.from_model(tmp_path).labels == ["ham", "spam"]


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("family", ["roberta", "llama"])
def test_a_language_model_scores_as_with_peft(checkpoint, tmp_path, family):
    base = checkpoint(family)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    if family == "llama":
        model = save_adapter(tmp_path, base, transformers.AutoModelForCausalLM, "CAUSAL_LM", ["q_proj", "v_proj"])
        logits = logits_of(model, base, "ok It was")[-1]
    else:
        model = save_adapter(tmp_path, base, transformers.AutoModelForMaskedLM, None, ["query", "value"])
        logits = logits_of(model, base, "ok It was <mask>")[-2]
    words = tokenizer(" good bad", add_special_tokens=False)["input_ids"]
    task = Task(model=str(tmp_path), template="{text} It was {label}", labels=["good", "bad"], calibration="none")
    assert_allclose(oracle.scores(Labeler.from_task(task).label(["ok"]))[0], logits[words].softmax(0), atol=1e-4)


@pytest.mark.usefixtures("in_process")
def test_a_changed_base_is_merged_again(mlm, checkpoint, tmp_path):
    base = shutil.copytree(mlm, tmp_path / "base")
    save_classifier(tmp_path / "adapter", base, 2)
    first = source.locate(str(tmp_path / "adapter"))
    shutil.copytree(checkpoint("roberta", initializer_range=0.1), base, dirs_exist_ok=True)
    assert source.fingerprint(source.locate(str(tmp_path / "adapter"))) != source.fingerprint(first)


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "only LoRA"),
        ({"task_type": "TOKEN_CLS"}, "gives no label"),
        ({"base_model_name_or_path": None}, "does not name its base model"),
        ({"base_model_name_or_path": "/no/such/folder"}, "adapter for `base_model_name_or_path` /no/such/folder"),
        ({"megatron_config": {"a": 1}, "megatron_core": "this"}, "could make transformers load code"),
        ({"r": 4}, "does not fit its base model"),
        ({"target_modules": ["query", "value"]}, "does not fit its base model"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(mlm, tmp_path, changes, message):
    save_classifier(tmp_path, mlm, 2)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(ToolkitError, match=message):
        source.locate(str(tmp_path))


@pytest.mark.usefixtures("in_process")
def test_a_head_that_the_adapter_did_not_save_is_refused(mlm, tmp_path):
    save_adapter(tmp_path, mlm, transformers.AutoModelForSequenceClassification, None, ["query"])
    with pytest.raises(ToolkitError, match="scores would be random.*modules_to_save"):
        source.locate(str(tmp_path))
