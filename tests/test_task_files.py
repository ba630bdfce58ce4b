import pytest
from msgspec import json, structs

from toolkit import Task, ToolkitError
from toolkit.task.label_files import read_labels
from toolkit.task.spec import model_of, read_task

CLEAN = 'template = "{text} It was {label}."\n\n[labels]\nnegative = "terrible"\npositive = ["great", "good"]\n'


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "task.toml").write_bytes(text.encode(encoding))
    return read_task(tmp_path / "task.toml")


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    task = read(tmp_path, CLEAN)
    assert task.labels == {"negative": "terrible", "positive": ["great", "good"]}
    assert read(tmp_path, CLEAN.replace("\n", "\r\n"), "utf-8-sig") == task
    with pytest.raises(ToolkitError, match="Save it as UTF-8"):
        read(tmp_path, CLEAN, "utf-16")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('templat = "x"', "Unknown key 'templat'. Did you mean 'template'"),
        ('labels = ["a", "a"]', "'a' is given twice"),
        ('labels = ["a", " "]', "name is empty"),
        ('labels = "a,b"', "Expected `table | array`, got `str` - at `labels`"),
        ('calibration = "yes"', "Choose from: content-free"),
        ('labels = ["a"]\ntemplate = "{text}"', "has no {label}"),
        ('labels = ["a"]\ntemplate = "{label}"', "reads nothing from the row"),
        (CLEAN + 'model = "roberta-base"', "`model` stands below"),
        ('template_by = "kind"', "Give both or neither"),
        (CLEAN + '[demonstrations]\nexample = "a"', "Did you mean 'examples'"),
        ('labels = ["a"]\nnone_label = "a"', "both a label and"),
        ("range = [5, 0]", "lowest value, then"),
        (CLEAN + 'calibration = "none"', "`calibration` stands below"),
        (CLEAN + "max_tokens = 5", "`max_tokens` stands below"),
        (CLEAN + "neutral = []", "empty word"),
        ("model = roberta", "not valid TOML.*line 1"),
        ('labels = ["good"]\ntemplate = [{text = "{text} {label}", labels = {god = "x"}}]', "Did you mean 'good'"),
    ],
)
def test_faults_name_the_file_and_the_cause(tmp_path, text, message):
    with pytest.raises(ToolkitError, match=f"task.toml.*({message})"):
        read(tmp_path, text)


def test_a_label_may_share_a_keys_name(tmp_path):
    assert list(read(tmp_path, 'model = "a/b"\n[labels]\nmodel = "car"\nrange = "distance"').labels) == [
        "model",
        "range",
    ]


def test_underscores_read_as_spaces_and_braces_as_text():
    ((pattern,),) = Task(labels=["lost_card", "a{b}"]).patterns("{text} {label}")
    assert pattern.words == {"lost_card": [("lost card",)], "a{b}": [("a{b}",)]}


def test_a_model_folder_is_relative_to_the_task_file(tmp_path):
    (tmp_path / "tuned").mkdir()
    assert model_of("tuned", tmp_path / "task.toml") == str(tmp_path / "tuned")
    assert model_of("org/name", tmp_path / "task.toml") == "org/name"
    with pytest.raises(ToolkitError, match="does not exist"):
        model_of("./gone", tmp_path / "task.toml")


def test_label_lists(tmp_path):
    path = tmp_path / "labels.txt"
    path.write_bytes("\ufeffFood, drink\r\n\r\nper:city\r\nlost_card: a {lost} card\r\ntravel\ttrips\r\n".encode())
    assert read_labels(path) == {
        "Food, drink": "Food, drink",
        "per:city": "per:city",
        "lost_card": "a {{lost}} card",
        "travel": "trips",
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (r'model = "C:\Users\me"', "backslash"),
        (r'model = "models\roberta"', "backslash"),
        ("[labels]\nSci/Tech = 'tech'", "Sci/Tech = 'tech'. Put the name"),
        ("[labels]\nvery bad = 'awful'", "Put the name"),
        ("[labels]\nnégatif = 'nul'", "Put the name"),
        ("[labels]\n1.5 = 'x'", "Put the name"),
        ("multi_label = True", "small letters"),
        ("model = 'a'\nmodel = 'b'\n", "each key once"),
        ("model\xa0= 'a'", "no-break"),
        ("model = \u201ca\u201d", "curly"),
        ("```toml\nmodel = 'a'", "Remove the"),
        ("labels = [1, 2]", "in quotes"),
        (CLEAN + "none-label = 'other'", "stands below"),
        (CLEAN + "range = [0, 5]", "stands below"),
        (CLEAN + "entailment = 'LABEL_2'", "stands below"),
    ],
)
def test_slips_of_the_hand_get_their_own_remedy(tmp_path, text, message):
    with pytest.raises(ToolkitError, match=f"task.toml.*{message}"):
        read(tmp_path, text)


def test_label_lists_from_spreadsheets(tmp_path):
    path = tmp_path / "labels.txt"
    path.write_text(
        '# topics\nName\tDescription\n"Food, drink"\nBilling: refund\t"money, ""back"""\n5" disk\nx(e1,e2)\n'
    )
    assert read_labels(path) == {name: name for name in ("Food, drink", '5" disk', "x(e1,e2)")} | {
        "Billing: refund": 'money, "back"'
    }
    for text in ("a, b, c", '["a", "b"]', '[\n"a",\n"b"\n]', "sports,about games\nmoney,about banks"):
        path.write_text(text)
        with pytest.raises(ToolkitError, match="one name a line"):
            read_labels(path)


def test_parsed_templates_are_no_part_of_a_task():
    task = Task(template="{title} {label}", labels=["a"])
    assert task.fields == ("title",)
    assert json.encode(task) == b'{"template":"{title} {label}","labels":["a"]}'
    changed = structs.replace(task, template="{body} {label}", labels=["b"])
    assert (changed.fields, list(changed.all_patterns()[0].words)) == (("body",), ["b"])
