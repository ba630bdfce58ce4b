"""Every benchmark runs, on tiny models and made-up data, and prints a table that adds up."""

import shutil
import sys
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from typer.testing import CliRunner

from bench import __main__ as entry_point
from bench.shared import measuring, peers, results
from bench.shared.data import CHECKOUT, NONE, TASKS, read_rows, write_rows
from bench.shared.report import EXACT, Speed, print_speeds
from tests import tiny
from tests.conftest import texts
from toolkit import Labeler
from toolkit.cli.commands import app as toolkit_app
from toolkit.scoring import languages
from toolkit.task.spec import DEFAULT_MODEL
from toolkit_export import hub, source

ROWS = 48  # in each file
LABELS = ["bad", "good", "sports"]
SENTIMENT_SETS = ["sst2", "mr", "imdb"]
OTHER_SETS = "agnews trec atis hwu64 banking77 clinc150 emotion sst5 snli stsb copa semeval2010 gnad10 xsid goemotions"
SST2 = TASKS / "roberta-sst2.toml"
linux = pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")


def made_up_rows(name, seed):
    """Each text begins with its label's word, so that a linear model can learn it."""
    words = {"negative": "terrible", "positive": "great"} if name in SENTIMENT_SETS else {own: own for own in LABELS}
    if name == "clinc150":
        words[NONE] = "slow"
    for at, text in enumerate(texts(ROWS, seed, longest=4)):
        label = list(words)[at % len(words)]
        yield {"text": f"{words[label]} {text}", "label": [label] if name == "goemotions" else label}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for name in [*SENTIMENT_SETS, *OTHER_SETS.split(), "lama_trex"]:
        (folder / name).mkdir()
        for seed, split in enumerate(["train", "test", *["de", "tr", "zh"] * (name == "xsid")]):
            rows = made_up_rows(name, seed)
            if name == "lama_trex":
                rows = ({"subject": row["text"], "relation": "P19", "object": row["label"]} for row in rows)
            write_rows(folder / name / f"{split}.jsonl", rows)
    write_rows(folder / "lama_trex" / "relations.jsonl", [{"relation": "P19", "template": "[X] is about [Y]."}])
    return folder


@pytest.fixture(scope="module")
def causal(tmp_path_factory):
    folder = tiny.save(tmp_path_factory.mktemp("causal"), "llama")
    (folder / "chat_template.jinja").write_text("{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}")
    return folder


def run_in_process(arguments, checkout):
    return CliRunner().invoke(toolkit_app, arguments, catch_exceptions=False).exit_code, 100, 0


@pytest.fixture(autouse=True)
def _stand_ins(checkpoint, mlm, nli, causal, tmp_path, monkeypatch):
    """Every published model is a tiny one, and commands run in this process."""

    def is_encoder(name):
        return name in (languages.ENGLISH_ENCODER, "owner/long-encoder")

    def fetch(name, *_):
        if name == "owner/long-encoder":  # The calibration of OpenVINO's int8 pads its rows to 384 tokens.
            return source.locate(checkpoint("bert", max_position_embeddings=512))
        if is_encoder(name):
            return source.locate(checkpoint("bert"))
        return source.locate(nli if name == DEFAULT_MODEL else causal if "SmolLM" in name else mlm)

    monkeypatch.setattr(hub, "fetch", fetch)
    monkeypatch.setattr(hub, "cached_snapshot", lambda _: None)
    monkeypatch.setattr(source, "is_sentence_encoder", is_encoder)
    monkeypatch.setattr(languages, "detect_languages", lambda *_, **__: languages.Languages({"en": 1.0}))
    monkeypatch.setattr(results, "OUT", tmp_path / "out")
    monkeypatch.setattr(measuring, "run_child", run_in_process)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)


def printed(name, *arguments):
    result = CliRunner().invoke(entry_point.app_of(name), list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def rows_in(text):
    """The rows of the last table in a text, each with its cells under their headings."""
    lines = [[cell.strip() for cell in line[1:-1].split("|")] for line in text.splitlines() if line.startswith("|")]
    rule = max(at for at, line in enumerate(lines) if line[0] == "---")
    return [dict(zip(lines[rule - 1], line, strict=True)) for line in lines[rule + 1 :]]


def table(*arguments):
    return rows_in(printed(*arguments))


def column(rows, heading):
    return [row[heading] for row in rows]


def number(cell):
    return float(cell.split()[0].rstrip("%x,").replace(",", ""))


def agreed(rows):
    """Each runner's percentage of fp32's labels, from a table of speeds."""
    assert all(number(row["rows/s"]) > 0 for row in rows)
    return {row[""]: number(row["labels equal to fp32's"]) for row in rows}


def test_help_lists_the_benchmarks_and_each_has_a_test(capsys):
    entry_point.main("--help")
    listed = [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()[2:]]
    assert ["tables", "Time `label_table` on each kind of table, beside `label_file` on the same rows."] in listed
    for name, _ in listed:
        assert any(test.startswith("test_" + name.replace("-", "_")) for test in globals()), name
    with pytest.raises(SystemExit, match="no benchmark named 'shared'"):
        entry_point.main("shared")


def test_speed_is_set_against_the_fastest_faithful_peer(capsys):
    figures = {"slow": (10, 1.0), "fast": (20, 0.99), "careless": (90, 0.9), "toolkit": (50, 0.995)}
    speeds = {name: Speed(rows=9, rate=rate, agreed=share) for name, (rate, share) in figures.items()}
    print_speeds(speeds, ["slow", "fast", "careless"])
    assert column(rows_in(capsys.readouterr().out), "against fast") == ["0.50x", "1.00x", "4.50x", "2.50x"]


def test_adaptive_accuracy(data):
    rows = table("adaptive", "accuracy", data, "trec")
    sizes = {row["Variant"]: int(row["Rows"]) for row in rows}
    assert sizes == {"plain": ROWS, "skewed": 16 + 4 + 1, "absent": 32}
    assert table("adaptive", "accuracy", data, "trec", "--variant", "plain") == rows[:1]  # from the kept outputs


def test_adaptive_none(data):
    [row] = table("adaptive", "none", data)
    found = number(row["Out of scope found"]) / 100 * ROWS / 4
    assert found == pytest.approx(round(found), abs=0.01)  # a whole number of the rows that are out of scope


def test_adaptive_multi_label(data):
    rows = table("adaptive", "multi-label", data, "--rows", 8)
    assert column(rows, "Method") == ["Entailment", "Adaptive"]
    assert all(0 <= number(row["Micro-F1"]) <= 100 for row in rows)


def test_adaptive_languages(data):
    rows = table("adaptive", "languages", data, "--baseline-rows", 4)
    assert column(rows, "Set") == ["xsid/de", "xsid/tr", "xsid/zh", "gnad10/test"]
    assert all(row["Adaptive (rows)"].endswith(f"({ROWS})") for row in rows)


def test_adaptive_agreement(data):
    assert column(table("adaptive", "agreement", data, "trec", "--rows", 8), "Equal to fp32") == ["8 of 8"]


def test_adaptive_encoders(data):
    [row] = table("adaptive", "encoders", data, languages.ENGLISH_ENCODER)
    assert row["trec"] == row["agnews"]  # The two sets have the same rows.


def test_adaptive_several(data):
    [row] = table("adaptive", "several", data, "trec")
    assert 1 <= number(row["Ratio"]) < 1.5


def test_adaptive_speed(data):
    [row] = table("adaptive", "speed", data, "trec", "--rows", 60, "--baseline-pairs", 0)
    assert row["Rows"] == "60"
    ratio = number(row["Adaptive rows/s"]) / number(row["Entailment rows/s"])
    assert number(row["Faster by"]) == pytest.approx(ratio, abs=0.1, rel=0.02)


def test_examples_few(data):
    [row] = table("examples", "few", data, "trec", "--seeds", 1, "--rows", 12, "--no-entailment")
    assert (row["Corpus rows"], row["Test rows"], row["NLI passes"]) == (str(ROWS), "12", "0.0")


def test_examples_rounds(data):
    [row] = table("examples", "rounds", data, "trec", "--seeds", 1, "--rows", 18, "--size", 6)
    assert number(row["Round 3"]) == 100  # Every row has been checked by then.


def test_examples_time(data):
    assert column(table("examples", "time", data, "trec", "--rows", 12, "--size", 3), "Examples") == ["3", "6", "9"]


def test_discovery(data):
    rows = table("discovery", data, "trec", "--draws", 1)
    assert [row["Left out, and its first group's rank"].split()[0] for row in rows] == ["good", "nothing"]
    assert all(int(row["With no label"]) <= int(row["Groups"]) for row in rows)


def test_setfit_peer_run_and_table(data):
    printed("setfit-peer", "run", data, "toolkit", "sst2", "--seed", 13)
    ours = results.recalled("five-toolkit-sst2-13")
    results.remember("five-setfit-sst2-13", {"accuracy": 80, "seconds": 900})
    results.remember("five-setfit-sst2-21", {"accuracy": 10, "seconds": 900})  # toolkit has not run this seed.
    [row] = table("setfit-peer", "table")
    assert (row["Seeds"], row["toolkit"], row["SetFit"]) == ("1", f"{ours['accuracy']:.1f}", "80.0")


def test_setfit_peer_corpus(data):
    [row] = table("setfit-peer", "corpus", data, "sst2", "--seed", 13, "--rows", 10)
    assert (row["Test rows"], number(row["Accuracy"]) % 10) == ("10", 0)


def test_fewshot(data):
    rows = table("fewshot", data, "sst2-13", "lama-manual", "lama-majority", "--steps", 2)
    assert column(rows, "Steps") == ["2", "", ""]
    assert number(rows[0]["Distance from torch"]) < 1e-3
    assert rows[2]["Score"] == "33.3%"


def test_zero_shot(data):
    [row] = table("zero-shot", data, "sst2", "--rows", 10)
    assert row["Rows"] == "10 of 872"
    assert number(row["Difference"]) == pytest.approx(number(row["Accuracy"]) - 83.6)


def test_chat_accuracy(data):
    rows = table("chat", "accuracy", data / "trec/test.jsonl", "--rows", 4)
    assert column(rows, "4 rows each") == ["chat", "plain"]
    assert column(rows, "trec") == column(rows, "mean")


def test_chat_parity(data):
    assert float(printed("chat", "parity", data / "trec/test.jsonl", "--rows", 2).split()[-1]) < 1e-3


def test_chat_speed(data, monkeypatch):
    monkeypatch.setattr("bench.chat.FITTING_ROWS", 4)
    assert "of the same labels" in printed("chat", "speed", data / "trec/test.jsonl", "--rows", 8, "--peer-rows", 8)


def test_recall():
    rows = table("recall", "--replays", 1, "--case", "strong")
    assert {row["sample"]: row["rows"] for row in rows}.items() >= {("one sheet", "2,950"), ("uniform", "5,900")}


def test_coverage():
    [row] = table("coverage", "--replays", 3, "--case", "4 even classes")
    assert number(row["true accuracy"]) == pytest.approx(75, abs=0.5)


def test_agreement(data):
    rows = table("agreement", SST2, data / "sst2/test.jsonl", "--min-score", 0, "--min-score", 0.6)
    assert column(rows, "labels equal") == ["100.00%"] * 2


def test_cpu(data, monkeypatch):
    monkeypatch.setattr("bench.cpu.TOKENS", [256])
    run = partial(table, "cpu", SST2, data / "sst2/test.jsonl", "--rows", 16, "--sample", 8, "--rounds", 1)
    shares = agreed(first := run())
    assert shares["torch fp32"] == shares["transformers pipeline"] == shares[EXACT] == 100
    assert ("OpenVINO, one stream" in shares) == bool(find_spec("openvino") and find_spec("optimum"))
    assert run("--only", "torch fp32")[0]["rows/s"] == first[0]["rows/s"]  # The pipeline keeps its figure.


def test_modernbert(data):
    rows = table("modernbert", data, "--tokens", 200, "--long-tokens", 50)
    assert agreed(rows)["torch fp32"] == 100


def test_encoders_speed(data):
    shares = agreed(table("encoders", "speed", data / "trec/test.jsonl", "--rows", 16, "--model", "owner/long-encoder"))
    assert shares[EXACT] == 100
    assert ("torch fp32" in shares) == bool(find_spec("sentence_transformers"))


@pytest.mark.parametrize("method", ["masks", "fill", "causal"])
def test_methods(data, tmp_path, monkeypatch, method):
    monkeypatch.setattr("bench.methods.PHRASES", ["good business", "bad sports"])
    task = tmp_path / "task.toml"
    task.write_text('model = "owner/masked"\ntemplate_by = "relation"\ntemplate.P19 = "{subject} is {label}."')
    arguments = {
        "masks": [data / "trec/test.jsonl"],
        "fill": [data / "lama_trex/test.jsonl", "--task", task],
        "causal": [data / "trec/test.jsonl", "--examples", data / "trec/train.jsonl"],
    }
    assert agreed(table("methods", method, *arguments[method], "--rows", 8, "--rounds", 1))[peers.TORCH] >= 75


def test_small_jobs_agreement(data, tmp_path, monkeypatch):
    monkeypatch.setattr("toolkit_export.probe._FEWEST_WEIGHTS", 0)  # Only a larger model's export gets error bounds.
    monkeypatch.setenv("TOOLKIT_CACHE", str(tmp_path / "cache"))
    [row] = table("small-jobs", "agreement", data, "cloze")
    assert (row["rows"], row["changed"]) == (str(ROWS), "0")


def test_small_jobs_start_up(data):
    rows = table("small-jobs", "start-up", data / "mr/test.jsonl", CHECKOUT, "--rounds", 1)
    assert column(rows, "") == ["roberta-base", "NLI model", "adaptive"]
    assert all(number(row["ratio"]) > 0 for row in rows)


def test_small_jobs_calls(data):
    rows = table("small-jobs", "calls", SST2, data / "mr/test.jsonl", "--sizes", 2, "--sizes", 4, "--rows", 4)
    assert column(rows, "rows") == ["2", "4"]
    assert all(float(share.rstrip("%")) >= 75 for share in column(rows, "labels equal"))


def test_students_agreement(data, bundle):
    [row] = table("students", "agreement", bundle, data / "sst2/test.jsonl", "--target", 0.9)
    assert number(row["Labels equal to the default run's"]) >= 90


def test_students_steady(data, bundle):
    files = data / "sst2/train.jsonl", data / "sst2/test.jsonl"
    [row] = table("students", "steady", bundle, *files, "--target", 0.9, "--size", ROWS)
    assert number(row["Labels equal to the default run's"]) >= 90


def test_students_distill(data, bundle):
    corpus = data / "sst2/train.jsonl"
    rows = table("students", "distill", bundle, corpus, corpus, "--timed-rows", 50)
    assert column(rows, "") == ["The teacher", "toolkit", "TF-IDF"]
    assert number(rows[2]["Labels equal to the teacher's"]) > 90


def test_students_linear(data):
    files = data / "sst2/train.jsonl", data / "sst2/test.jsonl"
    mean = table("students", "linear", *files, "--rows", 40, "--timed-rows", 50)[-1]
    assert min(number(mean["toolkit"]), number(mean["TF-IDF of words"])) > 80


def test_students_linear_memory(data):
    [row] = table("students", "linear-memory", data / "sst2/train.jsonl", "--rows", 40)
    assert (row["Rows"], row["Peak MB"]) == ("40", "100")


def test_replay(data, bundle, tmp_path):
    Labeler.from_bundle(bundle).label_file(
        write_rows(tmp_path / "in.jsonl", ({"text": text} for text in texts(600, longest=4))), tmp_path / "out.jsonl"
    )
    rows = table("replay", bundle, tmp_path / "out.jsonl", "--replays", 2, "--corpus", "class-sorted", "--jobs", 1)
    assert column(rows, "Promise broken") == ["0 of 1"] * 2


def test_tables(bundle):
    rows = table("tables", "--rows", 20, "--rounds", 1, "--bundle", bundle)
    assert column(rows, "Same labels") == ["", "", *["True"] * 4]


def test_many_labels(checkpoint, nli, monkeypatch):
    monkeypatch.setattr("bench.many_labels.DIMENSIONS", tiny.SHAPE["hidden_size"])
    encoder = checkpoint("bert")
    monkeypatch.setattr(tiny, "save", lambda folder, *_, **__: nli if folder.name == "nli" else encoder)
    assert column(table("many-labels", 200, "--rows", 4), "Labels") == ["200"]


@linux
def test_footprint_measures_a_real_process(bundle, monkeypatch):
    monkeypatch.undo()
    help_only, labelling = map(number, column(table("footprint", bundle, "--rows", 3, "--longest", 5), "peak MB"))
    assert 10 < help_only < labelling < 500  # This process, which has imported torch, is larger.


def test_evaluation_memory():
    cases = ["--case", "2,000 labels, Parquet", "--case", "regression"]
    assert column(table("evaluation-memory", "--rows", 20, *cases), "evaluate") == ["100", "100"]


def test_worst_inputs(bundle):
    [row] = table("worst-inputs", bundle, "--only", "one short row")
    assert row["result"] == "labelled"


@linux
def test_kills(bundle):
    [row] = table("kills", bundle, "--runs", 1, "--rows", 300)
    assert row["runs"] == row["equal in the end"] == "1"


@linux
def test_shards(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr("bench.shards.on_cores", lambda _, *arguments: printed("shards", *arguments))
    shutil.copytree(bundle, tmp_path / "bundle")
    corpus = write_rows(tmp_path / "in.jsonl", [{"text": "good " * 30}])
    rows = table("shards", "measure", corpus, "--rows", 300, "--rounds", 1, "--folder", tmp_path, "--no-ray")
    assert column(rows, "")[1:] == ["one worker, one core", "two workers, two cores"]
    assert rows[1]["of one worker"] == "1.00x"
    assert len(read_rows(tmp_path / "300.jsonl")) == 300


def test_gpu(mlm, monkeypatch):
    from bench.gpu import shapes, steps

    def run_step(step, folder, rehearse, seconds):
        own = steps.Steps(folder, rehearse)
        getattr(own, step)()
        return "failed" if own.failed else "passed"

    monkeypatch.setattr("bench.gpu.run_step", run_step)
    monkeypatch.setattr(torch, "compile", lambda model, **_: model)
    monkeypatch.setattr(shapes, "write_checkpoint", lambda folder, *_: shutil.copytree(mlm, folder))
    monkeypatch.setattr(shapes, "WORDS", LABELS)
    monkeypatch.setattr(steps, "WORDS_PER_ROW", {"short": (2, 4)})
    monkeypatch.setattr(steps, "REHEARSAL_WORDS", 100)
    [row] = table("gpu", "--rehearse", "--model", "roberta-base")
    assert row["parity"] == "passed"
    assert number(row["against the best batched torch"]) > 0


@linux
@pytest.mark.filterwarnings("ignore:.*fork")
def test_everything(data):
    rows = table("everything", data, "label", "evaluate-77", "diagnose-10", "--seconds", 0.02)
    assert column(rows, "Line") == ["label", "evaluate-77", "diagnose-10"]
    assert "labels equal the peer's" in rows[0]["Note"]
    assert rows[1]["Peer or floor"] == "Floor: parse, count"
