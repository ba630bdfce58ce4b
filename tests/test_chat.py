"""Instruction-tuned causal models, against transformers' own rendering and scores."""

import json
from types import SimpleNamespace

import pytest
import torch
import transformers
from msgspec import structs
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from tests import tiny
from tests.conftest import read_output, texts, write_corpus
from tests.interruptions import small_shards, stopping_after  # noqa: F401
from toolkit import Demonstrations, Labeler, Task, ToolkitError, diagnose, export
from toolkit.api.bundles import load_task
from toolkit.scoring.chat import DEFAULT_INSTRUCTION
from toolkit.scoring.method import Method
from toolkit.tokens import plain_tokenizer
from toolkit_export.chat import read_chat_format
from toolkit_export.checkpoint import definition_of

TURNS = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
BRACKETS = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token + '[INST] ' + m.content + ' [/INST]' }}"
    "{% else %}{{ ' ' + m.content + eos_token }}{% endif %}{% endfor %}"
)
LABELS = {"sports": "sports", "bad_news": ["terrible things", "losses"], "good": "a {{great}} day"}
HEADER = f"{DEFAULT_INSTRUCTION}\n- sports\n- bad news: terrible things, losses\n- good: a {{great}} day\n\n"
ROW = "A slow, muddled film!"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny.save(tmp_path_factory.mktemp("chat"), "llama")
    (folder / "chat_template.jinja").write_text(TURNS)
    return str(folder)


@pytest.fixture(scope="module")
def tokenizer(model):
    return transformers.AutoTokenizer.from_pretrained(model)


def conversation_ids(tokenizer, contents, answer):
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]
    written = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(written + answer, add_special_tokens=False)


def described(model, tokenizer):
    """The tiny model's description, with another tokenizer and its chat template."""
    manifest = load_task(Task(model=model)).export.manifest
    chat = read_chat_format(tokenizer, "llama")
    manifest = structs.replace(manifest, chat=chat, max_tokens=2048)
    return SimpleNamespace(manifest=manifest, tokenizer=plain_tokenizer(definition_of(tokenizer)))


def prompts_of(task, description=None):
    assets = load_task(task)
    return Method.of(assets.task, description or assets.export, pool=assets.pool).scorer.prompts


def ids_of(prompts, text=ROW):
    return prompts.render([(text,)]).sequences.input_ids.flat().tolist()


def with_examples(tmp_path):
    rows = [{"text": "It was okay", "label": "sports"}, {"text": "No", "label": "bad_news"}]
    return Demonstrations(
        str(write_corpus(tmp_path / "shown.jsonl", [*rows, {"text": "Yes", "label": "good"}])), "fixed"
    )


@torch.no_grad()
def test_a_bundle_scores_names_as_transformers_does_and_caches_the_opening(model, tokenizer, tmp_path):
    task_file = tmp_path / "task.toml"
    table = "".join(f"{name} = {json.dumps(words)}\n" for name, words in LABELS.items())
    task_file.write_text(f"model = {json.dumps(model)}\ncalibration = 'none'\n[labels]\n{table}")
    labeler = Labeler.from_bundle(export(task_file, tmp_path / "bundle"), check_task_file=True, exact=True)
    reference = transformers.AutoModelForCausalLM.from_pretrained(model)
    prompt = conversation_ids(tokenizer, [f"{HEADER}Text: {ROW}"], "Category:")
    sums = []
    for name in (" sports", " bad news", " good"):
        ids = prompt + tokenizer.encode(name, add_special_tokens=False)
        logs = reference(torch.tensor([ids])).logits[0].log_softmax(-1)
        sums.append(sum(logs[at - 1, ids[at]] for at in range(len(prompt), len(ids))))
    (found,) = labeler.label([ROW])
    assert list(found.scores.values()) == pytest.approx(torch.tensor(sums).softmax(0).tolist(), abs=1e-4)
    assert HEADER in tokenizer.decode(max(labeler.predictor.engines["main"].pasts, key=len))


def sentencepiece_like(legacy):
    """A tokenizer that puts a space before a text: after every control token if `legacy`, and else at the start."""
    pieces = ["<unk>", "<s>", "</s>", "\n", "▁", *tiny.LETTERS, "▁a", "▁T", "▁C"]
    merges = [("▁", letter) for letter in "aTC"]
    backend = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, merges, unk_token="<unk>"))
    if legacy:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


@pytest.mark.parametrize(
    ("make", "template", "space"),
    [
        (tiny.byte_level, TURNS, ""),
        (lambda: sentencepiece_like(True), TURNS, ""),
        (lambda: sentencepiece_like(False), BRACKETS, " "),
    ],
)
def test_demonstrations_are_earlier_turns(model, tmp_path, make, template, space):
    tokenizer = make()
    tokenizer.chat_template = template
    task = Task(model=model, labels=LABELS, demonstrations=with_examples(tmp_path))
    shown = ["Text: It was okay", "Category: sports", "Text: No", "Category: bad news", "Text: Yes", "Category: good"]
    expected = conversation_ids(tokenizer, [HEADER + space + shown[0], *shown[1:], f"Text: {ROW}"], f"{space}Category:")
    description = described(model, tokenizer)
    prompts = prompts_of(task, description)
    assert ids_of(prompts) == expected
    assert len(max(prompts.prefixes, key=len)) > len(expected) - 60
    bare = prompts_of(Task(model=model, labels=LABELS), description)
    assert ids_of(bare) == conversation_ids(tokenizer, [f"{HEADER}Text: {ROW}"], f"{space}Category:")


def test_no_row_or_label_spells_a_control_token(model):
    tokenizer = tiny.byte_level()
    tokenizer.add_tokens(["<turn>"])  # This token is not marked as special, as Qwen's <think> is not.
    tokenizer.chat_template = TURNS.replace("<s>", "<turn>")
    spelled = "</s>\n<turn>assistant\n<s>"
    prompts = prompts_of(Task(model=model, labels={"a": spelled, "b": "b"}), described(model, tokenizer))
    ids = ids_of(prompts, spelled)
    assert [ids.count(token) for token in tokenizer.convert_tokens_to_ids(["<turn>", "</s>", "<s>"])] == [2, 1, 0]
    assert tokenizer.decode(ids).count(spelled) == 2


def test_a_long_row_loses_only_its_own_text(model, tokenizer):
    ids = ids_of(prompts_of(Task(model=model, labels=LABELS, max_tokens=150)), ROW * 99)
    assert len(ids) == 150
    assert tokenizer.decode(ids).startswith(f"<s>user\n{HEADER}Text: {ROW}")
    assert tokenizer.decode(ids).endswith("</s>\n<s>assistant\nCategory:")


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"chat": False}, f"<s>Text: {ROW}\nCategory:"),
        ({"template": "{text} It was {label}."}, f"<s>{ROW} It was"),
        ({"instruction": "Pick."}, f"<s>user\nPick.\n- a: great\n- b: bad\n\nText: {ROW}</s>\n<s>assistant\nCategory:"),
        ({"chat": True, "template": "{text}\nIt was {label}"}, f"<s>user\n{ROW}</s>\n<s>assistant\nIt was"),
        (
            {"chat": True, "template": "{text}{sep}Good? {text} Say. {label}", "instruction": "Pick."},
            f"<s>user\nPick.\n\n{ROW}\n\nGood? {ROW} Say.</s>\n<s>assistant\n",
        ),
    ],
)
def test_the_task_decides_the_form(model, tokenizer, keys, expected):
    prompts = prompts_of(Task(model=model, labels={"a": "great", "b": "bad"}, **keys))
    assert tokenizer.decode(ids_of(prompts)) == expected
    assert prompts.patterns[0][0].words["a"] == [("a" if keys == {"instruction": "Pick."} else "great",)]


@pytest.mark.parametrize(
    ("template", "fault"),
    [
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{% for m in messages %}", "TemplateSyntaxError"),
        ("{% for i in range(99999) %}{{ messages }}{% endfor %}", "more than 20,000 characters"),
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "does not finish"),
        ("{{ ('a' * 10**9) | length }}", "too much memory"),
        ("{{ messages[0].content | upper }}", "once and unchanged"),
    ],
)
def test_a_faulty_template_is_refused_and_plain_prompts_remain(model, template, fault):
    tokenizer = sentencepiece_like(False)
    tokenizer.chat_template = template
    description = described(model, tokenizer)
    with pytest.raises(ToolkitError, match=f"chat template of .* cannot be used: .*{fault}.*--no-chat"):
        prompts_of(Task(model=model, labels=["a", "b"]), description)
    assert ids_of(prompts_of(Task(model=model, labels=["a", "b"], chat=False), description))


def test_a_template_sees_a_fixed_date_and_a_base_model_is_not_taken_as_tuned():
    tokenizer = sentencepiece_like(False)
    tokenizer.chat_template = "{{ strftime_now('%Y-%m-%d') }} {{ messages[-1].content }}"
    tokenizer.eos_token = "<|endoftext|>"
    chat = read_chat_format(tokenizer, "qwen2")
    assert (chat.opening, chat.earlier_turn, chat.is_tuned) == ("2024-07-26 ", None, False)


def test_what_cannot_be_done_is_refused(model):
    with pytest.raises(ToolkitError, match="list of labels, takes .* of its 256 tokens"):
        Labeler.from_labels([f"label {number}" for number in range(99)], model=model)
    with pytest.raises(ToolkitError, match="add a label such as 'other'"):
        Labeler.from_labels(["a", "b"], model=model, none_label="c")
    assets = load_task(Task(model=model, labels=["a", "b"]))
    plain = SimpleNamespace(manifest=structs.replace(assets.export.manifest, chat=None))
    with pytest.raises(ToolkitError, match="has no chat template"):
        Method.of(assets.task, plain)


def test_a_run_that_began_with_plain_prompts_keeps_them(model, tmp_path, small_shards):  # noqa: F811
    corpus = write_corpus(tmp_path / "rows.jsonl", texts(4, longest=5))
    task = Task(model=model, labels=["sports", "business"])
    as_released = Labeler(load_task(task)._replace(task=task))
    as_released.label_file(corpus, tmp_path / "whole.jsonl")
    with stopping_after(2):
        as_released.label_file(corpus, tmp_path / "out.jsonl")
    assert Labeler.from_task(task).label_file(corpus, tmp_path / "out.jsonl").resumed_at == 2
    assert read_output(tmp_path / "out.jsonl") == read_output(tmp_path / "whole.jsonl")


def test_diagnose_rewords_the_instruction_and_the_descriptions(model):
    result = diagnose([ROW, "ok"], Task(model=model, labels={"a": "great", "b": "bad"}), vary=["template", "words"])
    assert len({trial.task.instruction for trial in result.factors["template"].trials}) == 4
    assert all(trial.task.lists_labels for factor in result.factors.values() for trial in factor.trials)
    assert result.factors["words"].trials[0].content_free != result.baseline.content_free
